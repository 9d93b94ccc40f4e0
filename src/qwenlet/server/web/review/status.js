// Says how far the review is, whether all is saved, and what is in the way if not.

import { button, byId, element, plural, setHidden, setText } from "../view/dom.js";
import { refusalParts, spoken } from "./value-box.js";

/** @import { RowList } from "./list.js" */
/** @import { Outbox } from "./outbox.js" */
/** @import { Overview, Unsaved } from "./types.js" */

/** @param {RowList} list */
export function showProgress(list) {
  const states = list.rows.map((row) => list.stateOf(row));
  const numChecked = states.filter((state) => state === "checked").length;
  const numDoubtful = states.filter((state) => state === "doubtful").length;
  const checked = `${numChecked.toLocaleString()} of ${states.length.toLocaleString()} checked`;
  setText(byId("counts"), numDoubtful ? `${checked} · ${numDoubtful.toLocaleString()} in doubt` : checked);
  Object.assign(byId("progress"), { max: states.length || 1, value: numChecked });
  setHidden(byId("finished"), numChecked < states.length);
}

/**
 * @param {Outbox} outbox
 * @param {Overview} overview
 * @param {boolean} isTyping
 * @param {string} fault of the last request
 */
export function showSaving(outbox, overview, isTyping, fault) {
  const unsaved = outbox.all();
  const obstacle = fault || outbox.fault;
  let [state, words] = ["saved", overview.isFileBehind ? "Saved" : `Saved in ${overview.name}`];
  if (unsaved.length && (obstacle || unsaved.some((one) => one.refusal))) {
    [state, words] = ["unsaved", `${plural(unsaved.length, "change")} not saved`];
  } else if (isTyping) {
    [state, words] = ["saving", "Not saved yet"];
  } else if (unsaved.length) {
    [state, words] = ["saving", "Saving…"];
  }
  byId("saving").dataset.state = state;
  setText(byId("saving"), words);
  const kept = unsaved.length ? " This browser keeps your changes, and saves them as soon as it can." : "";
  showFault(obstacle ? obstacle + kept : overview.fault);
}

/** @param {string} text */
export function showFault(text) {
  setText(byId("fault"), text);
  setHidden(byId("fault"), !text);
}

/**
 * Shows the refusals that are not beside their values.
 * @param {Unsaved[]} refused
 * @param {Outbox} outbox
 * @param {RowList} list
 * @param {(key: string) => void} open
 */
export function showRefusals(refused, outbox, list, open) {
  const root = byId("refusals");
  const ids = refused.map((one) => one.id).join();
  if (root.dataset.ids === ids) return;
  root.dataset.ids = ids;
  const lines = refused.map((unsaved) => {
    const { key, steps = [], text } = unsaved.change;
    const row = list.rows.find((one) => one.key === key);
    const names = spoken(steps.filter((step) => typeof step === "string").join("."));
    const what = element("b", {}, `Not saved: ${[row?.title, names, text].filter(Boolean).join(", ")}.`);
    const show = row && button("Show", () => open(key));
    return element("div", { className: "refusal" }, what, ...refusalParts(unsaved, outbox), show);
  });
  root.replaceChildren(...lines);
}
