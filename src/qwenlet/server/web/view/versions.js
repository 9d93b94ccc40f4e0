// The arrows that step between the versions of a message.
import { showMessage } from "../store/chats.js";
import { element, iconButton, setHidden, setText } from "./dom.js";

/** @import { Chat } from "../store/chat.js" */
/** @import { Message } from "../types.js" */

export class Versions {
  #previous = iconButton("previous", "Previous version", () => this.#step(-1));
  #next = iconButton("next", "Next version", () => this.#step(1));
  #count = element("span");

  /**
   * @param {Chat} chat
   * @param {Message} message
   */
  constructor(chat, message) {
    this.chat = chat;
    this.message = message;
    this.element = element("span", { className: "versions", hidden: true }, this.#previous, this.#count, this.#next);
  }

  update() {
    const versions = this.chat.versionsOf(this.message);
    setHidden(this.element, versions.length < 2);
    if (versions.length < 2) return;
    const index = versions.indexOf(this.message);
    setText(this.#count, `${index + 1} / ${versions.length}`);
    this.#previous.ariaDisabled = String(index === 0); // not `disabled`, which would drop the keyboard's place
    this.#next.ariaDisabled = String(index === versions.length - 1);
  }

  /** @param {number} direction */
  #step(direction) {
    const versions = this.chat.versionsOf(this.message);
    const wanted = versions[versions.indexOf(this.message) + direction];
    if (!wanted) return;
    showMessage(this.chat, wanted);
    const article = document.querySelector(`article[data-id="${wanted.id}"]`);
    const [previous, next] = article?.querySelector(".versions")?.querySelectorAll("button") ?? [];
    (direction < 0 ? previous : next)?.focus();
  }
}
