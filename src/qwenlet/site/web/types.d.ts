// The types of qwenlet.js. The names are those of the Python API, and docs/browser.md explains them.

export type Json = null | boolean | number | string | Json[] | JsonObject;
export type JsonObject = { [key: string]: Json };

export interface LoadOptions {
  /** `load` then rejects with the signal's reason. Finished pieces stay, and the next call resumes. */
  signal?: AbortSignal;
  on_progress?: (progress: Progress) => void;
  /** False runs the version that is stored, if there is one, and downloads nothing. */
  update?: boolean;
  threads?: number;
}

export interface Progress {
  /** It is `waiting` while another tab downloads or loads the same model. */
  phase: "waiting" | "downloading" | "loading";
  done_bytes: number;
  total_bytes: number;
}

export interface Abilities {
  tools: boolean;
  thinking: boolean;
  vision: boolean;
}

export interface Status {
  name: string;
  total_bytes: number;
  /** What `load` would download. */
  missing_bytes: number;
  /** What `remove` would free. */
  stored_bytes: number;
  /** It is `outdated` if another version than the host's is stored whole. */
  state: "absent" | "partial" | "stored" | "outdated";
  /** Whether the host answered. */
  online: boolean;
  context: number;
  abilities: Abilities;
  thinks: boolean;
}

export interface Model {
  readonly name: string;
  /** The most tokens in a prompt and its reply. */
  readonly context: number;
  readonly abilities: Abilities;
  /** Whether it reasons when `think` is not given. */
  readonly thinks: boolean;
  readonly threads: number;
  /** What did not go as asked while it was loaded. */
  readonly notices: string[];
  chat(messages: string | Message[], options?: ChatOptions): Promise<Reply>;
  /** Leaving the loop cancels the request. */
  stream(messages: string | Message[], options?: ChatOptions): AsyncGenerator<Event, void>;
  /** How many tokens a text takes in a message. */
  count_tokens(text: string): Promise<number>;
  /** Frees the model's memory. Calls that have not ended fail with the code `closed`. */
  close(): void;
}

export interface Sampling {
  temperature: number;
  top_k: number;
  top_p: number;
  min_p: number;
  presence_penalty: number;
  frequency_penalty: number;
  repetition_penalty: number;
}

export interface ReplyOptions extends Sampling {
  max_tokens: number;
  think: boolean;
  think_budget: number;
  seed: number;
  stop: string | string[];
  tools: object[];
  tool_choice: "auto" | "none";
  image_tokens: number;
  ignore_eos: boolean;
  loop_guard: boolean;
  continue_reply: boolean;
}

/** Null means the default. */
export type ChatOptions = { [Name in keyof ReplyOptions]?: ReplyOptions[Name] | null } & {
  /** The reply then ends as `cancelled`, with what was written so far. */
  signal?: AbortSignal;
};

/** A string is a `data:` or a `blob:` URL. */
export type Image = Blob | string | CanvasImageSource | ImageData;

export type Part =
  | { type: "text"; text: string }
  | { type: "image"; image: Image; detail?: string }
  | { type: "image_url"; image_url: string | { url: string; detail?: string } };

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content?: string | Part[] | null;
  name?: string;
  reasoning_content?: string;
  tool_calls?: { id?: string; type?: string; function: { name: string; arguments?: object | string } }[];
  tool_call_id?: string;
}

export interface ToolCall {
  id: string;
  name: string;
  arguments: JsonObject;
}

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  /** Of the prompt's: those that were not read again. */
  cached_tokens: number;
  /** Of the completion's. */
  reasoning_tokens: number;
  prompt_seconds: number;
  completion_seconds: number;
}

export interface ReplyData {
  content: string;
  reasoning: string;
  tool_calls: ToolCall[];
  finish_reason: "stop" | "length" | "tool_calls" | "cancelled";
  usage: Usage;
  /** The stop string that ended it. */
  stop: string | null;
  thinking_cut: "budget" | "repetition" | null;
  answer_cut: "repetition" | null;
  notices: string[];
}

export interface Reply extends ReplyData {
  /** This reply as a message for the next turn. */
  message(): Message;
}

/** What happens before a reply is whole. */
export type Step =
  | { kind: "progress"; num_read: number; usage: Usage }
  | { kind: "reasoning" | "content"; text: string }
  | { kind: "tool_call"; call: ToolCall }
  | { kind: "arguments"; call: ToolCall; text: string };

export type Event = Step | { kind: "done"; reply: Reply };

export type ErrorCode =
  "request" | "context" | "network" | "damaged" | "outdated" | "storage" | "memory" | "browser" | "closed" | "internal";
