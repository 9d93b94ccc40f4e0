// The one sequence that the machine holds, and the snapshots from which a later prompt can go on.
// DeltaNet's state cannot be cut back, so a prompt starts from the longest snapshot that it begins with.

/** @import { Machine } from "../machine/machine.js" */
/** @import { Choice, Feeding, Snapshot } from "../machine/types.js" */

const MOST_SNAPSHOTS = 3; // each takes 20 MB for the 0.8B and the 2B

export class Sequence {
  #machine;
  /** @type {number[]} what the machine has read */
  #ids = [];
  /** @type {Snapshot[]} the shortest first */
  #snapshots = [];

  /** @param {Machine} machine */
  constructor(machine) {
    this.#machine = machine;
  }

  get length() {
    return this.#ids.length;
  }

  /**
   * Goes back as little as it can, so that what it holds is a start of the prompt, and not all of it.
   * @param {number[]} prompt
   */
  rewindFor(prompt) {
    let shared = 0;
    while (shared < prompt.length - 1 && this.#ids[shared] === prompt[shared]) shared++;
    if (shared === this.#machine.length && shared === this.length) return;
    this.#snapshots = this.#snapshots.filter(({ length }) => length <= shared);
    const snapshot = this.#snapshots.at(-1) ?? null;
    this.#machine.restore(snapshot);
    this.#ids.length = snapshot?.length ?? 0;
  }

  /**
   * Takes a snapshot here. To make room, it drops one that is at none of the prompt's marks, or else the shortest.
   * @param {number[]} marks
   */
  save(marks) {
    const snapshots = this.#snapshots;
    if (snapshots.at(-1)?.length === this.length) return;
    if (snapshots.length >= MOST_SNAPSHOTS) {
      const spare = snapshots.findIndex(({ length }) => !marks.includes(length));
      for (const snapshot of snapshots.splice(Math.max(spare, 0), 1)) this.#machine.drop(snapshot);
    }
    snapshots.push(this.#machine.save());
  }

  /**
   * @param {number[]} tokens
   * @param {Feeding} how
   */
  feed(tokens, how) {
    this.#machine.feed(tokens, how);
    this.#ids.push(...tokens);
  }

  /**
   * Reads some tokens, and draws the one after them.
   * @param {number[]} tokens
   * @param {Choice} choice
   * @param {Feeding} how
   */
  next(tokens, choice, how) {
    const token = this.#machine.next(tokens, choice, how);
    this.#ids.push(...tokens);
    return token;
  }
}
