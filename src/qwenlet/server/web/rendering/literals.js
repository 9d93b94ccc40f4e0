// Keeps the characters that CommonMark would take out of arithmetic, patterns, paths and names.
import { usualEmphasis } from "./usual-rules.js";

/** @import { MarkdownIt, StateInline } from "../libraries/markdown-it.js" */

const LONGEST_WORD = 260; // Windows's longest path

const OPERAND = String.raw`0-9A-Za-z\u0370-\u03ff`; // not every letter: Chinese has no spaces around its emphasis
const ENDS_OPERAND = new RegExp(String.raw`[${OPERAND})\]}²³%!']`);
const STARTS_OPERAND = new RegExp(`^(?:[${OPERAND}([{√$]|[-+.][${OPERAND}(])`);
const TERM = String.raw`(?:\d|(?<![\p{L}\p{N}])[A-Za-z](?![\p{L}\p{N}]))`; // a digit, or a letter by itself
const OPENING = String.raw`(?:${TERM}|\()`;
const CLOSING = String.raw`(?:${TERM}|\))`;
const TERM_BEFORE = new RegExp(`${CLOSING} $`, "u");
const LOPSIDED_PRODUCT = new RegExp(String.raw`^(\*+)${OPENING}[^*\n]{0,200}${CLOSING}\1 ${OPENING}`, "u"); // *3 + 4* 5
const STAR_ALONE = /^(?:\(\*\)|\[\*\]|\{\*\}|"\*"|'\*'|[(,=:]\*[,);])/; // COUNT(*)
const POINTER_TYPE = /\b(?:int|char|void|float|double|const|\w+_t) $/;
const FILE_ENDING = /^\.[\p{L}\p{N}_]/u;
const DUNDER = /^__[a-z][a-z0-9_]{0,60}__/;
const WIDE = /[\p{sc=Han}\p{sc=Hangul}\p{Emoji_Presentation}\u3000-\u30ff\uff01-\uff60\uffe0-\uffe6]/u;
const PATH_START = /(?:^|[^\p{L}\p{N}_])(?:[A-Za-z]:|\.{1,2}|~|%\w+%|\\)$|\\[\p{L}\p{N}_.]|[A-Za-z]:\\/u;
const PATH_REST = /^\S*\\[A-Za-z0-9.]/;
const DRIVE = /(?<![\p{L}\p{N}_])[A-Za-z]:\\/u;
const LINE_START = /(?:^|\n)\d{0,9}$/;
const MARKUP = "*_`[]#|$<>~&"; // a backslash before any other character stays
const LINE_MARKUP = "-+.)"; // and these are markup only where a list could start

/**
 * Replaces the rules for emphasis and backslashes by ones that lose nothing.
 * @param {MarkdownIt} parser
 */
export function keepLiterals(parser) {
  parser.inline.ruler.at("emphasis", emphasis);
  parser.inline.ruler.before("escape", "backslash", backslash);
}

/**
 * The last characters before a position.
 * @param {string} text
 * @param {number} position
 * @param {number} count
 */
function textBefore(text, position, count) {
  return text.slice(Math.max(position - count, 0), position);
}

/**
 * The usual rule, after which the marks in `2*3`, `x**2`, `src/*.py` and `__init__` are made plain text.
 * @param {StateInline} state
 * @param {boolean} silent
 */
function emphasis(state, silent) {
  const { src: text, pos: start } = state;
  const dunder = text[start] === "_" && DUNDER.exec(text.slice(start, state.posMax))?.[0];
  if (dunder && !silent) {
    state.pending += dunder;
    state.pos += dunder.length;
    return true;
  }
  const numEarlier = state.delimiters.length;
  if (!usualEmphasis(state, silent)) return false;
  const before = [...textBefore(text, start, 2)].at(-1) ?? "";
  const after = text.slice(state.pos, state.pos + 2);
  const [next = ""] = after;
  const isStar = text[start] === "*";
  const isBetweenOperands = ENDS_OPERAND.test(before) && STARTS_OPERAND.test(after);
  const isLiteral = isStar && (isBetweenOperands || STAR_ALONE.test(text.slice(Math.max(start - 1, 0))));
  const cannotOpen = isStar && isOperator(text, start, state.pos);
  for (const delimiter of state.delimiters.slice(numEarlier)) {
    if (isLiteral) {
      delimiter.open = false;
      delimiter.close = false;
    } else if (cannotOpen) {
      delimiter.open = false;
    } else if (before === "/" || before === "\\") {
      delimiter.open = false;
      delimiter.close &&= !FILE_ENDING.test(after);
    } else if (isStar && WIDE.test(before + next)) {
      delimiter.open = Boolean(next.trim()); // in Chinese, no space follows "**Note:**"
      delimiter.close = Boolean(before.trim());
    }
  }
  return true;
}

/**
 * Whether stars that could open emphasis are those of `.*foo`, `int *p` or `2 *3 + 4* 5`.
 * @param {string} text
 * @param {number} start
 * @param {number} end
 */
function isOperator(text, start, end) {
  const before = textBefore(text, start, 20);
  if (end - start === 1 && (before.endsWith(".") || POINTER_TYPE.test(before))) return true;
  return TERM_BEFORE.test(before) && LOPSIDED_PRODUCT.test(text.slice(start));
}

/**
 * Keeps a backslash, unless it is needed to escape markup.
 * @param {StateInline} state
 * @param {boolean} silent
 */
function backslash(state, silent) {
  if (state.src[state.pos] !== "\\" || escapes(state.src, state.pos)) return false;
  const kept = state.pos + 1 < state.posMax && state.src[state.pos + 1] === "\\" ? "\\\\" : "\\";
  if (!silent) state.pending += kept;
  state.pos += kept.length;
  return true;
}

/**
 * @param {string} text
 * @param {number} position of a backslash
 */
function escapes(text, position) {
  const following = text[position + 1];
  if (!following) return false;
  const startsList = LINE_MARKUP.includes(following) && LINE_START.test(textBefore(text, position, 11));
  return (startsList || MARKUP.includes(following)) && !isInPath(text, position);
}

/**
 * @param {string} text
 * @param {number} position
 */
function wordBefore(text, position) {
  return textBefore(text, position, LONGEST_WORD).split(/\s/).at(-1) ?? "";
}

/**
 * Whether a backslash is part of a Windows path.
 * @param {string} text
 * @param {number} position
 */
function isInPath(text, position) {
  const rest = text.slice(position + 1, position + LONGEST_WORD);
  return PATH_START.test(wordBefore(text, position)) || PATH_REST.test(rest);
}

/**
 * Whether a backslash is part of a path that begins with a drive.
 * @param {string} text
 * @param {number} position
 */
export function isAfterDrive(text, position) {
  return DRIVE.test(`${wordBefore(text, position)}\\`);
}
