// A message of the user's, and the box in which it is edited.
import { dropDraft, editKey, findDraft, setDraft } from "../store/drafts.js";
import { sendEdited, setLeftOut } from "../turns.js";
import { isWriting } from "../writing.js";
import { Chip } from "./chip.js";
import { copy } from "./clipboard.js";
import { button, element, fitHeight, focusInput, iconButton, isSendKey, plural } from "./dom.js";
import { Versions } from "./versions.js";

export class UserMessage {
  #files = element("div", { className: "attachments" });
  #shownFiles = null;
  #edit = iconButton("edit while-idle", "Edit", () => this.#startEditing().focus());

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

  close() {}

  #chip(file) {
    const toggle = () => {
      const index = this.message.files.indexOf(file);
      setLeftOut(this.chat, file.id, !file.leftOut);
      this.#files.children[index].lastChild.focus();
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
    const key = editKey(this.chat, this.message);
    const value = findDraft(key)?.text ?? this.message.content;
    const box = element("textarea", { value, dir: "auto", ariaLabel: "Edit message" });
    const finish = () => {
      dropDraft(key);
      editor.replaceWith(this.text, this.footer);
    };
    const cancel = () => {
      finish();
      this.#edit.focus();
    };
    const send = () => {
      const files = this.message.files ?? [];
      if (isWriting(this.chat) || !(box.value.trim() || files.length)) return;
      finish();
      sendEdited(this.chat, this.message, box.value, files);
      focusInput();
    };
    box.oninput = () => {
      setDraft(key, { text: box.value });
      fitHeight(box);
    };
    box.onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) cancel();
      if (!isSendKey(event)) return;
      event.preventDefault();
      send();
    };
    const hint = element("small", {}, "The earlier version is kept.");
    const actions = element("div", {}, hint, button("Cancel", cancel), button("Send again", send, "primary"));
    const editor = element("div", { className: "editor" }, box, actions);
    this.footer.remove();
    this.text.replaceWith(editor);
    fitHeight(box);
    return box;
  }
}
