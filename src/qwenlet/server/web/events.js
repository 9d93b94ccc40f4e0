// How the parts of the page hear of each other's changes. types.d.ts lists the events.

/** @import { Events } from "./types.js" */

/** @type {Map<string, unknown[]>} */
const listeners = new Map();

/**
 * @template {keyof Events} Name
 * @param {Name | Name[]} names
 * @param {(...details: Events[Name]) => unknown} listener
 */
export function on(names, listener) {
  for (const name of Array.isArray(names) ? names : [names]) {
    listeners.set(name, [...(listeners.get(name) ?? []), listener]);
  }
}

/**
 * @template {keyof Events} Name
 * @param {Name} name
 * @param {Events[Name]} details
 */
export function emit(name, ...details) {
  const waiting = /** @type {((...details: Events[Name]) => unknown)[]} */ (listeners.get(name) ?? []);
  for (const listener of waiting) listener(...details);
}

/**
 * Tells the user of something that went wrong.
 * @param {string} message
 */
export function complain(message) {
  emit("problem", { message });
}
