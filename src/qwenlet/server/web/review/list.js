// The list of rows, with the doubtful ones first. Only those in view are in the page, so its length costs nothing.

import { byId, element, setChildren } from "../view/dom.js";

/** @import { Summary } from "./types.js" */

const RANKS = { doubtful: 0, open: 1, checked: 2 };
const STATE_NAMES = { doubtful: "In doubt", open: "Not checked", checked: "Checked" };
const LINE_PIXELS = 52;
const SPARE_LINES = 5;

export class RowList {
  /** @type {Summary[]} */ rows = [];
  /** @type {Map<string, number>} */ #ranks = new Map(); // as each row was first seen, so that none jumps
  /** @type {Map<string, Summary["state"]>} */ #unsavedStates = new Map();
  /** @type {Map<string, HTMLElement>} */ #lines = new Map();
  #scroller = byId("rows");
  #content = element("div");
  #search = /** @type {HTMLInputElement} */ (byId("search"));
  #current = "";
  #onChoose;

  /** @param {(key: string) => void} onChoose */
  constructor(onChoose) {
    this.#onChoose = onChoose;
    this.#scroller.append(this.#content);
    this.#scroller.onscroll = () => this.#draw();
    this.#search.oninput = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(this.#scroller);
  }

  /** @param {Summary[]} rows */
  setRows(rows) {
    for (const row of rows) {
      if (!this.#ranks.has(row.key)) this.#ranks.set(row.key, RANKS[row.state]);
    }
    const rank = (/** @type {Summary} */ row) => this.#ranks.get(row.key) ?? 0;
    this.rows = rows.toSorted((one, other) => rank(one) - rank(other) || one.number - other.number);
    this.#draw();
  }

  /** @param {Summary} row */
  update(row) {
    this.rows = this.rows.map((other) => (other.key === row.key ? row : other));
  }

  /** @param {Map<string, Summary["state"]>} states of the rows whose acceptance, or its undoing, is not saved yet */
  setUnsavedStates(states) {
    this.#unsavedStates = states;
    this.#draw();
  }

  /** @param {Summary} row */
  stateOf(row) {
    return this.#unsavedStates.get(row.key) ?? row.state;
  }

  /** @param {string} key */
  select(key) {
    this.#current = key;
    const top = this.#found().findIndex((row) => row.key === key) * LINE_PIXELS;
    const least = top + 2 * LINE_PIXELS - this.#scroller.clientHeight;
    if (top >= 0) this.#scroller.scrollTop = Math.min(Math.max(this.#scroller.scrollTop, least), top);
    this.#draw();
  }

  /** @param {number} step */
  neighbour(step) {
    const rows = this.#found();
    return rows[rows.findIndex((row) => row.key === this.#current) + step];
  }

  /** Returns the next row that is not checked, going on from the top after the last. */
  nextUnchecked() {
    const rows = this.#found();
    const place = rows.findIndex((row) => row.key === this.#current);
    const others = [...rows.slice(place + 1), ...rows.slice(0, Math.max(place, 0))];
    return others.find((row) => this.stateOf(row) !== "checked");
  }

  #found() {
    const wanted = this.#search.value.trim().toLowerCase();
    const has = (/** @type {Summary} */ row) => `${row.title}\n${row.problem}`.toLowerCase().includes(wanted);
    return wanted ? this.rows.filter((row) => has(row) || `${row.number}` === wanted) : this.rows;
  }

  #draw() {
    const rows = this.#found();
    this.#content.style.height = `${rows.length * LINE_PIXELS}px`;
    const first = Math.max(Math.floor(this.#scroller.scrollTop / LINE_PIXELS) - SPARE_LINES, 0);
    const count = Math.ceil(this.#scroller.clientHeight / LINE_PIXELS) + 2 * SPARE_LINES;
    const lines = new Map(
      rows.slice(first, first + count).map((row, index) => [row.key, this.#line(row, first + index)]),
    );
    this.#lines = lines;
    setChildren(this.#content, [...lines.values()]);
  }

  /**
   * @param {Summary} row
   * @param {number} place
   */
  #line(row, place) {
    const state = this.stateOf(row);
    const line = this.#lines.get(row.key) ?? element("button", { type: "button", tabIndex: -1 });
    const remark = state === "doubtful" ? row.problem : STATE_NAMES[state];
    if (line.textContent !== row.title + remark) {
      line.replaceChildren(element("span", { dir: "auto" }, row.title), element("small", {}, remark));
    }
    line.onclick = () => this.#onChoose(row.key);
    line.dataset.state = state;
    line.ariaCurrent = row.key === this.#current ? "true" : null;
    line.style.top = `${place * LINE_PIXELS}px`;
    line.style.height = `${LINE_PIXELS}px`;
    return line;
  }
}
