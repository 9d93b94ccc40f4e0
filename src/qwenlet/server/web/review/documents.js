// Each row's document, as the page viewer takes it. The last few are kept, so the next one can be fetched early.

import { pageOf } from "../pages/citations.js";
import { remembering } from "../pages/viewer.js";
import { post } from "./api.js";
import { leavesOf } from "./form.js";

/** @import { PageAddress, PageSource } from "../pages/types.js" */
/** @import { Row } from "./types.js" */

const NUM_KEPT = 4;
/** @type {Map<string, PageSource>} */
const sources = new Map(); // the one that was used last is last

/** @param {string} key */
export function sourceOf(key) {
  const source =
    sources.get(key) ??
    remembering({
      outline: async () => /** @type {{ pages: PageAddress[] }} */ (await post("outline", { key })).pages,
      page: ({ part, index }) => post("page", { key, part, index }),
    });
  sources.delete(key);
  sources.set(key, source);
  for (const old of [...sources.keys()].slice(0, -NUM_KEPT)) sources.delete(old);
  return source;
}

/**
 * Fetches the page that a row is likely to open with.
 * @param {string} key
 */
export async function prepare(key) {
  const source = sourceOf(key);
  const leaves = leavesOf((await fetchRow(key)).nodes);
  const first = leaves.find((leaf) => leaf.evidence.status === "doubtful") ?? leaves[0];
  const address = (first && (await pageOf(source, first.evidence))) ?? (await source.outline())[0];
  if (address) await source.page(address);
}

/** @param {string} key */
export async function fetchRow(key) {
  return /** @type {{ row: Row }} */ (await post("row", { key })).row;
}
