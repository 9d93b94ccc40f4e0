// Colours code with highlight.js.
import highlighter from "../libraries/highlight.js";
import { joined } from "./nodes.js";

/** @import { Scope } from "../libraries/highlight.js" */
/** @import { Tree } from "./types.js" */

// Past these, code is shown without colours. Some grammars take quadratic time over a line.
const MAX_CHARACTERS = 40_000;
const MAX_LINE_CHARACTERS = 1000;

const MORE_LANGUAGES = ["dart", "dockerfile", "dos", "latex", "matlab", "powershell", "scala"];

// The library's scopes that each class of the style sheet stands for.
const SCOPES = {
  comment: "comment quote",
  keyword: "keyword doctag bullet",
  string: "string regexp char link",
  number: "number literal symbol",
  name: "title name section meta selector-tag selector-class selector-id",
  builtin: "built_in type attr attribute variable template-variable",
  inserted: "addition",
  deleted: "deletion",
  inner: "subst", // code within a string
};
const CLASSES = new Map(Object.entries(SCOPES).flatMap(([name, all]) => all.split(" ").map((scope) => [scope, name])));

/** @param {string} language */
async function addLanguage(language) {
  const { default: grammar } = await import(`../libraries/highlight-${language}.js`);
  highlighter.registerLanguage(language, grammar);
}

await Promise.all(MORE_LANGUAGES.map(addLanguage));

/**
 * @param {Scope | string} node
 * @returns {Tree[]}
 */
function spansOf(node) {
  if (typeof node === "string") return [node];
  const children = node.children.flatMap(spansOf);
  const name = CLASSES.get(node.scope?.split(".")[0] ?? "");
  return name ? [["span", { class: name }, joined(children)]] : children;
}

/**
 * @param {Scope | string} node
 * @returns {string}
 */
function textOf(node) {
  return typeof node === "string" ? node : node.children.map(textOf).join("");
}

/**
 * @param {string} code
 * @param {string} language
 * @returns {Tree[]}
 */
export function highlighted(code, language) {
  const isLong = code.length > MAX_CHARACTERS || code.split("\n").some((line) => line.length > MAX_LINE_CHARACTERS);
  if (isLong || !highlighter.getLanguage(language)) return [code];
  const { root } = highlighter.highlight(code, { language })._emitter; // its other result is HTML
  return textOf(root) === code ? joined(spansOf(root)) : [code]; // a grammar that fails leaves the rest out
}
