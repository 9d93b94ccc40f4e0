// Takes in files that are picked, dropped or pasted, and adds them to the draft.
import { current } from "../current.js";
import { complain, emit } from "../events.js";
import { MAX_BYTES } from "../server/uploads.js";
import { draftKey, draftOf, setDraft } from "../store/drafts.js";
import { describeFile, saveFile } from "../store/files.js";
import { byId, focusInput } from "./dom.js";

export function attach(blobs, key = draftKey(current)) {
  const tooLarge = blobs.filter((blob) => blob.size > MAX_BYTES);
  for (const blob of blobs) {
    if (tooLarge.includes(blob)) continue;
    const file = describeFile(blob);
    saveFile(file.id, blob).catch((error) => complain(`The browser could not save ${file.name}: ${error?.message}`));
    setDraft(key, { files: [...draftOf(key).files, file] });
  }
  emit("draft", key);
  if (!tooLarge.length) return;
  const names = tooLarge.map((blob) => blob.name).join(", ");
  complain(`Not attached: ${names}. A file may have ${MAX_BYTES / 1e6} MB. Use qwenlet run for larger ones.`);
}

function onPick() {
  attach([...byId("picker").files]);
  byId("picker").value = "";
  focusInput();
}

/** The editor that a drop is meant for, if a message is being edited. The message box takes what lands on it. */
function editorFor(target) {
  if (target.closest?.("#composer")) return null;
  const focused = document.querySelector(".editor:focus-within");
  return target.closest?.(".editor") ?? focused ?? document.querySelector(".editor");
}

function onDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attach([...event.dataTransfer.files], editorFor(event.target)?.dataset.draft);
}

/** Word and Excel put a picture on the clipboard beside the text, and the user gets both. */
function onPaste(event) {
  const editor = event.target.closest?.(".editor");
  const input = editor?.querySelector("textarea") ?? byId("input");
  const blobs = [...event.clipboardData.files];
  const inAnotherField = event.target !== input && event.target.matches?.("input, textarea");
  if (!blobs.length || inAnotherField) return;
  event.preventDefault();
  const text = event.clipboardData.getData("text/plain");
  const onlyNamesFiles = text.split(/[\r\n]+/).every((line) => blobs.some((blob) => blob.name === line));
  input.focus();
  if (text && !onlyNamesFiles) document.execCommand("insertText", false, text); // unlike setRangeText, it can be undone
  attach(blobs, editor?.dataset.draft);
}

export function startIntake() {
  byId("attach").onclick = () => byId("picker").click();
  byId("picker").onchange = onPick;
  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, onDrag);
  document.addEventListener("paste", onPaste);
}
