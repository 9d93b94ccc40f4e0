// A row's values as a form. It is built anew only for another row, or when a list's length changes.

import { button, byId, element, hasKeyboard, iconButton, plural } from "../view/dom.js";
import { isAt } from "./outbox.js";
import { spoken, ValueBox } from "./value-box.js";

/** @import { Outbox } from "./outbox.js" */
/** @import { FormNode, Leaf, List, Row, Steps, Unsaved } from "./types.js" */

const COLUMN_WIDTHS = {
  text: "minmax(7rem, 3fr)",
  date: "minmax(6.5rem, 1fr)",
  number: "minmax(5.5rem, 1fr)",
  integer: "minmax(3.75rem, 0.7fr)",
};

export class RowForm {
  /** @type {ValueBox[]} */ boxes = [];
  /** @type {ValueBox | undefined} */ active; // which was focused last
  /** @type {Row | null} */ #row = null;
  #root = byId("values");
  #layout = "";
  #state = ""; // of what is not saved, when the boxes were last filled
  #isAdding = false; // so the new line gets the focus
  #outbox;
  #onActive;

  /**
   * @param {Outbox} outbox
   * @param {() => void} onActive
   */
  constructor(outbox, onActive) {
    this.#outbox = outbox;
    this.#onActive = onActive;
  }

  get isDirty() {
    return this.boxes.some((box) => box.isDirty);
  }

  commit() {
    for (const box of this.boxes) box.commit();
  }

  /** @param {Row} row */
  show(row) {
    const unsaved = this.#outbox.all().filter(({ change }) => change.key === row.key && change.action === "set");
    const state = JSON.stringify([this.isDirty, unsaved.map(({ id, refusal }) => [id, refusal])]);
    if (row === this.#row && state === this.#state) return;
    const leaves = leavesOf(row.nodes);
    const layout = JSON.stringify([row.key, leaves.map((leaf) => leaf.path), row.nodes.map((node) => node.path)]);
    const isNewRow = row.key !== this.#row?.key;
    const isNewLayout = layout !== this.#layout;
    if (isNewLayout && this.isDirty) return this.commit(); // which comes back here
    const earlier = new Set(this.boxes.map((box) => box.leaf.path));
    const hadFocus = this.#root.contains(document.activeElement);
    this.#row = row;
    this.#layout = layout;
    this.#state = state;
    if (isNewLayout) {
      this.boxes = [];
      this.#root.replaceChildren(...this.#parts(row.nodes, row));
    }
    for (const [index, leaf] of leaves.entries()) {
      const own = unsaved.filter((one) => isAt(one.change, leaf) && isInPlace(one, row));
      this.boxes[index]?.update(leaf, row, own);
    }
    if (isNewRow) {
      this.#root.parentElement?.scrollTo(0, 0);
      this.activate(this.boxes.find((box) => box.refused) ?? this.#firstDoubtful() ?? this.boxes[0], hasKeyboard());
    } else if (isNewLayout) {
      const added = this.#isAdding ? this.boxes.find((box) => !earlier.has(box.leaf.path)) : undefined;
      const same = this.boxes.find((box) => box.leaf.path === this.active?.leaf.path);
      this.#isAdding = false;
      this.activate(added ?? same ?? this.boxes.at(-1), hadFocus || Boolean(added));
    }
  }

  /**
   * Makes a value the one that is lit up. The focus follows, unless that would raise a phone's keyboard.
   * @param {ValueBox | undefined} box
   */
  activate(box, takesFocus = true) {
    this.#setActive(box);
    if (!(box && takesFocus)) return;
    if (hasKeyboard()) box.input.focus();
    else box.node.scrollIntoView({ block: "nearest" });
  }

  /** @param {ValueBox | undefined} box */
  #setActive(box) {
    if (box === this.active) return;
    this.active?.node.classList.remove("active");
    box?.node.classList.add("active");
    this.active = box;
    this.#onActive();
  }

  #firstDoubtful() {
    return this.boxes.find((box) => box.node.classList.contains("doubtful"));
  }

  /**
   * @param {FormNode[]} nodes
   * @param {Row} row
   * @returns {HTMLElement[]}
   */
  #parts(nodes, row) {
    return nodes.flatMap((node) => {
      if ("items" in node) return [this.#list(node, row)];
      const box = new ValueBox(node, row, this.#outbox);
      const { input } = box;
      input.onfocus = () => {
        if (!box.isDirty) selectAll(input);
        this.#setActive(box);
      };
      this.boxes.push(box);
      return [box.node, box.note];
    });
  }

  /**
   * @param {List} list
   * @param {Row} row
   */
  #list(list, row) {
    const lines = list.items.map((nodes, index) => {
      const label = `Remove ${list.path}[${index}]`;
      const remove = iconButton("delete", label, () => this.#changeList("remove", list, index));
      remove.title = "Remove this line";
      const line = element("div", { className: "line" }, ...this.#parts(nodes, row), remove);
      const columns = nodes.flatMap((node) => ("items" in node ? [] : [COLUMN_WIDTHS[node.kind]]));
      line.style.gridTemplateColumns = [...columns, "max-content"].join(" ");
      return line;
    });
    const add = button("Add a line", () => this.#changeList("add", list, lines.length), "with-icon add");
    add.ariaLabel = `Add to ${list.path}`;
    const count = element("small", {}, plural(lines.length, "line"));
    const heading = element("h3", { title: list.description }, spoken(list.label), count);
    return element(
      "section",
      { className: "items" },
      heading,
      element("div", { className: "lines-of" }, ...lines),
      add,
    );
  }

  /**
   * @param {"add" | "remove"} action
   * @param {List} list
   * @param {number} index
   */
  #changeList(action, list, index) {
    this.commit();
    if (!this.#row) return;
    const { key, values } = this.#row;
    const after = structuredClone(values);
    const items = /** @type {unknown[]} */ (valueAt(after, list.steps));
    const [item] = action === "add" ? items.splice(index, 0, null) : items.splice(index, 1);
    const steps = [...list.steps, index];
    const name = `${steps[0]}`;
    const opposite = action === "add" ? "remove" : "add";
    this.#isAdding = action === "add";
    this.#outbox.add(
      { key, action, steps, seen: values[name] },
      { key, action: opposite, steps, seen: after[name], item },
    );
  }
}

/** @param {HTMLElement} input */
function selectAll(input) {
  if (input instanceof HTMLTextAreaElement && hasKeyboard()) input.select(); // so that typing replaces it
}

/**
 * @param {FormNode[]} nodes
 * @returns {Leaf[]}
 */
export function leavesOf(nodes) {
  return nodes.flatMap((node) => ("items" in node ? leavesOf(node.items.flat()) : [node]));
}

/**
 * @param {unknown} value
 * @param {Steps} steps
 */
function valueAt(value, steps) {
  return steps.reduce((outer, step) => /** @type {Record<string, unknown> | undefined} */ (outer)?.[step], value);
}

/**
 * Whether a change's steps still lead to its value, since no list on the way has grown or shrunk.
 * @param {Unsaved} unsaved
 * @param {Row} row
 */
function isInPlace({ change: { steps = [], seen } }, row) {
  return steps.every((step, depth) => {
    const length = [...steps.slice(0, depth), "length"];
    return typeof step === "string" || valueAt(row.values, length) === valueAt(seen, length.slice(1));
  });
}
