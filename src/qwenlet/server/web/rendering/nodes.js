// What the parts of the renderer share about their tree.

/** @import { Tree } from "./types.js" */

/** The only addresses that become links. */
export const LINK = /^(?:https?:\/\/|mailto:)/i;

/**
 * The same nodes, with neighbouring texts made one and empty ones left out.
 * @param {Tree[]} nodes
 */
export function joined(nodes) {
  /** @type {Tree[]} */
  const result = [];
  for (const node of nodes) {
    const last = result.at(-1);
    if (typeof node === "string" && typeof last === "string") result[result.length - 1] = last + node;
    else if (node) result.push(node);
  }
  return result;
}
