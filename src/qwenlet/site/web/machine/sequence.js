// Runs one sequence through the text model, as model/decoder.py runs a batch.
/** @import { Core, Programs } from "./core.js" */
/** @import { Feeding, Snapshot, TextPart } from "./types.js" */
import { internal } from "./errors.js";

const CHUNK_TOKENS = 256;

export class Sequence {
  length = 0;
  #core;
  #programs;
  #part;
  /** @type {number[]} The KV cache. */
  #pages = [];
  /** Every DeltaNet layer's state. */
  #state;
  /** A text token's position less its index, which pictures make negative. */
  #shift = 0;
  /** @type {Map<Snapshot, { state: number, shift: number }>} */
  #saved = new Map();

  /**
   * @param {Core} core
   * @param {Programs} programs
   * @param {TextPart} part
   */
  constructor(core, programs, part) {
    this.#core = core;
    this.#programs = programs;
    this.#part = part;
    this.#state = core.allocate(part.state_bytes);
  }

  /**
   * @param {number[]} tokens
   * @param {Feeding} how
   */
  feed(tokens, how) {
    for (let first = 0; first < tokens.length; first += CHUNK_TOKENS) {
      this.#run("fill", tokens.slice(first, first + CHUNK_TOKENS), how, []);
    }
  }

  /**
   * Reads tokens, and returns the logits of the last `count`, as views of the core's memory.
   * @param {number[]} tokens
   * @param {Feeding} how
   * @param {number[]} shortlist As csrc/runtime/head.cpp reads it. If it is empty, every logit is exact.
   * @param {number} count At most a chunk.
   */
  logits(tokens, how, shortlist, count) {
    const last = tokens.slice(-CHUNK_TOKENS);
    this.feed(tokens.slice(0, -CHUNK_TOKENS), how);
    const wanted = Array.from({ length: count }, (_, index) => last.length - count + index);
    const rowAt = this.#run("step", last, how, [wanted, [], shortlist]);
    return wanted.map((_, index) => rowAt(index));
  }

  /**
   * Only the recurrent state is copied, since the pages are only ever appended to.
   * @returns {Snapshot}
   */
  save() {
    const state = this.#core.allocate(this.#part.state_bytes);
    this.#core.bytes(state).set(this.#core.bytes(this.#state));
    const saved = this.#saved;
    /** @type {Snapshot} */
    const snapshot = {
      length: this.length,
      get dropped() {
        return !saved.has(snapshot);
      },
    };
    saved.set(snapshot, { state, shift: this.#shift });
    return snapshot;
  }

  /** @param {Snapshot | null} snapshot */
  restore(snapshot) {
    const saved = snapshot && this.#saved.get(snapshot);
    if (snapshot && !saved) throw internal("a dropped snapshot was restored");
    this.length = snapshot?.length ?? 0;
    this.#shift = saved?.shift ?? 0;
    if (saved) this.#core.bytes(this.#state).set(this.#core.bytes(saved.state));
    else this.#core.bytes(this.#state).fill(0);
    for (const other of this.#saved.keys()) if (other.length > this.length) this.drop(other);
    for (const page of this.#pages.splice(Math.ceil(this.length / this.#part.page_tokens))) this.#core.free(page);
  }

  /** @param {Snapshot} snapshot */
  drop(snapshot) {
    const saved = this.#saved.get(snapshot);
    if (saved) this.#core.free(saved.state);
    this.#saved.delete(snapshot);
  }

  /**
   * @param {string} program
   * @param {number[]} tokens
   * @param {Feeding} how
   * @param {number[][]} indices
   */
  #run(program, tokens, { prefill = false, pictures = [] }, indices) {
    const { width, rope, page_tokens, page_bytes, embedding } = this.#part;
    const start = this.length;
    const num_tokens = tokens.length;
    while (this.#pages.length * page_tokens < start + num_tokens) this.#pages.push(this.#core.allocate(page_bytes));
    const inPictures = tokens.map((_, row) => placeInPicture(pictures, start + row));
    this.#core.setNumbers(embedding);
    this.#programs.setInput(0, num_tokens, width, (x, row) => {
      const place = inPictures[row];
      if (place) x.set(place.picture.embeddings.subarray(place.offset * width, (place.offset + 1) * width));
      else this.#core.exports.decode_row(tokens[row] ?? -1, x.byteOffset);
    });
    this.#programs.setInput(1, num_tokens, 2 * rope.frequencies.length, (rotation, row) => {
      rotate(rotation, this.#nextPosition(start + row, inPictures[row]), rope);
    });
    this.length += num_tokens;
    return this.#programs.run(program, { start, num_tokens, prefill, pages: this.#pages, state: this.#state }, indices);
  }

  /**
   * A token's time, row and column, as in core/vision.py. The text after a picture goes on from its largest.
   * @param {number} index
   * @param {ReturnType<typeof placeInPicture>} place
   */
  #nextPosition(index, place) {
    const time = index + this.#shift - (place?.offset ?? 0);
    if (!place) return [time, time, time];
    const { rows, cols } = place.picture;
    if (place.offset === rows * cols - 1) this.#shift += Math.max(rows, cols) - rows * cols;
    return [time, time + Math.floor(place.offset / cols), time + (place.offset % cols)];
  }
}

/**
 * The picture that has the sequence's token at this index, and which of its tokens that is.
 * @param {NonNullable<Feeding["pictures"]>} pictures
 * @param {number} index
 */
function placeInPicture(pictures, index) {
  const found = pictures.find(({ start, picture }) => start <= index && index < start + picture.rows * picture.cols);
  return found && { picture: found.picture, offset: index - found.start };
}

/**
 * Writes cosines, then sines, as model/rope.py does. The angles are rounded to 32 bits, as in training.
 * @param {Float32Array} rotation
 * @param {number[]} position
 * @param {TextPart["rope"]} rope
 */
function rotate(rotation, position, { frequencies, axes, amplitude }) {
  frequencies.forEach((frequency, pair) => {
    const angle = Math.fround((position[axes[pair] ?? 0] ?? 0) * frequency);
    rotation[pair] = amplitude * Math.cos(angle);
    rotation[frequencies.length + pair] = amplitude * Math.sin(angle);
  });
}
