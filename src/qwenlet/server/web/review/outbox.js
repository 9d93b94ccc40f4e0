// Changes that are not saved yet. They wait in the browser's storage, so they outlast a reload, the tab and the server.

import { messageOf } from "../errors.js";
import { post } from "./api.js";

/** @import { Change, Refusal, Row, Unsaved } from "./types.js" */

const RETRY_MS = 1000;

export class Outbox {
  /** Why the last change could not be sent. */
  fault = "";
  /** @type {Change[]} */ undoings = []; // of this tab's changes, the latest last
  #job;
  #prefix;
  #onChange;
  #lastTime = 0;
  #retry = 0;

  /**
   * @param {string} job
   * @param {(saved?: Row) => void} onChange
   */
  constructor(job, onChange) {
    this.#job = job;
    this.#prefix = `qwenlet.review.v1.${job}.`;
    this.#onChange = onChange;
  }

  /**
   * Returns those of every tab, the oldest first. Each is an item of its own, so no tab overwrites another's.
   * @returns {Unsaved[]}
   */
  all() {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(this.#prefix));
    return names.sort().flatMap((name) => JSON.parse(localStorage.getItem(name) ?? "[]"));
  }

  /**
   * @param {Change} change
   * @param {Change} [undoing] which takes it back
   */
  add(change, undoing) {
    if (undoing) this.undoings.push(undoing);
    this.#lastTime = Math.max(Date.now(), this.#lastTime + 1);
    this.#put({ id: `${this.#lastTime}-${crypto.randomUUID()}`, change });
    this.#onChange();
    return this.send();
  }

  /** Takes the last change back, and returns the key of its row. */
  undo() {
    const change = this.undoings.pop();
    if (!change) return null;
    const isUndone = (/** @type {Unsaved} */ one) => one.change.key === change.key && isAt(one.change, change);
    for (const refused of this.all().filter((one) => one.refusal && isUndone(one))) this.#remove(refused);
    this.add(change);
    return change.key;
  }

  /** @param {Unsaved} unsaved */
  discard(unsaved) {
    this.#remove(unsaved);
    this.#onChange();
  }

  /** Sends what waits, in order and from one tab at a time. It ends when all is sent, or has to wait. */
  async send() {
    await navigator.locks.request(this.#prefix, async () => {
      try {
        for (let next = this.#next(); next; next = this.#next()) await this.#deliver(next);
        this.fault = "";
      } catch (error) {
        this.fault = messageOf(error);
        clearTimeout(this.#retry);
        this.#retry = setTimeout(() => this.send(), RETRY_MS);
      }
    });
    this.#onChange();
  }

  #next() {
    return this.all().find((unsaved) => !unsaved.refusal);
  }

  /** @param {Unsaved} unsaved */
  async #deliver(unsaved) {
    /** @type {{ row?: Row, refusal?: Refusal }} */
    const { row, refusal } = await post("change", { ...unsaved.change, job: this.#job });
    const sameRow = this.all().filter(({ id, change }) => id > unsaved.id && change.key === unsaved.change.key);
    const isRetyped = sameRow.some(({ change }) => change.action === "set" && isAt(change, unsaved.change));
    this.#remove(unsaved);
    if (refusal && !isRetyped) {
      this.#put({ ...unsaved, refusal });
      for (const later of sameRow) {
        if (later.change.action === "accept") this.#remove(later); // it was accepted with the value that is refused
      }
    }
    this.fault = "";
    this.#onChange(row);
  }

  /** @param {Unsaved} unsaved */
  #put(unsaved) {
    localStorage.setItem(this.#prefix + unsaved.id, JSON.stringify(unsaved));
  }

  /** @param {Unsaved} unsaved */
  #remove(unsaved) {
    localStorage.removeItem(this.#prefix + unsaved.id);
  }
}

/**
 * @param {{ steps?: unknown }} one
 * @param {{ steps?: unknown }} other
 */
export function isAt(one, other) {
  return JSON.stringify(one.steps) === JSON.stringify(other.steps);
}
