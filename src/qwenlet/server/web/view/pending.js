// The files of a draft, each with what the provider thinks of it.

import { asSent, checkOf } from "../checks.js";
import { emit } from "../events.js";
import { provider } from "../provider.js";
import { draftOf, setDraft } from "../store/drafts.js";
import { deleteFile } from "../store/files.js";
import { Chip } from "./chip.js";
import { element, iconButton, plural, setChildren } from "./dom.js";

/** @import { AttachedFile, FileCheck } from "../types.js" */

/** @type {Record<string, string>} */
const DETAILS = { waiting: "Reading…", refused: "Cannot be used", unknown: "Not checked yet" };
const SEARCHED =
  "This is too long for the model's context, so it will be searched. Ask about something in it: the model is given " +
  "only the passages that match, and cannot summarise the whole.";

/** @param {FileCheck} check */
function remarksOn(check) {
  if (check.state === "refused") return [element("p", { className: "fault", role: "alert" }, check.fault)];
  return check.notices.map((notice) => element("p", { className: "notice" }, notice));
}

export class PendingFiles {
  /** @type {Map<string, Chip>} */
  #chips = new Map(); // by the file's id

  /**
   * Draws into two elements. `refocus` gives the keyboard a place after a file is removed.
   * @param {HTMLElement} list
   * @param {HTMLElement} remarks
   * @param {() => void} refocus
   */
  constructor(list, remarks, refocus) {
    this.list = list;
    this.remarks = remarks;
    this.refocus = refocus;
  }

  /** @param {string} key */
  draw(key) {
    const { files } = draftOf(key);
    this.#chips = new Map(files.map((file) => [file.id, this.#chips.get(file.id) ?? this.#newChip(key, file)]));
    for (const file of files) {
      const { state, tokens } = checkOf(file);
      this.#chips.get(file.id)?.describe(state, DETAILS[state] ?? (tokens ? plural(tokens, "token") : ""));
    }
    setChildren(
      this.list,
      [...this.#chips.values()].map((chip) => chip.element),
    );
    this.remarks.replaceChildren(...files.map(checkOf).flatMap(remarksOn));
    if (provider.willSearch(files.map(asSent))) {
      this.remarks.append(element("p", { className: "notice" }, SEARCHED));
    }
  }

  /**
   * @param {string} key
   * @param {AttachedFile} file
   */
  #newChip(key, file) {
    const remove = () => {
      setDraft(key, { files: draftOf(key).files.filter((other) => other.id !== file.id) });
      deleteFile(file.id);
      emit("problem", null);
      emit("draft", key);
      this.refocus();
    };
    return new Chip(file, iconButton("close", `Remove ${file.name}`, remove));
  }
}
