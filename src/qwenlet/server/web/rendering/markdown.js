// Parses a model's Markdown with markdown-it, and builds a tree of elements from its tokens.
import MarkdownIt from "../libraries/markdown-it.js";
import { highlighted } from "./code.js";
import { keepLiterals } from "./literals.js";
import { formula } from "./mathml.js";
import { findMaths } from "./maths.js";
import { joined, LINK } from "./nodes.js";
import { keepCells } from "./tables.js";

/** @import { Token } from "../libraries/markdown-it.js" */
/** @import { Branch, RenderedText, Tree } from "./types.js" */
/** @typedef {{ token: Token, children: Nested[] }} Nested A token with those that it encloses. */

const MAX_CHARACTERS = 400_000;
const MAX_NESTING = 40;
const NUM_OPEN_BLOCKS = 2; // more text can change the last block, and can join it to the one before, as `2` becomes `2.`
const TASK = /^\[([ xX])\] /;

const parser = new MarkdownIt({ html: false, linkify: true, maxNesting: MAX_NESTING });
parser.disable("reference"); // it hides `[1]: https://...`, which models write as a list of sources
parser.validateLink = (address) => LINK.test(address);
parser.normalizeLinkText = (text) => text;
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // setup.py is no address in Paraguay
parser.use(findMaths).use(keepLiterals).use(keepCells);

/**
 * @param {string} text
 * @returns {RenderedText}
 */
export function render(text) {
  const environment = { firstUnclosedLine: undefined };
  const tokens = text.length > MAX_CHARACTERS ? null : parser.parse(text, environment);
  if (!tokens || isTooDeep(tokens)) {
    return { blocks: [["p", { class: "plain" }, [text]]], numSettledBlocks: 0, settledLength: 0 };
  }
  const blocks = nested(tokens);
  const ranges = blocks.map(({ token }) => token.map ?? [0, 0]);
  const numSettledBlocks = numSettled(ranges, environment.firstUnclosedLine ?? Infinity);
  const numSettledLines = numSettledBlocks && ranges[numSettledBlocks]?.[0];
  const settledLength = text.split(/(?<=\n|\r(?!\n))/, numSettledLines).join("").length;
  return { blocks: blocks.map(treeOf), numSettledBlocks, settledLength };
}

/**
 * At its limit of nesting, the parser drops what is inside.
 * @param {Token[]} tokens
 * @returns {boolean}
 */
function isTooDeep(tokens) {
  return tokens.some((token) => token.level >= MAX_NESTING - 1 || isTooDeep(token.children ?? []));
}

/**
 * Only a blank line settles what is before it, and not while a formula that is still open may take that in.
 * @param {number[][]} ranges each block's first line, and the line after its last
 * @param {number} firstUnclosedLine
 */
function numSettled(ranges, firstUnclosedLine) {
  for (let index = ranges.length - NUM_OPEN_BLOCKS; index > 0; index--) {
    const endBefore = ranges[index - 1]?.[1] ?? 0;
    const start = ranges[index]?.[0] ?? 0;
    if (endBefore < start && start <= firstUnclosedLine) return index;
  }
  return 0;
}

/**
 * @param {Token[]} tokens
 * @returns {Nested[]}
 */
function nested(tokens) {
  /** @type {Nested[]} */
  const top = [];
  const open = [top];
  for (const token of tokens.flatMap((token) => (token.type === "inline" ? (token.children ?? []) : [token]))) {
    if (token.nesting < 0) {
      open.pop();
      continue;
    }
    const children = nested(token.children ?? []);
    open.at(-1)?.push({ token, children });
    if (token.nesting > 0) open.push(children);
  }
  return top;
}

/** @param {Nested} parent */
function childrenOf(parent) {
  return joined(parent.children.map(treeOf));
}

/**
 * @param {Nested} node
 * @returns {Tree}
 */
function treeOf(node) {
  const { type, tag, content } = node.token;
  switch (type) {
    case "text":
    case "text_special":
      return content;
    case "softbreak":
    case "hardbreak":
      return ["br", {}, []];
    case "code_inline":
      return ["code", {}, [content]];
    case "fence":
    case "code_block":
      return fence(node.token);
    case "maths_inline":
      return formula(content, "inline");
    case "maths_display":
    case "maths_block":
      return formula(content, "block");
    case "link_open":
    case "image":
      return link(node);
    case "heading_open": // the page has the first level
      return [`h${Math.min(Number(tag[1]) + 1, 6)}`, {}, childrenOf(node)];
    case "ordered_list_open":
      return orderedList(node);
    case "list_item_open":
      return listItem(node);
    case "th_open":
    case "td_open":
      return cell(node);
    default:
      return [tag, {}, childrenOf(node)];
  }
}

/**
 * A block of code under its label, which names the language and may go on with the name of a file.
 * @param {Token} token
 * @returns {Branch}
 */
function fence({ info, content }) {
  const label = info.trim();
  if (label === "math" && content.trim()) return formula(content.trim(), "block");
  const [language = ""] = label.split(" ");
  return ["pre", { "data-language": label }, [["code", {}, highlighted(content.replace(/\n$/, ""), language)]]];
}

/**
 * A picture becomes a link too, since loading it would tell another host what the model wrote.
 * @param {Nested} node
 * @returns {Branch}
 */
function link(node) {
  const href = `${node.token.attrGet("href") ?? node.token.attrGet("src") ?? ""}`;
  const title = `${node.token.attrGet("title") ?? ""} ${href}`.trim();
  const children = childrenOf(node);
  return ["a", { href, title }, children.length ? children : [href]];
}

/**
 * @param {Nested} node
 * @returns {Branch}
 */
function cell(node) {
  const alignment = node.token.attrGet("style")?.toString().replace("text-align:", "");
  return [node.token.tag, alignment ? { class: alignment } : {}, childrenOf(node)];
}

/**
 * Keeps the numbers that were written, unless they are all the same, which asks for counting.
 * @param {Nested} node
 * @returns {Branch}
 */
function orderedList(node) {
  const numbers = node.children.map(({ token }) => token.info);
  const [start = ""] = numbers;
  const items = node.children.map(listItem);
  const [only, ...more] = items[0]?.[2] ?? [];
  if (items.length === 1 && !only) return ["p", {}, [start + node.token.markup]]; // the answer "42." is no list
  if (items.length === 1 && start.length > 2 && !more.length && Array.isArray(only) && only[0] === "p") {
    return ["p", {}, joined([`${start}${node.token.markup} `, ...only[2]])];
  }
  if (new Set(numbers).size > 1) {
    for (const [index, [, attributes]] of items.entries()) attributes.value = numbers[index] ?? "";
  }
  return ["ol", { start }, items];
}

/**
 * @param {Nested} node
 * @returns {Branch}
 */
function listItem(node) {
  const children = childrenOf(node);
  const [first] = children;
  if (Array.isArray(first) && first[0] === "p" && typeof first[2][0] === "string") {
    first[2][0] = first[2][0].replace(TASK, (_, mark) => (mark === " " ? "☐ " : "☑ "));
  }
  return ["li", {}, children];
}
