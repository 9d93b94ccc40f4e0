// Splits the rows of a table so that no cell is lost or shifted by a bar inside code or maths.
import { inlineMathsAt, lineOf } from "./maths.js";
import { usualTable } from "./usual-rules.js";

/** @import { MarkdownIt, StateBlock, Token } from "../libraries/markdown-it.js" */

const BAR = /(?<!\\)\|/g;
const CODE = /^(`+)(?!`).{1,1000}?(?<!`)\1(?!`)/;
const SPAN_START = /`+|[$\\]/g;
const RULER = /^[-:|][-:| \t]*$/;
const HIDDEN_BAR = "\0"; // the parser has taken every real one out of the text

/**
 * Replaces the rule for tables, which splits at every bar and drops the cells beyond its header's.
 * @param {MarkdownIt} parser
 */
export function keepCells(parser) {
  parser.block.ruler.at("table", table, { alt: ["paragraph", "reference"] });
}

/**
 * @param {StateBlock} state
 * @param {number} firstLine
 * @param {number} endLine
 * @param {boolean} silent
 */
function table(state, firstLine, endLine, silent) {
  const ruler = firstLine + 1 < endLine ? lineOf(state, firstLine + 1) : "";
  if (!RULER.test(ruler)) return false;
  const numEarlier = state.tokens.length;
  const source = state.src;
  const head = withBarsHidden(lineOf(state, firstLine), split(ruler).length);
  if (head.includes(HIDDEN_BAR)) {
    const end = state.eMarks[firstLine] ?? 0; // the usual rule must count the head's cells as these do
    state.src = source.slice(0, end - head.length) + head + source.slice(end);
  }
  const isTable = usualTable(state, firstLine, endLine, silent);
  state.src = source;
  refill(state, state.tokens.slice(numEarlier));
  return isTable;
}

/**
 * Gives each cell among a table's tokens its text.
 * @param {StateBlock} state
 * @param {Token[]} tokens
 */
function refill(state, tokens) {
  const numColumns = tokens.filter((token) => token.type === "th_open").length;
  /** @type {string[]} */
  let cells = [];
  for (const token of tokens) {
    if (token.type === "tr_open" && token.map) cells = cellsOf(lineOf(state, token.map[0]), numColumns);
    if (token.type === "inline") token.content = cells.shift() ?? "";
  }
}

/**
 * Returns a text for each column. The last takes in any cells beyond it.
 * @param {string} line
 * @param {number} numColumns
 */
function cellsOf(line, numColumns) {
  const cells = split(withBarsHidden(line, numColumns));
  const last = cells.splice(numColumns - 1).join("|");
  return [...cells, last].map((cell) => cell.replaceAll("\\|", "|").replaceAll(HIDDEN_BAR, "|").trim());
}

/** @param {string} line */
function split(line) {
  const cells = line.trim().replace(/^\|/, "").split(BAR);
  return cells.at(-1) ? cells : cells.slice(0, -1);
}

/**
 * Returns the code or formula that starts there with its bars hidden, or "" if none does.
 * @param {string} line
 * @param {number} start
 */
function hiddenSpanAt(line, start) {
  const code = CODE.exec(line.slice(start))?.[0];
  if (code) return code.replace(BAR, HIDDEN_BAR);
  const formula = line.slice(start, inlineMathsAt(line, start, line.length)?.end ?? start);
  const hasNorms = (formula.match(/\\\|/g) ?? []).length % 2 === 0; // a single one was escaped for the table
  return formula.replaceAll(hasNorms ? "|" : BAR, HIDDEN_BAR);
}

/**
 * Hides the bars in code and maths, unless the row has just the right number of cells only with them.
 * @param {string} line
 * @param {number} numColumns
 */
function withBarsHidden(line, numColumns) {
  let hidden = "";
  for (const { index } of line.matchAll(SPAN_START)) {
    if (index >= hidden.length) hidden += line.slice(hidden.length, index) + hiddenSpanAt(line, index);
  }
  hidden += line.slice(hidden.length);
  const needsThem = split(line).length === numColumns && split(hidden).length < numColumns;
  return needsThem ? line : hidden;
}
