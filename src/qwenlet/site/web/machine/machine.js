// Runs a site's model on tokens and pixels, by replaying its recorded programs in the C++ core.
// Its calls block, so it belongs in a worker.
/** @import { Programs } from "./core.js" */
/** @import { Choice, Feeding, Image, MachineOptions, Manifest, Read, Snapshot } from "./types.js" */
import { QwenletError } from "../errors.js";
import { Core } from "./core.js";
import { internal, outOfMemory } from "./errors.js";
import { INTERFACE } from "./interface.js";
import { startModule } from "./module.js";
import { draw, shortlist } from "./sampling.js";
import { Sequence } from "./sequence.js";
import { encode } from "./tower.js";

/**
 * Loads the text model. `read` is kept for the vision tower, which is loaded at the first picture.
 * @param {Manifest} manifest
 * @param {Read} read
 * @param {MachineOptions} [options]
 */
export async function openMachine(manifest, read, options = {}) {
  if (manifest.machine?.interface !== INTERFACE) {
    throw new QwenletError("outdated", "This model was written for another version of the page. Reload the page.");
  }
  const { text, vision } = manifest.machine;
  const started = await startModule(manifest.machine, read, options);
  const core = new Core(started, text.buffers.length + (vision?.buffers.length ?? 0));
  try {
    core.exports.start(core.threads);
    const programs = await core.load(text, read, options.on_progress);
    return new Machine(manifest, read, core, new Sequence(core, programs, text));
  } catch (error) {
    core.close();
    throw error;
  }
}

/** One sequence of a loaded model. */
export class Machine {
  /** Whether a call failed halfway. The machine must then be closed. */
  broken = false;
  #manifest;
  #read;
  #core;
  #sequence;
  /** @type {Programs | null} */
  #tower = null;

  /**
   * @param {Manifest} manifest
   * @param {Read} read
   * @param {Core} core
   * @param {Sequence} sequence
   */
  constructor(manifest, read, core, sequence) {
    this.threads = core.threads;
    this.kernels = core.kernels;
    this.#manifest = manifest;
    this.#read = read;
    this.#core = core;
    this.#sequence = sequence;
  }

  /** How many tokens have been read. */
  get length() {
    return this.#sequence.length;
  }

  /**
   * Reads tokens.
   * @param {ArrayLike<number>} tokens
   * @param {Feeding} [how]
   */
  feed(tokens, how = {}) {
    this.#guarded(() => this.#sequence.feed(Array.from(tokens), how));
  }

  /**
   * Reads at least one token, and draws the one after, which is not yet read.
   * @param {ArrayLike<number>} tokens
   * @param {Choice} choice
   * @param {Feeding} [how]
   */
  next(tokens, choice, how = {}) {
    const { text } = this.#manifest.machine;
    return this.#guarded(() => {
      const [logits = new Float32Array()] = this.#sequence.logits(Array.from(tokens), how, shortlist(choice, text), 1);
      return draw(this.#core, logits, choice, text);
    });
  }

  /**
   * Reads tokens, and returns the logits that follow each of the last `count`, row after row.
   * @param {ArrayLike<number>} tokens
   * @param {Feeding} [how]
   * @param {number} [count] From 1 to 256.
   */
  logits(tokens, how = {}, count = 1) {
    const { vocab_size } = this.#manifest.machine.text;
    return this.#guarded(() => {
      const all = new Float32Array(count * vocab_size);
      const rows = this.#sequence.logits(Array.from(tokens), how, [], count);
      for (const [index, row] of rows.entries()) all.set(row, index * vocab_size);
      return all;
    });
  }

  /** Keeps the sequence as it is now. There is memory for four snapshots. */
  save() {
    return this.#guarded(() => this.#sequence.save());
  }

  /**
   * Goes back to a snapshot, or with null to the empty sequence. Every longer snapshot is dropped.
   * @param {Snapshot | null} snapshot
   */
  restore(snapshot) {
    this.#guarded(() => this.#sequence.restore(snapshot));
  }

  /** @param {Snapshot} snapshot */
  drop(snapshot) {
    this.#guarded(() => this.#sequence.drop(snapshot));
  }

  /**
   * Turns an image into the embeddings of its tokens, one image at a time. Events are handled between its slices.
   * @param {Image} image
   * @param {AbortSignal} [signal]
   */
  async encode(image, signal) {
    const part = this.#manifest.machine.vision;
    if (!part) throw internal("it has no vision tower");
    if (!image.width || !image.height || image.width % 32 || image.height % 32) {
      throw internal("an image's sides are not multiples of 32");
    }
    this.#tower ??= await this.#core.load(part, this.#read);
    const slices = encode(this.#core, this.#tower, part, image);
    for (;;) {
      if (signal?.aborted) slices.throw(signal.reason);
      const slice = this.#guarded(() => slices.next());
      if (slice.done) return slice.value;
      await nextTask();
    }
  }

  /** Ends the threads. The memory is freed with the last reference to the machine. */
  close() {
    this.broken = true;
    this.#core.close();
  }

  /**
   * @template T
   * @param {() => T} work
   */
  #guarded(work) {
    if (this.broken) throw internal("it was used after a failure");
    try {
      return work();
    } catch (error) {
      this.broken = true;
      if (error instanceof QwenletError) throw error;
      const weights = this.#manifest.files.reduce((sum, piece) => sum + piece.size, 0);
      throw error instanceof RangeError && /alloc|memory/i.test(error.message)
        ? outOfMemory(weights)
        : internal(`${error}`);
    }
  }
}

/** Lets waiting messages through. A timer would be slowed down in a hidden tab. */
export function nextTask() {
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(null);
  });
}
