// Keys that work anywhere on the page.
import { current, openNewChat } from "../current.js";
import { isWriting, stopWriting } from "../writing.js";
import { byId, inputById } from "./dom.js";
import { setDrawerOpen } from "./sidebar.js";

function toSearch() {
  setDrawerOpen(true);
  byId("search").focus();
  inputById("search").select();
}

function toInput() {
  setDrawerOpen(false);
  byId("input").focus();
}

/** @param {KeyboardEvent} event */
function actionFor(event) {
  const key = event.key?.toLowerCase();
  const command = event.ctrlKey || event.metaKey;
  if (command && event.shiftKey && key === "o") return openNewChat;
  if (command && !event.shiftKey && key === "k") return toSearch;
  if (event.shiftKey && key === "escape") return toInput;
  if (key === "escape" && !event.isComposing && isWriting(current)) return () => stopWriting(current);
  return null;
}

export function startShortcuts() {
  byId("skip").onclick = toInput;
  addEventListener("keydown", (event) => {
    const action = actionFor(event);
    if (!action || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    action();
  });
}
