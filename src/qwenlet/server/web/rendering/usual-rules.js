// The rules of markdown-it that ours build on. It exports none, so each is taken from a parser that has no other.
import MarkdownIt from "../libraries/markdown-it.js";

/**
 * @template {unknown[]} Args
 * @param {import("../libraries/markdown-it.js").Ruler<Args, boolean>} ruler
 * @param {string} name
 */
function ruleOf(ruler, name) {
  ruler.enableOnly(name);
  return /** @type {(...args: Args) => boolean} */ (ruler.getRules("")[0]);
}

const parser = new MarkdownIt();
export const usualEmphasis = ruleOf(parser.inline.ruler, "emphasis");
export const usualTable = ruleOf(parser.block.ruler, "table");
