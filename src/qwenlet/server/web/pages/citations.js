// Finds where a citation stands: on which page, and where in that page's text.

/** @import { Box, Citation, PageAddress, PageSource } from "./types.js" */

const MOST_PAGES_SEARCHED = 40;
const WORD_CHARACTER = /[\p{Script=Latin}\p{Script=Cyrillic}\p{Script=Greek}\p{N}]/u;

/**
 * Returns the page of a citation. A mail or an archive can have several of one number, and then the quote tells.
 * @param {PageSource} source
 * @param {Citation} citation
 * @returns {Promise<PageAddress | undefined>}
 */
export async function pageOf(source, { page, quote }) {
  const candidates = (await source.outline()).filter((address) => address.number === page);
  if (!quote) return page === null ? undefined : candidates[0];
  if (candidates.length > 1) {
    for (const address of candidates.slice(0, MOST_PAGES_SEARCHED)) {
      if ((await source.page(address)).text.includes(quote)) return address;
    }
  }
  return candidates[0];
}

/**
 * Returns where a quote starts in a text, or -1. Of several places it takes a whole word, on the line with most hints.
 * @param {string} text
 * @param {string} quote
 * @param {string[]} hints such as the value's label
 */
export function placeOf(text, quote, hints) {
  let best = { start: -1, score: -1 };
  for (let start = text.indexOf(quote); quote && start >= 0; start = text.indexOf(quote, start + 1)) {
    const end = start + quote.length;
    const [before = ""] = text
      .slice(Math.max(start - 200, 0), start)
      .split("\n")
      .slice(-1);
    const [after = ""] = text.slice(end, end + 200).split("\n");
    const line = `${before} ${after}`.toLowerCase();
    const isWhole = !WORD_CHARACTER.test(before.slice(-1)) && !WORD_CHARACTER.test(after.slice(0, 1));
    const numHints = hints.filter((hint) => line.includes(hint.toLowerCase())).length;
    const score = isWhole ? hints.length + 1 + numHints : numHints;
    if (score > best.score) best = { start, score };
  }
  return best.start;
}

/**
 * Returns the box around some others.
 * @param {Box[]} boxes
 * @returns {Box}
 */
export function around(boxes) {
  const sides = (/** @type {0 | 1 | 2 | 3} */ side) => boxes.map((box) => box[side]);
  return [Math.min(...sides(0)), Math.min(...sides(1)), Math.max(...sides(2)), Math.max(...sides(3))];
}
