// Finds LaTeX in Markdown as models write it. Prices and shell variables are left alone.
import { isAfterDrive } from "./literals.js";

/** @import { MarkdownIt, StateBlock, StateInline } from "../libraries/markdown-it.js" */

/**
 * What may be a formula within a line.
 * @typedef {object} Span
 * @property {string} type of its token
 * @property {string} inside what stands between its marks
 * @property {string} text that it is in
 * @property {number} start
 * @property {number} end
 */

const MAX_BLOCK_LINES = 100;

const BLOCK_START = /^(?:\$\$|\\\[|\\begin\{([a-zA-Z]+\*?)\})/;
const SIGN = /[\\=^_+<>(/*-]/;
const ASCII_WORD = /[A-Za-z0-9]/;
const SCRIPTS = /^(?:[_^](?:\{[^${}]*(?:\{[^${}]*\}[^${}]*)*\}|\\[a-zA-Z]+|[\p{L}\p{N}+*-]{1,3}))+$/u;
const SYMBOL = /^(?:\\[a-z]\S*|\\[A-Z][a-z]+)$/;
const WORD_ENDING = /^(?:th|st|nd|rd|s)\b/;

/** @type {{ type: string, pattern: RegExp, isMaths: (span: Span) => boolean }[]} */
const KINDS = [
  { type: "maths_display", pattern: /^\$\$((?:\\.|[^$\\`]){1,2000})\$\$/s, isMaths: isNotInWord },
  { type: "maths_inline", pattern: /^\$((?:\\.|[^$\\`\n]){1,1000})\$/, isMaths: isNotMoney },
  { type: "maths_inline", pattern: /^\\\(((?:\\[^()]|[^\\`]){1,1000})\\\)/, isMaths: isNotInPath },
  { type: "maths_display", pattern: /^\\\[((?:\\[^[\]]|[^\\`]){1,2000})\\\]/, isMaths: isNotCitation },
];

/**
 * Adds the tokens `maths_block`, `maths_display` and `maths_inline`, whose content is LaTeX. The environment's
 * `firstUnclosedLine` becomes the first line that opens a formula which more text may close.
 * @param {MarkdownIt} parser
 */
export function findMaths(parser) {
  parser.block.ruler.before("fence", "maths", block, { alt: ["paragraph", "blockquote", "list"] });
  parser.inline.ruler.before("escape", "maths", inline);
}

/**
 * A line without its indentation.
 * @param {StateBlock} state
 * @param {number} number
 */
export function lineOf(state, number) {
  return state.src.slice((state.bMarks[number] ?? 0) + (state.tShift[number] ?? 0), state.eMarks[number]);
}

/**
 * A formula on lines of its own, any of which might otherwise be taken for a list or a heading's underline.
 * @param {StateBlock} state
 * @param {number} firstLine
 * @param {number} endLine
 * @param {boolean} silent
 */
function block(state, firstLine, endLine, silent) {
  const [opener, environment] = BLOCK_START.exec(lineOf(state, firstLine)) ?? [];
  const isCode = (state.sCount[firstLine] ?? 0) - state.blkIndent >= 4;
  if (!opener || isCode) return false;
  const closer = environment ? `\\end{${environment}}` : opener.replace("[", "]");
  const lines = [];
  for (let number = firstLine; number < Math.min(endLine, firstLine + MAX_BLOCK_LINES); number++) {
    const line = lineOf(state, number).trimEnd();
    lines.push(line);
    if (line.includes(closer, number === firstLine ? opener.length : 0)) break;
  }
  const source = lines.join("\n");
  const end = source.indexOf(closer, opener.length);
  if (end < 0 && lines.length < MAX_BLOCK_LINES) state.env.firstUnclosedLine ??= firstLine;
  if (end < 0 || end + closer.length < source.length) return false;
  const inside = source.slice(opener.length, end).trim();
  const isBetweenFormulas = lines.includes("") && inside.split("\n").some(isProse);
  if (!inside || isBetweenFormulas) return false;
  if (silent) return true;
  state.line = firstLine + lines.length;
  const token = state.push("maths_block", "", 0);
  token.content = environment ? source : inside;
  token.map = [firstLine, state.line];
  return true;
}

/** @param {string} line */
function isProse(line) {
  return /(?<!\\)\$|`/.test(line) || (/\p{L}{3}/u.test(line) && !/[\\=^_]/.test(line));
}

/**
 * @param {StateInline} state
 * @param {boolean} silent
 */
function inline(state, silent) {
  const span = inlineMathsAt(state.src, state.pos, state.posMax);
  if (!span) return false;
  if (!silent) state.push(span.type, "", 0).content = span.inside.trim();
  state.pos = span.end;
  return true;
}

/**
 * Returns the formula that starts there, if one does.
 * @param {string} text
 * @param {number} start
 * @param {number} limit
 * @returns {Span | null}
 */
export function inlineMathsAt(text, start, limit) {
  if (text[start] !== "$" && text[start] !== "\\") return null;
  for (const { type, pattern, isMaths } of KINDS) {
    const [whole = "", inside = ""] = pattern.exec(text.slice(start, limit)) ?? [];
    const span = { type, inside, text, start, end: start + whole.length };
    if (inside.trim() && isMaths(span)) return span;
  }
  return null;
}

/** @param {Span} span */
function isNotInWord({ text, start }) {
  return !ASCII_WORD.test(text[start - 1] ?? "");
}

/**
 * Pandoc's rule, widened for `$ x = 1 $`, which Qwen writes, and narrowed for `$HOME/$USER`.
 * @param {Span} span
 */
function isNotMoney(span) {
  const { inside, text, end } = span;
  const after = text[end] ?? "";
  if (SCRIPTS.test(inside) || SYMBOL.test(inside)) return true; // as in CO$_2$ and 5$\times$3
  if (!isNotInWord(span) || /[\p{Nd}{$]/u.test(after)) return false;
  if (ASCII_WORD.test(after) && inside.length > 1 && !WORD_ENDING.test(text.slice(end))) return false;
  const isPadded = /^\s/.test(inside);
  if (isPadded !== /\s$/.test(inside)) return false;
  if (isPadded) return SIGN.test(inside) || !/\s/.test(inside.trim());
  return !/[(/"]$/.test(inside);
}

/**
 * Maths may follow a full stop or other maths, so only a drive tells of a path.
 * @param {Span} span
 */
function isNotInPath({ text, start }) {
  return !isAfterDrive(text, start);
}

/**
 * Markdown writes a citation as `\[1\]`.
 * @param {Span} span
 */
function isNotCitation(span) {
  return isNotInPath(span) && (/^\s/.test(span.inside) || SIGN.test(span.inside));
}
