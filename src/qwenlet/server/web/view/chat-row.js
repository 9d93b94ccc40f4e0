// One chat in the list, with its menu: rename, export and delete.
import { openChat } from "../current.js";
import { deleteChat, loadChat, renameChat } from "../store/chats.js";
import { isWritingHere } from "../writing.js";
import { button, element, focusInput, iconButton, setHidden, setText } from "./dom.js";
import { exportChat, exportMarkdown } from "./transfer.js";

/** @import { Match } from "../types.js" */

const MAX_TITLE_LENGTH = 200;

export class ChatRow {
  #title = element("span", { dir: "auto" });
  #excerpt = element("small", { dir: "auto" });
  #opener = element("button", { type: "button", className: "open" }, this.#title, this.#excerpt);
  #more = iconButton("more", "Options", () => this.#toggleMenu());
  /** @type {HTMLElement | null} */
  #menu = null;

  /** @param {string} id */
  constructor(id) {
    this.id = id;
    this.element = element("div", { className: "chat" }, this.#opener, this.#more);
    this.#more.ariaExpanded = "false";
    this.element.addEventListener("focusout", (event) => {
      if (event.relatedTarget instanceof Node && !this.element.contains(event.relatedTarget)) this.#closeMenu();
    });
  }

  /**
   * @param {Match} match
   * @param {boolean} isCurrent
   */
  update({ header, messageId, excerpt = "" }, isCurrent) {
    setText(this.#title, header.title);
    setText(this.#excerpt, excerpt);
    setHidden(this.#excerpt, !excerpt);
    this.#opener.onclick = () => openChat(this.id, messageId);
    this.#opener.ariaCurrent = isCurrent ? "page" : null;
    this.#more.ariaLabel = `Options for ${header.title}`;
    this.element.classList.toggle("writing", isWritingHere(this.id));
  }

  #toggleMenu() {
    if (this.#menu) {
      this.#closeMenu();
      return;
    }
    /** @type {(icon: string, label: string, action: () => unknown) => HTMLElement} */
    const item = (icon, label, action) => {
      const choose = () => {
        this.#more.focus();
        this.#closeMenu();
        action();
      };
      return button(label, choose, `with-icon ${icon}`);
    };
    this.#menu = element(
      "div",
      { className: "menu", onkeydown: (event) => this.#onMenuKey(event) },
      item("edit", "Rename", () => this.#rename()),
      item("export", "Export as JSON", () => exportChat(this.id)),
      item("file", "Export as Markdown", () => exportMarkdown(this.id)),
      item("delete", "Delete", () => this.#delete()),
    );
    this.element.append(this.#menu);
    this.#more.ariaExpanded = "true";
    this.#menu.querySelector("button")?.focus();
  }

  #closeMenu() {
    const menu = this.#menu;
    this.#menu = null;
    menu?.remove();
    this.#more.ariaExpanded = "false";
  }

  /** @param {KeyboardEvent} event */
  #onMenuKey(event) {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    this.#more.focus();
    this.#closeMenu();
  }

  #rename() {
    const box = element("input", {
      value: this.#title.textContent,
      maxLength: MAX_TITLE_LENGTH,
      ariaLabel: "Chat title",
    });
    box.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      if (event.key === "Escape") box.value = "";
      box.blur();
      this.#opener.focus();
    };
    box.onblur = async () => {
      const title = box.value.trim();
      box.onblur = null;
      box.replaceWith(this.#opener);
      const chat = title && (await loadChat(this.id));
      if (chat) renameChat(chat, title);
    };
    this.#opener.replaceWith(box);
    box.focus();
    box.select();
  }

  async #delete() {
    if (!confirm(`Delete "${this.#title.textContent}", with all its versions and files?`)) return;
    await deleteChat(this.id);
    focusInput();
  }
}
