export type { Machine } from "./machine.js";

/** A file of the model. Its path is relative to the site's folder. */
export interface Piece {
  path: string;
  size: number;
  sha256: string;
}

/** model.json, as site/folder.py writes it. */
export interface Manifest {
  format: 1;
  /** A hash of all the rest. */
  version: string;
  name: string;
  context: number;
  /** Every file of the model, each once. */
  files: Piece[];
  tokenizer: Piece[];
  chat: unknown;
  vision: null | { image_pixels: [number, number]; most_tokens: number };
  machine: {
    interface: number;
    most_bytes: number;
    /** Fastest first. */
    modules: { name: string; piece: Piece }[];
    text: TextPart;
    vision: VisionPart | null;
  };
}

export interface Part {
  /** The number and the size of each buffer of weights, in the order in which the pieces fill them. */
  buffers: [number, number][];
  pieces: Piece[];
  programs: Record<string, { ops: number[]; outputs: number[] }>;
  width: number;
  page_tokens: number;
  page_bytes: number;
}

export interface TextPart extends Part {
  /** The matrix, as the module reads one. */
  embedding: number[];
  /** That can be generated. The rest of the vocabulary pads the embedding. */
  num_tokens: number;
  vocab_size: number;
  state_bytes: number;
  rope: { frequencies: number[]; axes: number[]; amplitude: number };
}

export interface VisionPart extends Part {
  /** The buffer with [table_side, table_side, width] floats. */
  position_table: number;
  table_side: number;
  rope_base: number;
  head_size: number;
  num_layers: number;
}

/** Gives a piece's bytes, which then belong to the machine. It may put them at the start of `buffer`. */
export type Read = (piece: Piece, buffer?: Uint8Array<ArrayBuffer>) => Promise<Uint8Array>;
export type OnProgress = (done_bytes: number, total_bytes: number) => void;

export interface MachineOptions {
  /** Without `crossOriginIsolated` there is always one. */
  threads?: number;
  /** The name of a module, to use in place of the fastest. */
  kernels?: string;
  on_progress?: OnProgress;
}

/** RGBA pixels, as ImageData has them. Both sides are multiples of 32. */
export interface Image {
  data: Uint8Array | Uint8ClampedArray;
  width: number;
  height: number;
}

/** The embeddings of rows x cols tokens. */
export interface Picture {
  rows: number;
  cols: number;
  embeddings: Float32Array;
}

export interface Feeding {
  /** Whether the arithmetic may round further, for speed. */
  prefill?: boolean;
  /** Each with the index of its first token in the whole sequence. The ids of those tokens are ignored. */
  pictures?: { start: number; picture: Picture }[];
}

/** How a token is drawn, as in engine/sampling.py. */
export interface Choice {
  temperature: number;
  top_k: number;
  top_p: number;
  min_p: number;
  /** A random number in [0, 1). */
  uniform: number;
  presence_penalty?: number;
  frequency_penalty?: number;
  repetition_penalty?: number;
  /** How often each token was generated, for the penalties. */
  counts?: Map<number, number>;
  banned?: number[];
}

/** A sequence's first `length` tokens. */
export interface Snapshot {
  readonly length: number;
  readonly dropped: boolean;
}

/** Consecutive rows of one sequence, whose pages and state are numbers of buffers. */
export interface Span {
  start: number;
  num_tokens: number;
  prefill: boolean;
  pages: number[];
  state: number;
}

/** What csrc/wasm/entry.cpp exports. Addresses come back signed. */
export interface Exports {
  __stack_pointer: WebAssembly.Global;
  suits_processor(): number;
  start(num_threads: number): void;
  run_thread(body: number): void;
  fail_thread(): void;
  numbers(count: number): number;
  set_buffer(number: number, size_bytes: number): number;
  new_program(sibling: number): number;
  resize_slot(program: number, slot: number, rows: number, cols: number): void;
  slot_data(program: number, slot: number): number;
  slot_cols(program: number, slot: number): number;
  slot_stride(program: number, slot: number): number;
  run(program: number, start: number, num_tokens: number, prefill: boolean): void;
  decode_row(row: number, out: number): void;
  sample(
    logits: number,
    count: number,
    temperature: number,
    top_k: number,
    top_p: number,
    min_p: number,
    uniform: number,
  ): number;
}
