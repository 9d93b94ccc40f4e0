// Shows Markdown that may still be growing.
import { render } from "../rendering/markdown.js";
import { copy } from "./clipboard.js";
import { element } from "./dom.js";
import { showBlocks } from "./tree.js";

const REST_FACTOR = 5; // a growing text rests this many times as long as it took to render: the model needs the cores

/** @param {MouseEvent} event */
function copyBlock(event) {
  const button = /** @type {Element} */ (event.target).closest("button");
  const block = button?.closest(".code, .formula");
  if (!button || !block) return;
  copy(block.querySelector("math")?.dataset.latex ?? block.querySelector("pre")?.textContent ?? "", button);
}

export class MarkdownView {
  #text = "";
  #shownText = "";
  #settledLength = 0; // of the source of the blocks that no later word can change, which is not rendered again
  #numSettledBlocks = 0;
  #restsUntil = 0;
  #timer = 0;

  /** @param {string} className */
  constructor(className) {
    this.element = element("div", { className: `markdown ${className}`, onclick: copyBlock });
  }

  /**
   * @param {string} text
   * @param {boolean} isGrowing
   */
  show(text, isGrowing) {
    this.#text = text;
    clearTimeout(this.#timer);
    const restMs = isGrowing ? this.#restsUntil - performance.now() : 0;
    if (restMs > 0) this.#timer = setTimeout(() => this.#draw(), restMs);
    else this.#draw();
  }

  #draw() {
    if (this.#text === this.#shownText) return;
    if (!this.#text.startsWith(this.#shownText)) {
      this.#settledLength = 0;
      this.#numSettledBlocks = 0;
    }
    const start = performance.now();
    const { blocks, numSettledBlocks, settledLength } = render(this.#text.slice(this.#settledLength));
    showBlocks(this.element, blocks, this.#numSettledBlocks);
    this.#shownText = this.#text;
    this.#numSettledBlocks += numSettledBlocks;
    this.#settledLength += settledLength;
    this.#restsUntil = performance.now() + REST_FACTOR * (performance.now() - start);
  }
}
