// The messages of the current chat. Each is built once, and a streamed word touches only its own.
import { current } from "../current.js";
import { on } from "../events.js";
import { isWriting } from "../writing.js";
import { announce, byId, setChildren } from "./dom.js";
import { ReplyMessage } from "./reply-message.js";
import { scrollToEnd, scrollToMessage, startScrolling } from "./scrolling.js";
import { UserMessage } from "./user-message.js";

/** @import { Chat } from "../store/chat.js" */
/** @import { Message } from "../types.js" */

/** @type {Map<Message, UserMessage | ReplyMessage>} */
let views = new Map(); // by message, for the branch that is shown
/** @type {Set<Message>} */
const grown = new Set(); // the messages to draw in the next frame
let wasWriting = false;

/** @param {Message} message */
function newView(message) {
  const view = message.role === "user" ? new UserMessage(current, message) : new ReplyMessage(current, message);
  view.element.dataset.id = message.id;
  return view;
}

function draw() {
  const earlier = views;
  views = new Map(current.path().map((message) => [message, earlier.get(message) ?? newView(message)]));
  for (const view of views.values()) view.update();
  setChildren(
    byId("messages"),
    [...views.values()].map((view) => view.element),
  );
  wasWriting = isWriting(current);
  byId("messages").classList.toggle("busy", wasWriting);
}

function drawEditors() {
  for (const view of views.values()) {
    if (view instanceof UserMessage) view.editor?.draw();
  }
}

function drawGrown() {
  for (const message of grown) views.get(message)?.update();
  grown.clear();
}

/**
 * @param {Chat} chat
 * @param {Message} message
 */
function onWords(chat, message) {
  if (chat !== current) return;
  if (!grown.size) requestAnimationFrame(drawGrown);
  grown.add(message);
}

/** @param {Chat | undefined} chat */
function onChat(chat) {
  if (chat !== current) return;
  const hadBegun = wasWriting;
  draw();
  if (wasWriting && !hadBegun) {
    announce("Writing the answer");
    scrollToEnd();
  }
  if (hadBegun && !wasWriting) announce(chat.path().at(-1)?.content || "No answer came");
}

/**
 * @param {Chat} _chat
 * @param {Message | undefined} message
 */
function onOpened(_chat, message) {
  draw();
  const view = message && views.get(message);
  if (view) scrollToMessage(view.element);
  else scrollToEnd();
}

/** @param {Message} message */
function onEdit(message) {
  const view = views.get(message);
  if (view instanceof UserMessage) view.edit();
}

export function startTranscript() {
  startScrolling();
  on("opened", onOpened);
  on("chat", onChat);
  on("words", onWords);
  on("edit", onEdit);
  on(["draft", "checked"], drawEditors);
}
