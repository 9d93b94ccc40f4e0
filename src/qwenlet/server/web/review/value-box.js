// The box for one value. What is typed in it stays there until it is sent, whatever arrives meanwhile.

import { button, element, fitHeight, setText } from "../view/dom.js";

/** @import { Citation } from "../pages/types.js" */
/** @import { Outbox } from "./outbox.js" */
/** @import { Change, Leaf, Row, Unsaved } from "./types.js" */

const SHORT_CHARACTERS = 16;
const STATUS_NAMES = {
  found: "",
  seen: "from a picture",
  inferred: "judged",
  absent: "",
  doubtful: "",
  corrected: "corrected",
};

export class ValueBox {
  /** Where a refusal is shown, which in a list is under the whole line. */
  note = element("div", { className: "refusal", role: "alert", hidden: true });
  #status = element("small");
  #outbox;
  #row;
  /** @type {Unsaved[]} */ #unsaved = [];
  /** @type {{ seen: unknown, replaces: string[] } | null} */ #typedOver = null;
  #shownText = "";
  #shownRefusal = "";

  /**
   * @param {Leaf} leaf
   * @param {Row} row
   * @param {Outbox} outbox
   */
  constructor(leaf, row, outbox) {
    this.leaf = leaf;
    this.#row = row;
    this.#outbox = outbox;
    /** @type {HTMLSelectElement | HTMLTextAreaElement} */
    this.input = leaf.choices.length
      ? element("select", { onchange: () => this.commit() })
      : element("textarea", { rows: 1, dir: "auto", spellcheck: false, placeholder: "none", enterKeyHint: "done" });
    this.input.ariaLabel = leaf.path;
    this.input.oninput = () => this.#noteTyping();
    this.input.onblur = () => this.commit();
    const name = element("span", { className: "name", title: leaf.description }, spoken(leaf.label));
    this.node = element("label", { className: `value ${leaf.kind}` }, name, this.#status, this.input);
  }

  get isDirty() {
    return this.#typedOver !== null;
  }

  get refused() {
    return this.#unsaved.find((unsaved) => unsaved.refusal);
  }

  /**
   * @param {Leaf} leaf
   * @param {Row} row
   * @param {Unsaved[]} unsaved this value's own
   */
  update(leaf, row, unsaved) {
    this.leaf = leaf;
    this.#row = row;
    this.#unsaved = unsaved;
    const { status } = leaf.evidence;
    const isNamed = row.problems.some(({ paths }) => paths.some((path) => isWithin(leaf.path, path)));
    const hasMoved = status === "doubtful" && leaf.steps.length > 1 && row.state === "doubtful"; // since it was named
    this.node.classList.toggle("doubtful", isNamed || hasMoved);
    this.node.dataset.status = unsaved.length ? "unsaved" : status;
    setText(this.#status, unsaved.length ? "not saved" : STATUS_NAMES[status]);
    this.input.ariaInvalid = this.refused ? "true" : null;
    this.#showRefusal();
    if (!this.isDirty) this.#showText(unsaved.at(-1)?.change.text ?? leaf.text);
  }

  /**
   * Sends what was typed, if anything.
   * @param {Citation} [picked] where it stands in the document
   */
  commit(picked) {
    const typedOver = this.#typedOver;
    if (!typedOver) return;
    const text = this.input.value;
    const { refused } = this;
    this.#typedOver = null;
    const { quote, page, box } = this.leaf.evidence;
    /** @type {Change} */
    const change = { key: this.#row.key, action: "set", steps: this.leaf.steps, text, picked, ...typedOver };
    const earlier = { text: this.#shownText, picked: quote ? { quote, page, box } : undefined };
    const replaces = [...typedOver.replaces, text];
    this.#outbox.add(change, { ...change, ...earlier, is_exact: !this.#unsaved.length, replaces });
    if (refused) this.#outbox.discard(refused);
  }

  /** @param {Citation} picked */
  take(picked) {
    this.#typedOver ??= this.#basis();
    const earlier = this.#shownText;
    this.#showText(picked.quote ?? "");
    this.#shownText = earlier; // as if it had been typed
    this.commit(picked);
  }

  /** Drops what was typed or refused. */
  revert() {
    this.#typedOver = null;
    this.#showText(this.#shownText);
    if (this.refused) this.#outbox.discard(this.refused);
  }

  #basis() {
    const seen = this.#row.values[`${this.leaf.steps[0]}`];
    return { seen, replaces: this.#unsaved.map(({ change }) => change.text ?? "") };
  }

  #noteTyping() {
    this.#typedOver = this.input.value === this.#shownText ? null : (this.#typedOver ?? this.#basis());
    if (this.input instanceof HTMLTextAreaElement) fitHeight(this.input);
  }

  /** @param {string} text */
  #showText(text) {
    const { input } = this;
    if (input instanceof HTMLSelectElement && ![...input.options].some((option) => option.value === text)) {
      const texts = new Set(["", ...this.leaf.choices, text]);
      input.replaceChildren(...[...texts].map((value) => element("option", { value }, value || "none")));
    }
    if (input.value !== text) {
      input.value = text;
      const mayWrap = text.length > SHORT_CHARACTERS || input.style.height; // measuring each of a long list is slow
      if (input instanceof HTMLTextAreaElement && mayWrap) fitHeight(input);
    }
    this.#shownText = input.value;
  }

  #showRefusal() {
    const { refused } = this;
    if ((refused?.id ?? "") === this.#shownRefusal) return;
    this.#shownRefusal = refused?.id ?? "";
    if (this.note.contains(document.activeElement)) this.input.focus();
    this.note.hidden = !refused;
    this.note.replaceChildren(...(refused ? refusalParts(refused, this.#outbox) : []));
  }
}

/**
 * Returns why a change was refused, and a button for each way on.
 * @param {Unsaved} unsaved
 * @param {Outbox} outbox
 */
export function refusalParts(unsaved, outbox) {
  const { message = "", choices = [] } = unsaved.refusal ?? {};
  const choose = (/** @type {string} */ text) => {
    const replaces = [...(unsaved.change.replaces ?? []), ...choices];
    outbox.add({ ...unsaved.change, text, is_exact: true, replaces });
    outbox.discard(unsaved);
  };
  return [
    element("span", {}, message),
    ...choices.map((text) => button(text || "none", () => choose(text))),
    button("Discard", () => outbox.discard(unsaved)),
  ];
}

/** @param {string} label such as due_date */
export function spoken(label) {
  return label.replaceAll("_", " ").replaceAll(".", " › ");
}

/**
 * @param {string} path
 * @param {string} outer
 */
export function isWithin(path, outer) {
  return path === outer || path.startsWith(`${outer}[`) || path.startsWith(`${outer}.`);
}
