import type { Quote } from "./documents/types.js";
import type { Chat } from "./store/chat.js";

/** How a message or a draft refers to a file, whose bytes are in the database. */
export interface AttachedFile {
  id: string;
  name: string;
  /** "image", "video" or "file" */
  kind: string;
  leftOut?: boolean;
  tokens?: number;
  digest?: string;
}

export type Status = "writing" | "done" | "stopped" | "interrupted" | "length" | "full" | "looping" | "failed";

/** docs/web-chat.md describes the fields. */
export interface Message {
  id: string;
  parent: string;
  time: number;
  /** Counts its changes, so that an older one never overwrites a newer. */
  revision: number;
  role: "user" | "assistant";
  content: string;
  /** The user's only. The rest are the model's only. */
  files?: AttachedFile[];
  reasoning?: string;
  status?: Status;
  note?: string;
  model?: string;
  continuedBy?: string[];
  tokens?: number;
  notices?: string[];
  quotes?: Quote[];
  problem?: Problem | null;
}

export interface Header {
  id: string;
  title: string;
  time: number;
  /** The child that is shown, by its parent. Without one, the newest is. */
  choices: Record<string, string>;
  releasedTime?: number;
}

/** A change to a chat. It names only what it alters. */
export interface Change {
  chat: string;
  /** The header to store if the chat is not there. Without it, a change to a deleted chat is dropped. */
  create?: Header;
  header?: Partial<Header>;
  choices?: Record<string, string>;
  /** To add or replace. */
  messages?: Message[];
  removed?: string[];
  /** Its one message has only grown. */
  onlyWords?: boolean;
}

export type Stores = Record<"chats" | "messages" | "files", IDBObjectStore>;

export interface Draft {
  text: string;
  files: AttachedFile[];
}

/** A chat that a search found. */
export interface Match {
  header: Header;
  messageId?: string;
  excerpt?: string;
}

/** Something to tell the user. */
export interface Problem {
  message: string;
  code?: string;
  file?: AttachedFile;
  isGood?: boolean;
  chat?: Chat;
  reply?: Message;
}

/** What the provider thinks of a file in a draft. Its state is unknown if nobody answered. */
export interface FileCheck {
  state: "waiting" | "good" | "refused" | "unknown";
  tokens: number;
  notices: string[];
  fault?: string;
  done?: Promise<void>;
}

/** How far the prefill of a prompt is, and what else a reply waits for. */
export interface Progress {
  processed?: number;
  total?: number;
  stage?: string;
}

/** What runs the models. Its failures are ProviderErrors. */
export interface Provider {
  /** Whether it reads documents and video, besides pictures. */
  readsDocuments: boolean;
  maxFileBytes: number;
  /** What to do with a file over that limit. */
  largeFileAdvice: string;
  listModels(): Promise<ChatModel[]>;
  /** Writes a reply. Stopping it throws an AbortError. */
  stream(request: ReplyRequest, signal: AbortSignal): AsyncIterable<Chunk>;
  countTokens(text: string, signal: AbortSignal): Promise<number>;
  /** Throws if the model cannot take the file. Its tokens are 0 if they are not known. */
  checkFile(file: AttachedFile, signal?: AbortSignal): Promise<{ tokens: number; notices: string[] }>;
  viewFile(file: AttachedFile): Promise<{ tokens: number; notices: string[]; parts: FilePart[] }>;
  /** The name by which it knows a file, if it has one for it. */
  digestOf(file: AttachedFile): string | undefined;
  /** Whether these files will be searched, since they are too long to be read whole. */
  willSearch(files: AttachedFile[]): boolean;
  /** Shows a quote on its page, which may be in one of these files. */
  openQuote(quote: Quote, files: AttachedFile[]): void;
}

/** As the server's /v1/models lists it. */
export interface ChatModel {
  id: string;
  features: string[];
  max_model_len: number;
  thinks?: boolean;
}

/** Null stands for the default. */
export interface ReplyRequest {
  system: string;
  history: Message[];
  /** Whether the last of the history is the reply itself, which is to go on. */
  continues: boolean;
  think: boolean | null;
  temperature: number | null;
  maxTokens: number | null;
}

/** A piece of a reply, as the server streams a chat completion. */
export interface Chunk {
  model?: string;
  choices?: Choice[];
  usage?: Usage;
  timings?: { predicted_per_second?: number };
  prompt_progress?: { processed: number; total: number };
  stage?: string;
  notice?: string;
  notices?: string[];
  citations?: Quote[];
  /** Its prompt holds the passages of a search, and not the chat. */
  isSearch?: boolean;
}

export interface Choice {
  delta?: { content?: string; reasoning_content?: string };
  finish_reason?: string | null;
  thinking_cut?: string | null;
  answer_cut?: string | null;
}

export interface Usage {
  completion_tokens: number;
  total_tokens: number;
  completion_tokens_details?: { reasoning_tokens?: number };
}

/** A text, or the address of a picture, which has `seconds` if it is a frame of a video. */
export interface FilePart {
  text: string;
  picture: string | null;
  seconds: number | null;
}

/** What each event tells its listeners. */
export interface Events {
  /** Its messages, branches or title changed. It is undefined if this tab has not loaded it. */
  chat: [chat: Chat | undefined];
  /** A reply grew. */
  words: [chat: Chat, reply: Message];
  /** A chat is gone. */
  deleted: [id: string];
  /** The page shows another chat, at its end or at a message. */
  opened: [chat: Chat, message: Message | undefined];
  /** A draft was changed from outside its box. */
  draft: [key: string];
  /** A user's message should be opened for editing. */
  edit: [message: Message];
  /** The provider has judged an attached file. */
  checked: [];
  settings: [names: string[]];
  /** The list of models was read. */
  models: [];
  /** Something to tell the user, or null to take it back. */
  problem: [problem: Problem | null];
}

/** What tabs tell each other. The texts are ids of chats and replies, and keys of drafts. */
export interface TabMessages {
  change: Change;
  imported: Change[];
  deleted: string;
  stop: string;
  "who-writes": string;
  "i-write": string;
  "whose-drafts": null;
  "my-draft": string;
}
