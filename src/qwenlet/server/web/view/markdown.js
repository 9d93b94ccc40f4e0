// Shows Markdown that may still be growing. Until the server has rendered it, or if it cannot, it is plain text.
import { cancelRendering, requestRendering } from "../server/rendering.js";
import { copy } from "./clipboard.js";
import { element } from "./dom.js";
import { showBlocks } from "./tree.js";

function plain(text) {
  return [["p", { class: "plain" }, [text]]];
}

function copyBlock(event) {
  const button = event.target.closest("button.copy");
  if (!button) return;
  const block = button.closest(".code, .formula");
  const text = block.querySelector("math")?.dataset.latex ?? block.querySelector("pre").textContent;
  copy(text, button);
}

export class MarkdownView {
  #text = "";
  #settledText = ""; // the source of the blocks that no later word can change, which is not rendered again
  #numSettledBlocks = 0;
  #isRendered = false;

  constructor(className) {
    this.element = element("div", { className: `markdown ${className}`, onclick: copyBlock });
  }

  show(text) {
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) {
      this.#settledText = "";
      this.#numSettledBlocks = 0;
    }
    this.#text = text;
    if (!this.#isRendered) this.#showPlain();
    requestRendering(this);
  }

  close() {
    cancelRendering(this);
  }

  source() {
    return this.#text.slice(this.#settledText.length);
  }

  rendered(source, result) {
    if (!this.source().startsWith(source)) return; // the text was replaced meanwhile, and is waiting its turn
    this.#isRendered = Boolean(result);
    if (!result) {
      this.#showPlain();
      return;
    }
    showBlocks(this.element, result.blocks, this.#numSettledBlocks);
    this.#numSettledBlocks += result.settled_blocks;
    this.#settledText += source.slice(0, result.settled_length);
  }

  #showPlain() {
    showBlocks(this.element, plain(this.source()), this.#numSettledBlocks);
  }
}
