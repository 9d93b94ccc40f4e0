// A message of the user's, and the box in which it is edited.
import { asSent, checkOf, isAnyRefused } from "../checks.js";
import { draftOf, dropDraft, editKey, findDraft, setDraft } from "../store/drafts.js";
import { deleteFile } from "../store/files.js";
import { sendEdited, setLeftOut } from "../turns.js";
import { isWriting } from "../writing.js";
import { Chip } from "./chip.js";
import { copy } from "./clipboard.js";
import { button, element, fitHeight, focusInput, iconButton, isSendKey, plural } from "./dom.js";
import { PendingFiles } from "./pending.js";
import { Versions } from "./versions.js";

/** @import { Chat } from "../store/chat.js" */
/** @import { AttachedFile, Message } from "../types.js" */

/** Its draft holds the new text, and the files that are added to the message's own. */
class Editor {
  #isOpen = true;

  /**
   * @param {Chat} chat
   * @param {Message} message
   * @param {() => void} onClose
   */
  constructor(chat, message, onClose) {
    this.chat = chat;
    this.message = message;
    this.onClose = onClose;
    this.key = editKey(chat, message);
    if (!findDraft(this.key)) setDraft(this.key, { text: message.content });
    this.box = element("textarea", { value: draftOf(this.key).text, dir: "auto", ariaLabel: "Edit message" });
    this.box.oninput = () => {
      setDraft(this.key, { text: this.box.value });
      fitHeight(this.box);
    };
    this.box.onkeydown = (event) => this.#onKey(event);
    const files = element("div", { className: "attachments" });
    const remarks = element("div", { className: "remarks" });
    this.pending = new PendingFiles(files, remarks, () => this.box.focus());
    const hint = element("small", {}, "The earlier version is kept.");
    const cancel = button("Cancel", () => this.#cancel());
    this.sendButton = button("Send again", () => this.#send(), "primary");
    const actions = element("div", { className: "actions" }, hint, cancel, this.sendButton);
    this.element = element("div", { className: "editor" }, files, remarks, this.box, actions);
    this.element.dataset.draft = this.key;
    this.draw();
  }

  draw() {
    this.pending.draw(this.key);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.key === "Escape" && !event.shiftKey && !event.isComposing) {
      event.stopPropagation();
      this.#cancel();
    }
    if (!isSendKey(event)) return;
    event.preventDefault();
    this.#send();
  }

  #close() {
    this.#isOpen = false;
    dropDraft(this.key);
    this.onClose();
  }

  #cancel() {
    for (const file of draftOf(this.key).files) deleteFile(file.id);
    this.#close();
  }

  /** @param {boolean} isWaiting */
  #setWaiting(isWaiting) {
    this.box.readOnly = isWaiting;
    this.sendButton.ariaBusy = String(isWaiting);
  }

  async #send() {
    const checks = () => draftOf(this.key).files.map(checkOf);
    while (checks().some((check) => check.state === "waiting")) {
      this.#setWaiting(true);
      await Promise.all(checks().map((check) => check.done));
    }
    this.#setWaiting(false);
    const added = draftOf(this.key).files;
    const files = [...(this.message.files ?? []), ...added.map(asSent)];
    if (!this.#isOpen || isWriting(this.chat) || !(this.box.value.trim() || files.length)) return;
    if (isAnyRefused(added)) return;
    this.#close();
    sendEdited(this.chat, this.message, this.box.value, files);
    focusInput();
  }
}

export class UserMessage {
  /** @type {Editor | null} */
  editor = null;
  #files = element("div", { className: "attachments" });
  /** @type {AttachedFile[] | undefined} */
  #shownFiles;
  #edit = iconButton("edit while-idle", "Edit", () => this.edit());

  /**
   * @param {Chat} chat
   * @param {Message} message
   */
  constructor(chat, message) {
    this.chat = chat;
    this.message = message;
    this.versions = new Versions(chat, message);
    const copyButton = iconButton("copy", "Copy", () => copy(message.content, copyButton));
    this.text = element("div", { className: "text", dir: "auto", hidden: !message.content }, message.content);
    this.footer = element("footer", {}, this.versions.element, copyButton, this.#edit);
    this.element = element("article", { className: "user", ariaLabel: "You" }, this.#files, this.text, this.footer);
    if (findDraft(editKey(chat, message))) this.#startEditing();
  }

  update() {
    this.versions.update();
    if (this.message.files === this.#shownFiles) return;
    this.#shownFiles = this.message.files;
    this.#files.replaceChildren(...(this.message.files ?? []).map((file) => this.#chip(file)));
  }

  edit() {
    if (!this.editor) this.#startEditing();
    this.editor?.box.focus();
  }

  /** @param {AttachedFile} file */
  #chip(file) {
    const toggle = () => {
      const index = this.message.files?.indexOf(file) ?? 0;
      setLeftOut(this.chat, file.id, !file.leftOut);
      this.#files.children[index]?.querySelectorAll("button")[1]?.focus();
    };
    const action = file.leftOut
      ? iconButton("add", `Give ${file.name} to the model again`, toggle)
      : iconButton("close", `Leave out ${file.name}`, toggle);
    const chip = new Chip(file, action);
    if (file.leftOut) chip.describe("left-out", "Left out");
    else chip.describe("good", file.tokens ? plural(file.tokens, "token") : "");
    return chip.element;
  }

  #startEditing() {
    this.editor = new Editor(this.chat, this.message, () => {
      this.editor?.element.replaceWith(this.text, this.footer);
      this.editor = null;
      this.#edit.focus();
    });
    this.footer.remove();
    this.text.replaceWith(this.editor.element);
    fitHeight(this.editor.box);
  }
}
