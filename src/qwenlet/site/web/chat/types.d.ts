// What passes between the page and the worker, and what site/chat_settings.py writes.

import type { Manifest as MachineManifest } from "../machine/types.js";
import type { ErrorCode, JsonObject, Message, ReplyData, ReplyOptions, Sampling, Step } from "../types.js";

export interface Manifest extends MachineManifest {
  chat: Settings;
}

export interface Settings {
  format: number;
  tokenizer: TokenizerRules;
  /** It has no chat format. */
  is_base: boolean;
  can_think: boolean;
  thinks_by_default: boolean;
  call_form: "tags" | "json";
  /** What stands before and after the list of tools. */
  tools_text: [string, string];
  /** Null for Qwen3.5's built-in format. */
  template: TemplateSettings | null;
  preset: { system: string; messages: Message[]; options: Options };
  /** The options that are numbers, with their ranges. */
  numbers: Record<string, { whole: boolean; low?: number; high?: number }>;
  switches: string[];
  /** By whether the reply reasons, and then by whether the prompt has pictures. */
  sampling: [[Sampling, Sampling], [Sampling, Sampling]];
  limits: {
    think_budget: number;
    reasoning_loop_tokens: number;
    answer_loop_tokens: number;
    shortest_prefill: number;
    longest_tail: number;
    image_tokens: number;
    detail_tokens: Record<string, number>;
    max_aspect: number;
  };
}

export interface TokenizerRules {
  nfc: boolean;
  /** Each splits what the one before it left. */
  patterns: string[];
  /** A word that is a token is not built by merges. */
  whole_words: boolean;
  added: Record<string, number>;
  control_ids: number[];
  end_ids: number[];
  bos: string;
  eos: string;
}

export interface TemplateSettings {
  source: string;
  /** Null if the tools are written into the system text. */
  tools_variable: string | null;
  writes_calls: boolean;
  has_switches: boolean;
  shows_later_system_text: boolean;
  gap_after_thought: string;
  /** Without and with `think`. */
  leaves_thought_to_reply: [boolean, boolean];
}

export type Options = Partial<ReplyOptions>;

/** A picture that is not decoded yet. */
export interface Attachment {
  source: Blob | ImageBitmap;
  /** What a message calls it. */
  name: string;
  detail?: string;
}

export interface Call {
  name: string;
  arguments: JsonObject;
}

/** A message whose content is all text. */
export interface Turn {
  role: "system" | "user" | "assistant" | "tool";
  content: string;
  reasoning?: string;
  calls: Call[];
}

/** A message that has been checked. Its `content` is only the text among its parts. */
export interface CheckedMessage extends Turn {
  parts: (string | Attachment)[];
}

export interface Tool extends JsonObject {
  function: JsonObject & { name: string };
}

export interface ChatRequest {
  messages: CheckedMessage[];
  tools: Tool[];
  options: Options;
}

export interface Prompt {
  ids: number[];
  /** Lengths at which a later prompt is likely to branch off. */
  marks: number[];
  /** The index of each picture's first token. */
  picture_starts: number[];
  /** The model continues it as plain text. */
  raw: boolean;
  /** The reply begins with reasoning. */
  thinking: boolean;
  /** The reply is to write `<think>` itself. */
  opens_thought: boolean;
}

export type Task =
  | { kind: "open"; base: string; manifest: Manifest; threads?: number }
  | { kind: "chat"; request: ChatRequest }
  | { kind: "count"; text: string };

/** The id is that of a task. */
export type ToWorker = { id: number } & (Task | { kind: "cancel" });

export type FromWorker = { id: number } & (
  | Step
  | { kind: "done"; reply: ReplyData }
  | { kind: "loading"; done_bytes: number; total_bytes: number }
  | { kind: "opened"; threads: number }
  | { kind: "counted"; count: number }
  | { kind: "failed"; code: ErrorCode; message: string }
);
