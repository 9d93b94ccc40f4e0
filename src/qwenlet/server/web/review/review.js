// The review itself: which row is open, and what each of the reviewer's actions does.

import { messageOf } from "../errors.js";
import { PageViewer } from "../pages/viewer.js";
import { announce, button, byId, element, setHidden, setText } from "../view/dom.js";
import { post } from "./api.js";
import { fetchRow, prepare, sourceOf } from "./documents.js";
import { RowForm } from "./form.js";
import { RowList } from "./list.js";
import { Outbox } from "./outbox.js";
import { showProgress, showRefusals, showSaving } from "./status.js";
import { isWithin, spoken } from "./value-box.js";

/** @import { Citation } from "../pages/types.js" */
/** @import { Change, Overview, Row, Summary } from "./types.js" */

const PATIENCE_MS = 1500; // for a row's corrections to be answered, before it is accepted all the same

export class Review {
  list = new RowList((key) => this.open(key));
  viewer = new PageViewer(byId("document"), (picked) => this.#offer(picked));
  /** @type {Citation | null} */ picked = null;
  /** @type {Row | null} */ #row = null;
  #overview;
  #wantedKey = ""; // of the row that is open, or being opened
  #numSaves = 0; // so that an answer from before a save is not shown after it
  #isAccepting = false;
  #fault = "";
  #shown = { problems: "", lighting: "" };

  /** @param {Overview} overview */
  constructor(overview) {
    this.#overview = overview;
    this.outbox = new Outbox(overview.job, (saved) => this.#takeUp(saved));
    this.form = new RowForm(this.outbox, () => this.#light());
    this.list.setRows(overview.rows ?? []);
    this.draw();
  }

  /** @param {string} key */
  async open(key) {
    this.form.commit();
    this.#wantedKey = key;
    this.list.select(key);
    document.body.classList.remove("listing");
    await this.#fetch();
    const next = this.list.nextUnchecked();
    if (next) prepare(next.key).catch(() => {}); // any fault shows when that row is opened
  }

  /** @param {number} step */
  move(step) {
    const row = this.list.neighbour(step);
    if (row) this.open(row.key);
  }

  /** Marks the open row as checked and opens the next, unless one of its corrections is refused. */
  async accept() {
    const row = this.#row;
    if (!row || row.key !== this.#wantedKey || this.#isAccepting) return;
    this.#isAccepting = true;
    const wasChecked = this.list.stateOf(row) === "checked"; // now, since a save outdates `row`
    this.form.commit();
    const unsaved = () => this.outbox.all().filter(({ change }) => change.key === row.key);
    if (unsaved().length) await Promise.race([this.outbox.send(), new Promise((go) => setTimeout(go, PATIENCE_MS))]);
    this.#isAccepting = false;
    if (unsaved().some((one) => one.refusal)) {
      this.form.activate(this.form.boxes.find((box) => box.refused) ?? this.form.active);
      return announce("Settle the refused correction first.");
    }
    if (!wasChecked) {
      this.outbox.add({ key: row.key, action: "accept" }, { key: row.key, action: "reopen" });
      announce(`Accepted ${row.title}.`);
    }
    const next = this.list.nextUnchecked();
    if (next && row.key === this.#wantedKey) await this.open(next.key);
  }

  reopen() {
    const key = this.#row?.key;
    if (key) this.outbox.add({ key, action: "reopen" }, { key, action: "accept" });
  }

  /** Undoes the last change, and goes back to its row. */
  undo() {
    this.form.commit();
    const key = this.outbox.undo();
    if (key) this.open(key);
  }

  /** Puts the picked words into the active value. */
  usePicked() {
    const { picked } = this;
    this.viewer.dropPick();
    if (picked) this.form.active?.take(picked);
    this.form.activate(this.form.active);
  }

  /** Takes up what other tabs, a spreadsheet or the job have changed. */
  async refresh() {
    const numSaves = this.#numSaves;
    try {
      /** @type {Overview} */
      const overview = await post("overview", { revision: this.#overview.revision });
      if (overview.job !== this.#overview.job) throw new Error("Another table is being reviewed here now. Reload.");
      this.#fault = "";
      if (numSaves === this.#numSaves) {
        this.#overview = overview;
        if (overview.rows) this.list.setRows(overview.rows);
        const { rows } = this.list;
        if (rows[0] && !rows.some((row) => row.key === this.#wantedKey)) await this.open(rows[0].key);
        else if (overview.rows || this.#row?.key !== this.#wantedKey) await this.#fetch();
      }
    } catch (error) {
      this.#fault = messageOf(error);
    }
    if (this.outbox.all().some((one) => !one.refusal)) this.outbox.send(); // such as those of a tab that was closed
    this.draw();
  }

  draw() {
    const unsaved = this.outbox.all();
    this.list.setUnsavedStates(statesIn(unsaved.filter((one) => !one.refusal).map((one) => one.change)));
    if (this.#row) this.#drawRow(this.#row);
    const inPlace = this.form.boxes.map((box) => box.refused?.id);
    const elsewhere = this.outbox.all().filter((one) => one.refusal && !inPlace.includes(one.id));
    showRefusals(elsewhere, this.outbox, this.list, (key) => this.open(key));
    showProgress(this.list);
    this.drawSaving();
    byId("undo").ariaDisabled = `${!this.outbox.undoings.length}`;
  }

  drawSaving() {
    showSaving(this.outbox, this.#overview, this.form.isDirty, this.#fault);
  }

  async #fetch() {
    const key = this.#wantedKey;
    const numSaves = this.#numSaves;
    if (!key) return;
    try {
      const row = await fetchRow(key);
      const isOutdated = numSaves !== this.#numSaves && this.#row?.key === key;
      if (key !== this.#wantedKey || isOutdated) return;
      this.#row = row;
      history.replaceState(null, "", `#row=${row.number}`);
    } catch (error) {
      this.#fault = messageOf(error);
    }
    this.draw();
  }

  /** @param {Row | undefined} saved */
  #takeUp(saved) {
    if (saved) {
      this.#numSaves += 1;
      this.#overview.isFileBehind = true;
      this.list.update(saved);
      if (saved.key === this.#wantedKey) this.#row = saved;
    }
    this.draw();
  }

  /** @param {Row} row */
  #drawRow(row) {
    const isChecked = this.list.stateOf(row) === "checked";
    setText(byId("title"), row.title);
    setText(byId("number"), `Row ${row.number}`);
    setText(byId("notices"), row.notices);
    setText(byId("accept-label"), isChecked ? "Next" : "Accept");
    setHidden(byId("checked"), !isChecked);
    const problems = JSON.stringify([row.key, row.problems]);
    if (problems !== this.#shown.problems) {
      this.#shown.problems = problems;
      const lines = row.problems.map(({ text, paths }) => {
        const named = () => this.form.boxes.find((box) => paths.some((path) => isWithin(box.leaf.path, path)));
        const line = button(text, () => this.form.activate(named() ?? this.form.active));
        line.tabIndex = -1;
        return element("li", {}, line);
      });
      byId("problems").replaceChildren(...lines);
    }
    this.form.show(row);
    this.#light();
  }

  #light() {
    const row = this.#row;
    const leaf = this.form.active?.leaf;
    const leaves = this.form.boxes.map((box) => box.leaf);
    const lighting = JSON.stringify([row?.key, leaf?.path, leaves.map((one) => one.evidence), Boolean(this.#fault)]);
    if (!row || lighting === this.#shown.lighting) return;
    this.#shown.lighting = lighting;
    const line = leaf?.path.replace(/[^\]]*$/, "");
    const beside = leaves.filter((one) => line && one !== leaf && isWithin(one.path, line));
    const hints = line ? beside.flatMap((one) => one.evidence.quote ?? []) : spoken(leaf?.label ?? "").split(" ");
    const others = leaves.filter((one) => one !== leaf).map((one) => one.evidence);
    this.viewer.show(sourceOf(row.key), leaf?.evidence ?? null, hints, others);
    this.#offer(this.picked);
  }

  /** @param {Citation | null} picked */
  #offer(picked) {
    this.picked = picked;
    const leaf = picked && this.form.active?.leaf;
    setHidden(byId("use"), !leaf);
    if (!leaf) return;
    setText(byId("use-quote"), `“${picked.quote}”`);
    setText(byId("use-name"), spoken(leaf.label || `${leaf.steps[0]}`));
  }
}

/**
 * Returns the states that some changes will give their rows.
 * @param {Change[]} changes
 */
function statesIn(changes) {
  /** @type {Map<string, Summary["state"]>} */
  const states = new Map();
  for (const { key, action } of changes) {
    if (action === "accept") states.set(key, "checked");
    if (action === "reopen") states.set(key, "open");
  }
  return states;
}
