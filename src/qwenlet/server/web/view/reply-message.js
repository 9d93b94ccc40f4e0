// A reply of the model's: its progress, reasoning and answer, how it ended, and what can be done with it.
import { provider } from "../provider.js";
import { authorsOf } from "../store/chat.js";
import { resume, retry } from "../turns.js";
import { progressOf } from "../writing.js";
import { copy } from "./clipboard.js";
import { button, element, focusInput, holdsSelection, iconButton, setHidden, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { newChatButton, remedyFor, wordsFor } from "./remedies.js";
import { Versions } from "./versions.js";

/** @import { Quote } from "../documents/types.js" */
/** @import { Chat } from "../store/chat.js" */
/** @import { Message } from "../types.js" */

/** @type {Record<string, string>} */
const ENDINGS = {
  stopped: "You stopped this answer.",
  interrupted: "This answer was cut off.",
  length: "This answer stopped at the token limit.",
  full: "This answer stopped because the model's context is full.",
  looping: "This answer was stopped because it kept repeating itself.",
  failed: "No answer came.",
};
const RESUMABLE = ["stopped", "interrupted", "length"];

export class ReplyMessage {
  #answer = new MarkdownView("text");
  #thought = new MarkdownView("thought");
  #summary = element("summary", { onclick: () => (this.#userFolds = true) });
  #reasoning = element(
    "details",
    { hidden: true, ontoggle: () => this.update() },
    this.#summary,
    this.#thought.element,
  );
  #userFolds = false; // once the user has opened or closed the reasoning, it stays as they left it
  #bar = element("progress", { ariaLabel: "Reading the prompt" });
  #barLabel = element("span");
  #progress = element("div", { className: "progress", hidden: true }, this.#bar, this.#barLabel);
  #remarks = element("div");
  #shownRemarks = "";
  #quotes = element("div");
  #note = element("span", { className: "note" });

  /**
   * @param {Chat} chat
   * @param {Message} message
   */
  constructor(chat, message) {
    this.chat = chat;
    this.message = message;
    this.versions = new Versions(chat, message);
    const copyButton = iconButton("copy", "Copy", () => copy(message.content, copyButton));
    const retryButton = iconButton("retry while-idle", "Retry", () => this.#act(retry));
    const footer = element("footer", {}, this.versions.element, copyButton, retryButton, this.#note);
    const parts = [this.#progress, this.#reasoning, this.#answer.element, this.#quotes, this.#remarks, footer];
    this.element = element("article", { className: "assistant", ariaLabel: "Answer" }, ...parts);
  }

  update() {
    const { content, status, note } = this.message;
    if (this.element.dataset.status !== status) {
      this.element.dataset.status = status;
      this.element.ariaBusy = String(status === "writing");
    }
    this.#updateProgress();
    this.#updateReasoning();
    this.#answer.show(content, status === "writing");
    this.#updateQuotes();
    this.#updateRemarks();
    this.versions.update();
    setText(this.#note, [authorsOf(this.message), note].filter(Boolean).join(" · "));
  }

  /** @param {(chat: Chat, reply: Message) => unknown} action */
  #act(action) {
    action(this.chat, this.message);
    focusInput();
  }

  #updateProgress() {
    const { content, reasoning, status } = this.message;
    const { processed = 0, total = 0, stage } = progressOf(this.message) ?? {};
    const isReading = processed < total;
    const isWaiting = status === "writing" && (isReading || !(content || reasoning));
    setHidden(this.#progress, !isWaiting);
    if (!isWaiting) return;
    setHidden(this.#bar, !isReading);
    if (isReading) this.#bar.value = processed / total;
    const counts = isReading && `${processed.toLocaleString()} of ${total.toLocaleString()} tokens`;
    setText(this.#barLabel, isReading ? `Reading the prompt: ${counts}` : (stage ?? "Waiting for the model…"));
  }

  #updateReasoning() {
    const { content, reasoning, status } = this.message;
    setHidden(this.#reasoning, !reasoning);
    if (!reasoning) return;
    const isThinking = status === "writing" && !content;
    setText(this.#summary, isThinking ? "Thinking…" : "Reasoning");
    const shouldOpen = !content;
    if (!this.#userFolds && this.#reasoning.open !== shouldOpen && !holdsSelection(this.#reasoning)) {
      this.#reasoning.open = shouldOpen;
    }
    if (this.#reasoning.open) this.#thought.show(reasoning, isThinking);
  }

  #updateQuotes() {
    const { quotes = [] } = this.message;
    if (quotes.length === this.#quotes.childElementCount) return;
    this.#quotes.replaceChildren(...quotes.map((quote) => this.#quoteButton(quote)));
  }

  /** @param {Quote} quote */
  #quoteButton(quote) {
    const files = () => this.chat.pathTo(this.message).flatMap((message) => message.files ?? []);
    return element(
      "button",
      { type: "button", className: "quote", onclick: () => provider.openQuote(quote, files()) },
      element("q", { dir: "auto" }, quote.quote),
      element("small", { dir: "auto" }, `[${quote.number}] ${quote.place}`),
    );
  }

  #updateRemarks() {
    const { status = "done", problem, notices = [] } = this.message;
    const isLast = !this.chat.childrenOf(this.message.id).length;
    const state = JSON.stringify([status, problem, notices, isLast]);
    if (state === this.#shownRemarks) return;
    this.#shownRemarks = state;
    /** @type {HTMLElement[]} */
    const remarks = this.#newNotices().map((notice) => element("p", { className: "notice" }, notice));
    if (status in ENDINGS) remarks.push(this.#ending(isLast));
    this.#remarks.replaceChildren(...remarks);
  }

  /** The provider repeats with every turn what it left out of a document, and once is enough. */
  #newNotices() {
    if (!this.message.notices?.length) return [];
    const earlier = this.chat.pathTo(this.message).slice(0, -1);
    const told = new Set(earlier.flatMap((message) => message.notices ?? []));
    return this.message.notices.filter((notice) => !told.has(notice));
  }

  /** @param {boolean} isLast */
  #ending(isLast) {
    const { status = "done", problem } = this.message;
    const sentences = [ENDINGS[status], problem && wordsFor(problem)];
    if (status === "failed" && !isLast) sentences.push("The model is not given this turn.");
    const words = element("span", {}, sentences.filter(Boolean).join(" "));
    const properties = { className: problem ? "ending bad" : "ending", role: problem && isLast ? "alert" : null };
    return element("div", properties, words, ...(isLast ? this.#waysOn() : []));
  }

  #waysOn() {
    const { content, status = "done", problem } = this.message;
    if (status === "full") return [newChatButton(this.chat, this.message)];
    const remedy = problem && remedyFor(problem, this.chat, this.message);
    const canResume = content.trim() && RESUMABLE.includes(status) && !this.message.quotes; // no more is checked
    const again = canResume
      ? button("Continue", () => this.#act(resume), remedy ? "" : "primary")
      : button("Try again", () => this.#act(retry));
    return [remedy, again];
  }
}
