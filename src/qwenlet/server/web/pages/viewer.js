// Shows a document a page at a time, with a citation lit up. It knows nothing of who cites, or where pages come from.

import { button, element, iconButton, setText } from "../view/dom.js";
import { pageOf } from "./citations.js";
import { PictureSheet, TextSheet } from "./sheets.js";

/** @import { Citation, PageAddress, PageSource } from "./types.js" */

const ZOOMS = [1, 1.5, 2.25];

/**
 * Returns a source that asks for the outline and each page only once, unless that fails.
 * @param {PageSource} source
 * @returns {PageSource}
 */
export function remembering(source) {
  /** @type {Map<unknown, Promise<unknown>>} */
  const answers = new Map();
  /** @type {<Answer>(key: unknown, ask: () => Promise<Answer>) => Promise<Answer>} */
  const once = (key, ask) => {
    const answer = /** @type {ReturnType<typeof ask> | undefined} */ (answers.get(key)) ?? ask();
    answers.set(key, answer);
    answer.catch(() => answers.delete(key));
    return answer;
  };
  return {
    outline: () => once("outline", () => source.outline()),
    page: (address) => once(address, () => source.page(address)),
  };
}

export class PageViewer {
  #onPick;
  #label = element("span", { className: "page-label", dir: "auto" });
  #previous = iconButton("previous", "Previous page", () => this.#turn(-1));
  #next = iconButton("next", "Next page", () => this.#turn(1));
  #zoom = button("100%", () => this.#zoomIn());
  #desk = element("div", { className: "desk", tabIndex: -1 });
  /** @type {PageSource | null} */ #source = null;
  /** @type {PageAddress[]} */ #outline = [];
  /** @type {PageAddress | undefined} */ #shown;
  /** @type {PageAddress | undefined} */ #cited;
  /** @type {PictureSheet | TextSheet | null} */ #sheet = null;
  /** @type {{ citation: Citation | null, hints: string[], others: Citation[] }} */
  #lighting = { citation: null, hints: [], others: [] };
  #zoomIndex = 0;
  #latest = 0; // counts requests, so that a slow one never replaces a later one

  /**
   * @param {HTMLElement} root
   * @param {(picked: Citation | null) => void} [onPick] lets words be picked, and is told which are
   */
  constructor(root, onPick) {
    this.#onPick = onPick;
    this.#zoom.title = "Zoom";
    const bar = element("div", { className: "page-bar" }, this.#previous, this.#label, this.#next, this.#zoom);
    root.classList.add("page-viewer");
    root.prepend(bar, this.#desk);
    this.#clear("");
  }

  /**
   * Shows the page of a citation. If it has none, the page that is open stays.
   * @param {PageSource} source
   * @param {Citation | null} citation
   * @param {string[]} hints words that are likely to be on its line
   * @param {Citation[]} others to outline faintly
   */
  show(source, citation, hints = [], others = []) {
    if (source !== this.#source) this.#clear("");
    this.#source = source;
    this.#lighting = { citation, hints, others };
    return this.#load(async () => {
      const cited = citation ? await pageOf(source, citation) : undefined;
      return { cited, address: cited ?? this.#shown };
    });
  }

  dropPick() {
    this.#sheet?.dropPick();
    this.#onPick?.(null);
  }

  /** @param {number} step */
  #turn(step) {
    const address = this.#shown && this.#outline[this.#outline.indexOf(this.#shown) + step];
    if (address) this.#load(async () => ({ cited: this.#cited, address }));
  }

  #zoomIn() {
    this.#zoomIndex = (this.#zoomIndex + 1) % ZOOMS.length;
    const zoom = ZOOMS[this.#zoomIndex] ?? 1;
    this.#desk.style.setProperty("--zoom", `${zoom}`);
    setText(this.#zoom, `${zoom * 100}%`);
    this.#light();
  }

  /** @param {() => Promise<{ cited: PageAddress | undefined, address: PageAddress | undefined }>} choose */
  async #load(choose) {
    const source = this.#source;
    const request = ++this.#latest;
    if (!source) return;
    this.#desk.ariaBusy = "true";
    try {
      const outline = await source.outline();
      const { cited, address = outline[0] } = await choose();
      const page = address && (await source.page(address));
      if (request !== this.#latest) return;
      if (!(page && (page.text || page.pictures.length || outline.length > 1))) return this.#clear("It is empty.");
      this.#outline = outline;
      this.#cited = cited;
      if (address !== this.#shown) {
        const picture = page.pictures.find((one) => one.isPage);
        /** @type {import("./sheets.js").OnPick | undefined} */
        const onPick =
          this.#onPick &&
          ((quote, box) => (quote ? this.#onPick?.({ quote, page: address.number, box }) : this.dropPick()));
        this.#put(address, picture ? new PictureSheet(picture, page, onPick) : new TextSheet(page, onPick));
      }
      this.#light();
    } catch (error) {
      if (request === this.#latest) this.#clear(error instanceof Error ? error.message : `${error}`);
    } finally {
      if (request === this.#latest) this.#desk.ariaBusy = null;
    }
  }

  /**
   * @param {PageAddress} address
   * @param {PictureSheet | TextSheet} sheet
   */
  #put(address, sheet) {
    this.dropPick();
    this.#shown = address;
    this.#sheet = sheet;
    this.#desk.replaceChildren(sheet.node);
    this.#desk.scrollTo(0, 0);
    const place = this.#outline.indexOf(address);
    const count = this.#outline.length;
    const isCounted = count > 1 && (address.number ?? place + 1) === place + 1;
    const words = isCounted ? `Page ${place + 1} of ${count}` : address.number && `Page ${address.number}`;
    setText(this.#label, [address.attachment, words].filter(Boolean).join(" · "));
    this.#previous.hidden = count < 2;
    this.#next.hidden = count < 2;
    this.#previous.ariaDisabled = `${place === 0}`;
    this.#next.ariaDisabled = `${place === count - 1}`;
  }

  #light() {
    const { citation, hints, others } = this.#lighting;
    const number = this.#shown?.number;
    const isOnlyOne = this.#outline.filter((address) => address.number === number).length === 1;
    const boxes = others.flatMap((other) => (isOnlyOne && other.page === number && other.box ? [other.box] : []));
    const lit = this.#sheet?.light(this.#shown === this.#cited ? citation : null, hints, boxes);
    lit?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  /** @param {string} message */
  #clear(message) {
    this.dropPick();
    this.#shown = undefined;
    this.#sheet = null;
    this.#desk.replaceChildren(element("p", { className: "page-message", role: "status" }, message));
    this.#previous.hidden = true;
    this.#next.hidden = true;
    setText(this.#label, "");
  }
}
