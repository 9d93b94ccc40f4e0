// Builds the DOM from the renderer's tree. Only listed tags, attributes and styles are made, and none of them can run
// or load anything.
import { LINK } from "../rendering/nodes.js";

/** @import { Branch, Tree } from "../rendering/types.js" */

const MATHML = "http://www.w3.org/1998/Math/MathML";
const words = (/** @type {string} */ text) => new Set(text.split(" "));
const HTML_TAGS = words(
  "p br hr h2 h3 h4 h5 h6 em strong s a code pre span blockquote ul ol li table thead tbody tr th td",
);
const MATHML_TAGS = words(
  "math mrow mstyle mpadded mphantom mspace mi mn mo mtext mfrac msqrt mroot menclose " +
    "msub msup msubsup munder mover munderover mmultiscripts mprescripts none mtable mtr mtd",
);
const ATTRIBUTES = words(
  "class style title start value data-language data-latex display displaystyle scriptlevel mathvariant mathsize " +
    "accent accentunder linethickness width height depth voffset stretchy fence separator form largeop " +
    "movablelimits minsize maxsize lspace rspace symmetric notation columnalign rowspacing",
);
const STYLES = words(
  "color background-color font-family font-style font-weight math-depth text-align justify-content display " +
    "width height margin-left padding padding-top padding-right padding-bottom padding-left " +
    "border border-top border-right border-bottom border-left position left right bottom transform",
);

/**
 * @param {string} label
 * @returns {Branch}
 */
function copyButton(label) {
  return ["button", { type: "button", class: "icon copy", "aria-label": label, title: label }, []];
}

/**
 * Puts the page's own frame around a block that needs one.
 * @param {Branch} node
 * @returns {Branch}
 */
function framed(node) {
  const [tag, attributes, children] = node;
  if (tag === "pre") {
    /** @type {Branch} */
    const label = ["span", {}, [attributes["data-language"] || "text"]];
    /** @type {Branch} */
    const bar = ["span", { class: "bar" }, [label, copyButton("Copy code")]];
    return ["div", { class: "code" }, [bar, ["pre", { tabindex: "0" }, children]]];
  }
  if (tag === "math" && attributes.display === "block") {
    return ["span", { class: "formula" }, [["span", {}, [node]], copyButton("Copy LaTeX")]];
  }
  if (tag === "table") return ["div", { class: "table" }, [node]];
  return node;
}

/**
 * @param {Tree} node
 * @returns {Tree}
 */
function allowed(node) {
  if (typeof node === "string") return node;
  const [tag, given, children] = node;
  const attributes = Object.fromEntries(Object.entries(given).filter(([name]) => ATTRIBUTES.has(name)));
  if (tag === "a" && LINK.test(given.href ?? "")) {
    Object.assign(attributes, { href: given.href, target: "_blank", rel: "noopener noreferrer" });
  }
  if (["p", "ul", "ol"].includes(tag)) attributes.dir = "auto";
  const known = HTML_TAGS.has(tag) || MATHML_TAGS.has(tag);
  return framed([known ? tag : "span", attributes, children.map(allowed)]);
}

/** @param {Tree} node */
function create(node) {
  if (typeof node === "string") return document.createTextNode("");
  const [tag] = node;
  return MATHML_TAGS.has(tag) ? document.createElementNS(MATHML, tag) : document.createElement(tag);
}

/**
 * @param {Node} existing
 * @param {Tree} node
 */
function fits(existing, node) {
  if (typeof node === "string") return existing instanceof Text;
  return existing instanceof Element && existing.localName === node[0];
}

/**
 * Rewrites only the end that differs, so a selection in the rest stays.
 * @param {Text} existing
 * @param {string} text
 */
function patchText(existing, text) {
  const old = existing.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  existing.replaceData(same, old.length - same, text.slice(same));
}

/** @type {WeakMap<Element, string>} */
const givenStyles = new WeakMap();

/**
 * The page's policy forbids styles in attributes, so they are set one by one.
 * @param {HTMLElement | MathMLElement} existing
 * @param {string} style
 */
function patchStyle(existing, style) {
  if ((givenStyles.get(existing) ?? "") === style) return;
  givenStyles.set(existing, style);
  for (const name of [...existing.style]) existing.style.removeProperty(name);
  for (const [name = "", value = ""] of style.split(";").map((declaration) => declaration.split(":"))) {
    if (STYLES.has(name)) existing.style.setProperty(name, value);
  }
}

/**
 * @param {Node} existing of the kind that fits the node
 * @param {Tree} node
 */
function patchNode(existing, node) {
  if (typeof node === "string") patchText(/** @type {Text} */ (existing), node);
  else patchElement(/** @type {HTMLElement | MathMLElement} */ (existing), node);
}

/**
 * @param {HTMLElement | MathMLElement} existing
 * @param {Branch} node
 */
function patchElement(existing, [, { style = "", ...attributes }, children]) {
  for (const name of existing.getAttributeNames()) {
    if (!(name in attributes || name === "style" || name === "data-copied")) existing.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (existing.getAttribute(name) !== value) existing.setAttribute(name, value);
  }
  patchStyle(existing, style);
  patchChildren(existing, children, 0);
}

/**
 * @param {Element} parent
 * @param {Tree[]} nodes
 * @param {number} first
 */
function patchChildren(parent, nodes, first) {
  for (const [offset, node] of nodes.entries()) {
    const existing = parent.childNodes[first + offset];
    if (existing && fits(existing, node)) {
      patchNode(existing, node);
      continue;
    }
    const made = create(node);
    patchNode(made, node);
    if (existing) existing.replaceWith(made);
    else parent.append(made);
  }
  while (parent.childNodes.length > first + nodes.length) parent.lastChild?.remove();
}

/**
 * Makes a node's children, from the `first` on, show these blocks. It changes as little as it can.
 * @param {Element} parent
 * @param {Tree[]} blocks
 * @param {number} first
 */
export function showBlocks(parent, blocks, first) {
  patchChildren(parent, blocks.map(allowed), first);
}
