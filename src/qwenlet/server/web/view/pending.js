// The files of the draft, each with what the server thinks of it.
import { emit } from "../events.js";
import { checkOf } from "../server/checks.js";
import { draftOf, setDraft } from "../store/drafts.js";
import { deleteFile } from "../store/files.js";
import { Chip } from "./chip.js";
import { byId, element, focusInput, iconButton, plural, setChildren } from "./dom.js";

const DETAILS = { waiting: "Reading…", refused: "Cannot be used", unknown: "Not checked yet" };

let chips = new Map(); // by the file's id

function newChip(key, file) {
  const remove = () => {
    setDraft(key, { files: draftOf(key).files.filter((other) => other.id !== file.id) });
    deleteFile(file.id);
    emit("problem", null);
    emit("draft", key);
    focusInput();
  };
  return new Chip(file, iconButton("close", `Remove ${file.name}`, remove));
}

function remarksOn(check) {
  if (check.state === "refused") return [element("p", { className: "fault", role: "alert" }, check.fault)];
  return check.notices.map((notice) => element("p", { className: "notice" }, notice));
}

export function drawPending(key) {
  const { files } = draftOf(key);
  chips = new Map(files.map((file) => [file.id, chips.get(file.id) ?? newChip(key, file)]));
  for (const file of files) {
    const { state, tokens } = checkOf(file);
    chips.get(file.id).describe(state, DETAILS[state] ?? plural(tokens, "token"));
  }
  setChildren(
    byId("pending"),
    [...chips.values()].map((chip) => chip.element),
  );
  byId("pending-remarks").replaceChildren(...files.map(checkOf).flatMap(remarksOn));
}
