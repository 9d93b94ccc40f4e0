// The messages of the current chat. Each is built once, and a streamed word touches only its own.
import { current } from "../current.js";
import { on } from "../events.js";
import { isWriting } from "../writing.js";
import { announce, byId, setChildren } from "./dom.js";
import { ReplyMessage } from "./reply-message.js";
import { scrollToEnd, scrollToMessage, startScrolling } from "./scrolling.js";
import { UserMessage } from "./user-message.js";

let views = new Map(); // by message, for the branch that is shown
const grown = new Set(); // the messages to draw in the next frame
let wasWriting = false;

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
  for (const view of views.values()) view.editor?.draw();
}

function drawGrown() {
  for (const message of grown) views.get(message)?.update();
  grown.clear();
}

function onWords(chat, message) {
  if (chat !== current) return;
  if (!grown.size) requestAnimationFrame(drawGrown);
  grown.add(message);
}

function onChat(chat) {
  if (chat !== current) return;
  const hadBegun = wasWriting;
  draw();
  if (wasWriting && !hadBegun) {
    announce("Writing the answer");
    scrollToEnd();
  }
  if (hadBegun && !wasWriting) announce(chat.path().at(-1).content || "No answer came");
}

function onOpened(_chat, message) {
  draw();
  if (message) scrollToMessage(views.get(message).element);
  else scrollToEnd();
}

export function startTranscript() {
  startScrolling();
  on("opened", onOpened);
  on("chat", onChat);
  on("words", onWords);
  on("edit", (message) => views.get(message)?.edit());
  for (const name of ["draft", "checked"]) on(name, drawEditors);
}
