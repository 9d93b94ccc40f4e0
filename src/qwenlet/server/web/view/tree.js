// Builds the DOM from the server's tree, in which a node is a string or [tag, attributes, children].
// Only listed tags and attributes are made, and none of them can run or load anything.

const MATHML = "http://www.w3.org/1998/Math/MathML";
const words = (text) => new Set(text.split(" "));
const HTML_TAGS = words(
  "p br hr h2 h3 h4 h5 h6 em strong s a code pre span blockquote ul ol li table thead tbody tr th td",
);
const MATHML_TAGS = words(
  "math mrow mstyle mpadded mphantom mspace mi mn mo mtext mfrac msqrt mroot " +
    "msub msup msubsup munder mover munderover mmultiscripts mprescripts mtable mtr mtd",
);
const ATTRIBUTES = words(
  "class title start value data-language data-latex display displaystyle scriptlevel mathvariant accent accentunder " +
    "linethickness width stretchy fence form largeop movablelimits minsize maxsize lspace rspace " +
    "symmetric notation data-style",
);
const LINK = /^(https?:\/\/|mailto:)/i;

function copyButton(label) {
  return ["button", { type: "button", class: "icon copy", "aria-label": label, title: label }, []];
}

/** Puts the page's own frame around a block that needs one. */
function framed(node) {
  const [tag, attributes, children] = node;
  if (tag === "pre") {
    const label = ["span", {}, [attributes["data-language"] || "text"]];
    const bar = ["span", { class: "bar" }, [label, copyButton("Copy code")]];
    return ["div", { class: "code" }, [bar, ["pre", { tabindex: "0" }, children]]];
  }
  if (tag === "math" && attributes.display === "block") {
    return ["span", { class: "formula" }, [["span", {}, [node]], copyButton("Copy LaTeX")]];
  }
  if (tag === "table") return ["div", { class: "table" }, [node]];
  return node;
}

function allowed(node) {
  if (typeof node === "string") return node;
  const [tag, given, children] = node;
  const attributes = Object.fromEntries(Object.entries(given).filter(([name]) => ATTRIBUTES.has(name)));
  if (tag === "a" && LINK.test(given.href)) {
    Object.assign(attributes, { href: given.href, target: "_blank", rel: "noopener noreferrer" });
  }
  if (["p", "ul", "ol"].includes(tag)) attributes.dir = "auto";
  const known = HTML_TAGS.has(tag) || MATHML_TAGS.has(tag);
  return framed([known ? tag : "span", attributes, children.map(allowed)]);
}

function create(node) {
  if (typeof node === "string") return document.createTextNode("");
  const [tag] = node;
  return MATHML_TAGS.has(tag) ? document.createElementNS(MATHML, tag) : document.createElement(tag);
}

function fits(existing, node) {
  return typeof node === "string" ? existing.nodeType === Node.TEXT_NODE : existing.localName === node[0];
}

/** Rewrites only the end that differs, so a selection in the rest stays. */
function patchText(existing, text) {
  const old = existing.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same += 1;
  existing.replaceData(same, old.length - same, text.slice(same));
}

function patchNode(existing, node) {
  if (typeof node === "string") {
    patchText(existing, node);
    return;
  }
  const [, attributes, children] = node;
  for (const name of existing.getAttributeNames()) {
    if (!(name in attributes) && name !== "data-copied") existing.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (existing.getAttribute(name) !== value) existing.setAttribute(name, value);
  }
  patchChildren(existing, children, 0);
}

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
  while (parent.childNodes.length > first + nodes.length) parent.lastChild.remove();
}

/** Makes a node's children, from the `first` on, show these blocks. It changes as little as it can. */
export function showBlocks(parent, blocks, first) {
  patchChildren(parent, blocks.map(allowed), first);
}
