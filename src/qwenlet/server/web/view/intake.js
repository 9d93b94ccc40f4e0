// Takes in files that are picked, dropped or pasted, and adds them to the draft.
import { current } from "../current.js";
import { complain, emit, on } from "../events.js";
import { can, currentModel } from "../models.js";
import { provider } from "../provider.js";
import { draftKey, draftOf, setDraft } from "../store/drafts.js";
import { describeFile, saveFile } from "../store/files.js";
import { byId, focusInput, hasKeyboard, inputById, setHidden } from "./dom.js";

/**
 * @param {File[]} blobs
 * @param {string} key
 */
export function attach(blobs, key = draftKey(current)) {
  const tooLarge = blobs.filter((blob) => blob.size > provider.maxFileBytes);
  for (const blob of blobs) {
    if (tooLarge.includes(blob)) continue;
    const file = describeFile(blob);
    saveFile(file.id, blob).catch((error) => complain(`The browser could not save ${file.name}: ${error?.message}`));
    setDraft(key, { files: [...draftOf(key).files, file] });
  }
  emit("draft", key);
  if (!tooLarge.length) return;
  const names = tooLarge.map((blob) => blob.name).join(", ");
  complain(`Not attached: ${names}. A file may have ${provider.maxFileBytes / 1e6} MB. ${provider.largeFileAdvice}`);
}

/** @param {HTMLInputElement} picker */
function onPick(picker) {
  attach([...(picker.files ?? [])]);
  picker.value = "";
  focusInput();
}

/** @param {Event} event */
function targetOf({ target }) {
  return target instanceof Element ? target : null;
}

/**
 * The editor that a drop is meant for, if a message is being edited. The message box takes what lands on it.
 * @param {Element | null} target
 */
function editorFor(target) {
  if (target?.closest("#composer")) return null;
  const focused = document.querySelector(".editor:focus-within");
  return /** @type {HTMLElement | null} */ (target?.closest(".editor") ?? focused ?? document.querySelector(".editor"));
}

/** @param {DragEvent} event */
function onDrag(event) {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attach([...event.dataTransfer.files], editorFor(targetOf(event))?.dataset.draft);
}

/**
 * Word and Excel put a picture on the clipboard beside the text, and the user gets both.
 * @param {ClipboardEvent} event
 */
function onPaste(event) {
  const target = targetOf(event);
  const editor = /** @type {HTMLElement | undefined} */ (target?.closest(".editor"));
  const input = editor?.querySelector("textarea") ?? byId("input");
  const blobs = [...(event.clipboardData?.files ?? [])];
  const inAnotherField = target !== input && target?.matches("input, textarea");
  if (!blobs.length || inAnotherField) return;
  event.preventDefault();
  const text = event.clipboardData?.getData("text/plain") ?? "";
  const onlyNamesFiles = text.split(/[\r\n]+/).every((line) => blobs.some((blob) => blob.name === line));
  input.focus();
  if (text && !onlyNamesFiles) document.execCommand("insertText", false, text); // unlike setRangeText, it can be undone
  attach(blobs, editor?.dataset.draft);
}

/** Only a phone or a tablet opens its camera for a page. */
function drawButtons() {
  const sees = can(currentModel(), "vision");
  setHidden(byId("attach"), !(sees || provider.readsDocuments));
  setHidden(byId("camera"), !sees || hasKeyboard());
}

export function startIntake() {
  const picker = inputById("picker");
  const cameraPicker = inputById("camera-picker");
  if (!provider.readsDocuments) {
    picker.accept = "image/*";
    byId("attach").title = "Attach a picture";
  }
  byId("attach").onclick = () => picker.click();
  byId("camera").onclick = () => cameraPicker.click();
  picker.onchange = () => onPick(picker);
  cameraPicker.onchange = () => onPick(cameraPicker);
  on(["models", "settings"], drawButtons);
  document.addEventListener("dragover", onDrag);
  document.addEventListener("dragleave", onDrag);
  document.addEventListener("drop", onDrag);
  document.addEventListener("paste", onPaste);
}
