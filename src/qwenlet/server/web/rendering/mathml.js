// Typesets LaTeX as MathML, with Temml.
import temml from "../libraries/temml.js";
import { joined } from "./nodes.js";

/** @import { Branch, Tree } from "./types.js" */

/**
 * A node of Temml's tree: a text, an element, or without attributes only a group of its children.
 * @typedef {object} TemmlNode
 * @property {string} [text]
 * @property {string} [type] its MathML tag
 * @property {Record<string, unknown>} [attributes]
 * @property {string[]} [classes]
 * @property {Record<string, unknown>} [style]
 * @property {TemmlNode[]} [children]
 */

const MAX_CHARACTERS = 8000;
const MAX_DEPTH = 60;
/** @type {[number, number]} */
const MAX_SIZE = [20, 200]; // of a space or a rule, in ems and in points

/** What models write and Temml lacks. */
const OPERATORS = ["arccot", "argmax", "argmin", "lcm", "sech"];
const MACROS = {
  ...Object.fromEntries(OPERATORS.map((name) => [`\\${name}`, `\\operatorname{${name}}`])),
  "\\mbox": "\\text{#1}",
  "\\ref": "\\text{#1}", // it would be an empty link
  "\\eqref": "\\text{(#1)}",
};

/** @type {[RegExp, string][]} */
const RESPELLINGS = [
  [/(?<!\\)%/g, "\\%"], // a model means per cent, not a comment
  [/\\label\{[^{}]*\}/g, ""],
  [/\\(begin|end)\{split\}/g, "\\$1{aligned}"],
  [/\\(begin|end)\{(align|alignat|equation|gather|multline)\}/g, "\\$1{$2*}"], // only a tag gives a number
];
const DEFINES_MACRO = /\\(?:(?:re)?new(?:command|environment)|providecommand|[gex]?def|let|futurelet)\b/;
const WHOLE_ENVIRONMENT = /\\begin\{(?:align|alignat|equation|gather|multline)\*\}/;
const INNER_ENVIRONMENT = /\\begin\{(\w+\*?)\}.*?\\end\{\1\}|\\substack\{.*?\}/gs;

/**
 * The formula, or its source as code if it cannot be typeset.
 * @param {string} latex
 * @param {"block" | "inline"} display
 * @returns {Branch}
 */
export function formula(latex, display) {
  /** @type {Branch} */
  const source = ["code", { class: "latex" }, [latex]];
  if (latex.length > MAX_CHARACTERS || DEFINES_MACRO.test(latex)) return source;
  const displayMode = display === "block" || latex.includes("\\tag");
  const options = { displayMode, throwOnError: true, macros: { ...MACROS }, maxSize: MAX_SIZE };
  try {
    const root = temml.__renderToMathMLTree(respelled(latex, displayMode), options); // its other results are markup
    if (root.type !== "math") return source;
    return ["math", { display: displayMode ? "block" : "inline", "data-latex": latex }, childrenOf(root, 0)];
  } catch {
    return source;
  }
}

/**
 * Spells a formula as LaTeX wants it. Rows need an environment.
 * @param {string} written
 * @param {boolean} displayMode
 */
function respelled(written, displayMode) {
  const latex = RESPELLINGS.reduce((text, [pattern, replacement]) => text.replace(pattern, replacement), written);
  const outside = latex.replace(INNER_ENVIRONMENT, "");
  const hasColumns = /(?<!\\)&/.test(outside);
  if (WHOLE_ENVIRONMENT.test(latex) || !(hasColumns || outside.includes("\\\\"))) return latex;
  const environment = (hasColumns ? "align" : "gather") + (displayMode ? "*" : "ed");
  return `\\begin{${environment}}${latex}\\end{${environment}}`;
}

/**
 * @param {TemmlNode} parent
 * @param {number} depth
 * @returns {Tree[]}
 */
function childrenOf(parent, depth) {
  if (depth > MAX_DEPTH) throw new RangeError("The formula is nested too deeply.");
  const nodes = (parent.children ?? []).flatMap((child) => {
    if (child.text !== undefined) return [child.text.normalize()]; // so that `\not=` is one sign
    const children = childrenOf(child, depth + 1);
    if (!child.attributes) return children;
    return [/** @type {Branch} */ ([child.type ?? "span", attributesOf(child), children])];
  });
  return joined(nodes);
}

/**
 * A colour is mixed with that of the text, so that it can be read in either theme.
 * @param {[string, unknown]} style
 */
function declarationOf([name, value]) {
  if (name === "color") return `color:color-mix(in srgb, ${value} 60%, var(--text))`;
  return `${name.replace(/[A-Z]/g, "-$&").toLowerCase()}:${value}`;
}

/** @param {TemmlNode} node */
function attributesOf({ type, attributes = {}, classes = [], style = {} }) {
  const declarations = Object.entries(style).flatMap((entry) => (entry[1] === undefined ? [] : declarationOf(entry)));
  if (type === "mspace" && attributes.mathbackground) declarations.push("background-color:currentColor"); // a rule
  const all = {
    ...attributes,
    class: [attributes.class, ...classes].filter(Boolean).join(" "),
    style: [attributes.style, ...declarations].filter(Boolean).join(";"),
  };
  return Object.fromEntries(Object.entries(all).flatMap(([name, value]) => (value === "" ? [] : [[name, `${value}`]])));
}
