// The C++ core as JavaScript sees it: numbered buffers, and programs whose slots hold rows of floats.
/// <reference lib="es2024.arraybuffer" />
/** @import { OnProgress, Part, Read, Span } from "./types.js" */
/** @import { startModule } from "./module.js" */
import { QwenletError } from "../errors.js";
import { internal } from "./errors.js";

export class Core {
  #memory;
  #workers;
  /** @type {Map<number, { address: number, size_bytes: number }>} */
  #buffers = new Map();
  /** @type {number[]} Numbers of buffers that were freed. */
  #spare = [];
  #unused;

  /**
   * @param {Awaited<ReturnType<typeof startModule>>} started
   * @param {number} num_weights The first buffers are theirs.
   */
  constructor({ name, memory, exports, workers }, num_weights) {
    this.kernels = name;
    this.threads = workers.length + 1;
    this.exports = exports;
    this.#memory = memory;
    this.#workers = workers;
    this.#unused = num_weights + 1;
  }

  /**
   * Returns the number of a new buffer of zeros.
   * @param {number} size_bytes
   */
  allocate(size_bytes) {
    const number = this.#spare.pop() ?? this.#unused++;
    this.#setBuffer(number, size_bytes);
    return number;
  }

  /** @param {number} buffer */
  free(buffer) {
    this.#setBuffer(buffer, 0);
    this.#spare.push(buffer);
  }

  /** @param {number} buffer */
  bytes(buffer) {
    const found = this.#buffers.get(buffer);
    if (!found) throw internal("there is no such buffer");
    return new Uint8Array(this.#memory.buffer, found.address, found.size_bytes);
  }

  /**
   * @param {number} address
   * @param {number} length
   */
  floats(address, length) {
    return new Float32Array(this.#memory.buffer, address, length);
  }

  /**
   * Gives the next call its arguments of any length.
   * @param {number[]} numbers
   */
  setNumbers(numbers) {
    const address = this.exports.numbers(numbers.length) >>> 0;
    new Float64Array(this.#memory.buffer, address, numbers.length).set(numbers);
  }

  /**
   * Copies a part's weights into memory, a piece at a time, and returns its programs by name.
   * @param {Part} part
   * @param {Read} read
   * @param {OnProgress} [on_progress]
   */
  async load(part, read, on_progress) {
    // Those of a load that failed are filled again.
    for (const [number, size_bytes] of part.buffers)
      if (!this.#buffers.has(number)) this.#setBuffer(number, size_bytes);
    const total_bytes = part.pieces.reduce((sum, piece) => sum + piece.size, 0);
    let done_bytes = 0;
    const buffer = new Uint8Array(Math.max(0, ...part.pieces.map(({ size }) => size))); // which leaves no garbage
    for (const piece of part.pieces) {
      const content = await read(piece, buffer);
      if (content.length !== piece.size) {
        throw new QwenletError("damaged", "A file of the model is damaged. Delete the model, and download it again.");
      }
      this.#spread(content, done_bytes, part.buffers);
      done_bytes += piece.size;
      on_progress?.(done_bytes, total_bytes);
    }
    return new Programs(this, part.programs);
  }

  close() {
    for (const worker of this.#workers) worker.terminate();
  }

  /**
   * @param {number} number
   * @param {number} size_bytes
   */
  #setBuffer(number, size_bytes) {
    this.#buffers.set(number, { address: this.exports.set_buffer(number, size_bytes) >>> 0, size_bytes });
  }

  /**
   * Copies bytes into the buffers, which count as one long one, from `offset` on.
   * @param {Uint8Array} content
   * @param {number} offset
   * @param {Part["buffers"]} buffers
   */
  #spread(content, offset, buffers) {
    let start = -offset; // of a buffer, in the content
    for (const [number, size_bytes] of buffers) {
      if (start < content.length && start + size_bytes > 0) {
        this.bytes(number).set(content.subarray(Math.max(start, 0), start + size_bytes), Math.max(-start, 0));
      }
      start += size_bytes;
    }
  }
}

/** Programs that share their slots. The first slots are the inputs, and a result is valid until the next run. */
export class Programs {
  #core;
  /** @type {Map<string, { address: number, outputs: number[] }>} */
  #programs = new Map();
  #first = 0;

  /**
   * @param {Core} core
   * @param {Part["programs"]} recorded
   */
  constructor(core, recorded) {
    this.#core = core;
    for (const [name, { ops, outputs }] of Object.entries(recorded)) {
      core.setNumbers(ops);
      const address = core.exports.new_program(this.#first);
      this.#first ||= address;
      this.#programs.set(name, { address, outputs });
    }
  }

  /**
   * Gives an input its shape, and has each of its rows filled.
   * @param {number} slot
   * @param {number} rows
   * @param {number} cols
   * @param {(row: Float32Array, index: number) => void} fill
   */
  setInput(slot, rows, cols, fill) {
    this.#core.exports.resize_slot(this.#first, slot, rows, cols);
    const rowAt = this.#rowsOf(slot);
    for (let index = 0; index < rows; index++) fill(rowAt(index), index);
  }

  /**
   * Runs a program, and returns the function that gives the rows of its first output.
   * @param {string} name
   * @param {Span} span
   * @param {number[][]} [indices]
   */
  run(name, span, indices = []) {
    const program = this.#programs.get(name);
    if (!program) throw internal(`there is no program "${name}"`);
    const lists = indices.flatMap((list) => [list.length, ...list]);
    this.#core.setNumbers([indices.length, ...lists, span.pages.length, ...span.pages, span.state]);
    this.#core.exports.run(program.address, span.start, span.num_tokens, span.prefill);
    return this.#rowsOf(program.outputs[0] ?? 0);
  }

  /** @param {number} slot */
  #rowsOf(slot) {
    const { exports } = this.#core;
    const address = exports.slot_data(this.#first, slot) >>> 0;
    const stride_bytes = 4 * exports.slot_stride(this.#first, slot);
    const cols = exports.slot_cols(this.#first, slot);
    return (/** @type {number} */ index) => this.#core.floats(address + index * stride_bytes, cols);
  }
}
