// A chat is a tree of messages. Editing or retrying adds a sibling, so every version is kept.

/** @import { Header, Message } from "../types.js" */

export const ROOT = ""; // the parent of a chat's first message
const TITLE_LENGTH = 60;

export function newId() {
  const random = crypto.getRandomValues(new Uint32Array(2)); // randomUUID is missing over plain HTTP
  return [Date.now(), ...random].map((number) => number.toString(36)).join("-");
}

/** @param {Message} message */
export function titleFor(message) {
  const text = message.content.trim() || message.files?.[0]?.name || "Chat";
  const start = text.slice(0, 4 * TITLE_LENGTH).replace(/\s+/g, " ");
  return [...start].slice(0, TITLE_LENGTH).join("");
}

/**
 * Who wrote a reply, such as "4b" or "4b, then 9b".
 * @param {Message} reply
 */
export function authorsOf(reply) {
  return [reply.model, ...(reply.continuedBy ?? [])].filter(Boolean).join(", then ");
}

/** @param {Message} message */
export function givenFiles(message) {
  return (message.files ?? []).filter((file) => !file.leftOut);
}

export class Chat {
  /** @type {Map<string, Message>} */
  #messages = new Map();
  /** @type {Map<string, Message[]>} */
  #children = new Map(); // by parent, oldest first

  /**
   * @param {Header} header
   * @param {Message[]} messages
   */
  constructor(header = { id: newId(), title: "", time: 0, choices: {} }, messages = []) {
    this.header = header;
    for (const message of messages) this.put(message);
  }

  get id() {
    return this.header.id;
  }

  get isEmpty() {
    return this.#messages.size === 0;
  }

  get messages() {
    return [...this.#messages.values()];
  }

  /** @param {string} id */
  get(id) {
    return this.#messages.get(id);
  }

  /** @param {string} id */
  childrenOf(id) {
    return this.#children.get(id) ?? [];
  }

  /** @param {Message} message */
  versionsOf(message) {
    return this.childrenOf(message.parent);
  }

  /**
   * Adds a message, or updates in place the one with its id.
   * @param {Message} message
   */
  put(message) {
    const known = this.get(message.id);
    if (known) {
      Object.assign(known, message);
      return;
    }
    const versions = [...this.versionsOf(message), message];
    versions.sort((a, b) => a.time - b.time);
    this.#children.set(message.parent, versions);
    this.#messages.set(message.id, message);
  }

  /** @param {string} id */
  remove(id) {
    const message = this.get(id);
    if (!message) return;
    const others = this.versionsOf(message).filter((version) => version !== message);
    this.#children.set(message.parent, others);
    this.#messages.delete(id);
  }

  /** The messages that are shown, from the first to the last. */
  path() {
    const path = [];
    let message = this.shownChild(ROOT);
    while (message) {
      path.push(message);
      message = this.shownChild(message.id);
    }
    return path;
  }

  /**
   * The messages that lead to this one, and itself.
   * @param {Message} message
   */
  pathTo(message) {
    const path = [message];
    for (let step = this.get(message.parent); step; step = this.get(step.parent)) path.push(step);
    return path.reverse();
  }

  /**
   * What the model is given for a reply: the turns that lead to it, without those that failed, and its own words.
   * @param {Message} reply
   */
  historyOf(reply) {
    const path = this.pathTo(reply);
    /** @type {(message: Message, next: Message | undefined) => unknown} */
    const isGiven = (message, next) =>
      message.role === "user" ? next === reply || next?.status !== "failed" : message.content.trim();
    return path.filter((message, index) => isGiven(message, path[index + 1]));
  }

  /** The files that the model is given with the next message. */
  givenFiles() {
    const last = this.path().at(-1);
    const turns = last ? this.historyOf(last) : [];
    if (last?.status === "failed") turns.pop();
    return turns.flatMap(givenFiles);
  }

  /** @param {string} parent */
  shownChild(parent) {
    const children = this.childrenOf(parent);
    const chosen = this.header.choices[parent];
    return children.find((child) => child.id === chosen) ?? children.at(-1);
  }
}
