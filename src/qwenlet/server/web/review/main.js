// Starts the review, and ties the buttons and keys to it.

import { messageOf } from "../errors.js";
import { byId, hasKeyboard, setText } from "../view/dom.js";
import { post, signIn } from "./api.js";
import { Review } from "./review.js";
import { showFault } from "./status.js";

/** @import { Overview } from "./types.js" */

const REFRESH_MS = 1500;

async function start() {
  await signIn();
  const number = Number(new URLSearchParams(location.hash.slice(1)).get("row"));
  /** @type {Overview} */
  const overview = await post("overview", {});
  document.title = `${overview.name} · qwenlet review`;
  setText(byId("name"), overview.name);
  const review = new Review(overview);
  listen(review);
  const first = review.list.rows.find((row) => row.number === number) ?? review.list.rows[0];
  if (first) await review.open(first.key);
  return review;
}

/** @param {Review} review */
function listen(review) {
  byId("accept").onclick = () => review.accept();
  byId("undo").onclick = () => review.undo();
  byId("reopen").onclick = () => review.reopen();
  byId("previous").onclick = () => review.move(-1);
  byId("next").onclick = () => review.move(1);
  byId("use").onclick = () => review.usePicked();
  byId("menu").onclick = () => document.body.classList.toggle("listing");
  for (const id of ["undo", "reopen", "previous", "next", "use"]) {
    byId(id).onmousedown = (event) => event.preventDefault(); // the value keeps the focus, so Enter still accepts
  }
  byId("values").oninput = () => review.drawSaving();
  addEventListener("keydown", (event) => onKey(review, event));
  addEventListener("pagehide", () => review.form.commit());
  document.addEventListener("visibilitychange", () => (document.hidden ? review.form.commit() : review.refresh()));
}

/**
 * @param {Review} review
 * @param {KeyboardEvent} event
 */
function onKey(review, event) {
  const action = event.isComposing || event.keyCode === 229 ? null : actionFor(review, event);
  if (!action) return;
  event.preventDefault();
  if (!(event.repeat && event.key === "Enter")) action(); // a key that is held accepts no row unseen
}

/**
 * @param {Review} review
 * @param {KeyboardEvent} event
 * @returns {(() => unknown) | null}
 */
function actionFor(review, { key, target, altKey, ctrlKey, metaKey, shiftKey }) {
  const { form } = review;
  if (key === "PageDown" || (altKey && key === "ArrowDown")) return () => review.move(1);
  if (key === "PageUp" || (altKey && key === "ArrowUp")) return () => review.move(-1);
  if (target === byId("search")) return key === "Enter" ? () => review.move(1) : null;
  if (key === "z" && (ctrlKey || metaKey) && !shiftKey && !form.isDirty) return () => review.undo();
  if (key === "Escape") {
    return () => {
      document.body.classList.remove("listing");
      if (review.picked) review.viewer.dropPick();
      else form.active?.revert();
      review.draw();
    };
  }
  if (key !== "Enter" || shiftKey) return null;
  if (review.picked) return () => review.usePicked();
  if (target instanceof HTMLButtonElement && !target.closest("#rows")) return null;
  if (form.isDirty) return () => form.commit();
  return hasKeyboard() ? () => review.accept() : () => form.active?.input.blur();
}

// A new link to an open page changes only the address.
addEventListener("hashchange", () => signIn());

/** @type {Review | undefined} */
let review;
for (;;) {
  try {
    if (review) await review.refresh();
    else review = await start();
  } catch (error) {
    showFault(messageOf(error));
  }
  await new Promise((go) => setTimeout(go, REFRESH_MS));
}
