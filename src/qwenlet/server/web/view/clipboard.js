// Copy buttons.
import { complain } from "../events.js";
import { announce } from "./dom.js";

const TICK_MS = 1500;

/**
 * Over plain HTTP, as from a phone to a computer, there is no navigator.clipboard.
 * @param {string} text
 */
function copyByCommand(text) {
  const fill = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) throw new Error("The copy command failed.");
}

/**
 * Copies text, and shows a tick on the button that asked.
 * @param {string} text
 * @param {HTMLElement} button
 */
export async function copy(text, button) {
  try {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else copyByCommand(text);
  } catch {
    complain("The browser would not copy. Select the text and copy it yourself.");
    return;
  }
  announce("Copied");
  button.dataset.copied = "";
  setTimeout(() => delete button.dataset.copied, TICK_MS);
}
