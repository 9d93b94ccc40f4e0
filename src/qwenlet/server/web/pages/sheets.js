// One page on the screen: as its picture, or as its text. Either lights a citation up, and lets words be picked.

import { element } from "../view/dom.js";
import { around, placeOf } from "./citations.js";

/** @import { Box, Citation, PageView, Picture, Word } from "./types.js" */
/** @typedef {(quote: string | null, box: Box | null) => void} OnPick */

export class PictureSheet {
  #lit = element("div", { className: "lit", hidden: true });
  #others = element("div", { className: "others" });

  /**
   * @param {Picture} picture
   * @param {PageView} page
   * @param {OnPick | undefined} onPick
   */
  constructor(picture, page, onPick) {
    const image = element("img", { src: picture.url, alt: page.text.slice(0, 2000) || "The page", draggable: false });
    image.style.aspectRatio = `${picture.width} / ${picture.height}`;
    this.node = element("div", { className: "sheet pictured" }, image, this.#others, this.#lit);
    if (onPick) this.#offer(page.words, onPick);
  }

  /**
   * Returns what to scroll to.
   * @param {Citation | null} citation
   * @param {string[]} _hints
   * @param {Box[]} others to outline faintly
   */
  light(citation, _hints, others) {
    this.#others.replaceChildren(...others.map((box) => placed(element("div"), box)));
    this.#lit.hidden = !citation?.box;
    return citation?.box ? placed(this.#lit, citation.box) : null;
  }

  dropPick() {
    for (const word of this.node.querySelectorAll(".picked")) word.classList.remove("picked");
  }

  /**
   * A click picks a word. A drag, a click with Shift, or a tap on the next word, picks all up to there.
   * @param {Word[]} words
   * @param {OnPick} onPick
   */
  #offer(words, onPick) {
    const nodes = words.map((word) => placed(element("span", { className: "word", title: word.text }), word.box));
    let first = 0;
    const pickTo = (/** @type {number} */ last) => {
      const [start, end] = [Math.min(first, last), Math.max(first, last) + 1];
      for (const [index, node] of nodes.entries()) node.classList.toggle("picked", start <= index && index < end);
      const picked = words.slice(start, end);
      onPick(picked.map((word) => word.text).join(" "), around(picked.map((word) => word.box)));
    };
    const isPicked = (/** @type {number} */ index) => nodes[index]?.classList.contains("picked");
    for (const [index, node] of nodes.entries()) {
      node.onmousedown = (event) => {
        event.preventDefault(); // the field keeps the focus
        const goesOn = event.shiftKey || (matchMedia("(pointer: coarse)").matches && isPicked(index - 1));
        if (!(goesOn && isPicked(first))) first = index;
        pickTo(index);
      };
      node.onmouseenter = (event) => event.buttons === 1 && isPicked(first) && pickTo(index);
    }
    this.node.append(...nodes);
    this.node.onmousedown = (event) => event.defaultPrevented || onPick(null, null);
  }
}

export class TextSheet {
  #text;
  #body = element("pre", { dir: "auto" });

  /**
   * @param {PageView} page
   * @param {OnPick | undefined} onPick
   */
  constructor(page, onPick) {
    this.#text = page.text;
    const pictures = page.pictures.map(({ url }) => element("img", { src: url, alt: "A picture in the document" }));
    this.node = element("div", { className: "sheet" }, this.#body, ...pictures);
    if (!onPick) return;
    const pick = () => onPick(this.#selected(), null);
    this.node.onclick = pick;
    this.node.ontouchend = pick; // a long press selects, and is no click
  }

  /**
   * Returns what to scroll to.
   * @param {Citation | null} citation
   * @param {string[]} hints
   * @param {Box[]} _others
   */
  light(citation, hints, _others) {
    const text = this.#text;
    const quote = citation?.quote ?? "";
    const start = placeOf(text, quote, hints);
    const mark = start < 0 ? null : element("mark", {}, quote);
    this.#body.replaceChildren(...(mark ? [text.slice(0, start), mark, text.slice(start + quote.length)] : [text]));
    return mark;
  }

  dropPick() {
    if (this.#body.contains(getSelection()?.anchorNode ?? null)) getSelection()?.removeAllRanges();
  }

  /** Returns the selected text. A mere click selects the word that it is in. */
  #selected() {
    const selection = getSelection();
    const node = selection?.anchorNode;
    if (!(selection && node && this.#body.contains(node))) return null;
    if (selection.isCollapsed && node instanceof Text) {
      const offset = selection.anchorOffset;
      const before = /[^\s|*]*$/.exec(node.data.slice(Math.max(offset - 100, 0), offset))?.[0] ?? "";
      const after = /^[^\s|*]*/.exec(node.data.slice(offset, offset + 100))?.[0] ?? "";
      selection.setBaseAndExtent(node, offset - before.length, node, offset + after.length);
    }
    return selection.toString().trim() || null;
  }
}

/**
 * @param {HTMLElement} node
 * @param {Box} box
 */
function placed(node, [left, top, right, bottom]) {
  node.style.inset = [top, 1000 - right, 1000 - bottom, left].map((side) => `${side / 10}%`).join(" ");
  return node;
}
