// The message box, with Send, Stop and the switch for thinking.

import { asSent, checkOf, isAnyRefused } from "../checks.js";
import { current } from "../current.js";
import { emit, on } from "../events.js";
import { can, currentModel, willThink } from "../models.js";
import { draftKey, draftOf, dropDraft, setDraft } from "../store/drafts.js";
import { setSetting } from "../store/settings.js";
import { send } from "../turns.js";
import { isWriting, stopWriting } from "../writing.js";
import { byId, fitHeight, focusInput, inputById, isSendKey, setHidden } from "./dom.js";
import { PendingFiles } from "./pending.js";

let isOpen = false; // false until the page knows which chat it shows
/** @type {string | null} */
let waitingText = null; // what the box held when Send was pressed, while a file is being read
/** @type {PendingFiles} */
let pending;

function drawButtons() {
  const { text, files } = draftOf(draftKey(current));
  const writing = isWriting(current);
  if (!writing && document.activeElement === byId("stop")) focusInput();
  setHidden(byId("stop"), !writing); // beside Send and not in its place, or a double click would press it
  byId("send").ariaDisabled = String(writing || !(text.trim() || files.length));
  byId("send").ariaBusy = String(waitingText !== null);
  setHidden(byId("think"), !can(currentModel(), "thinking"));
  byId("think").ariaPressed = String(willThink());
}

function draw() {
  if (!isOpen) return;
  const input = inputById("input");
  const { text } = draftOf(draftKey(current));
  if (input.value !== text) input.value = text;
  fitHeight(input);
  pending.draw(draftKey(current));
  drawButtons();
}

/**
 * Sends the draft's files with `text`, the start of its text. Whatever has been typed after that stays in the box.
 * @param {string} text
 */
function submit(text = draftOf(draftKey(current)).text) {
  const key = draftKey(current);
  const { text: typed, files } = draftOf(key);
  waitingText = null;
  if (!isOpen || isWriting(current) || !(text.trim() || files.length) || isAnyRefused(files)) {
    drawButtons();
    return;
  }
  if (files.some((file) => checkOf(file).state === "waiting")) {
    waitingText = text;
    drawButtons();
    return;
  }
  send(current, text, files.map(asSent));
  dropDraft(key);
  if (typed !== text) setDraft(draftKey(current), { text: typed.slice(text.length) });
  emit("draft", draftKey(current));
}

function onInput() {
  if (!isOpen) return;
  const text = inputById("input").value;
  if (!text.startsWith(waitingText ?? "")) waitingText = null; // the message itself is being changed
  setDraft(draftKey(current), { text });
  fitHeight(byId("input"));
  drawButtons();
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (!isSendKey(event)) return;
  event.preventDefault();
  submit();
}

function onOpened() {
  const typedEarly = isOpen ? "" : inputById("input").value;
  const key = draftKey(current);
  if (typedEarly) setDraft(key, { text: draftOf(key).text + typedEarly });
  isOpen = true;
  waitingText = null;
  draw();
  focusInput();
}

/** @param {string} key */
function onDraft(key) {
  if (key !== draftKey(current)) return;
  waitingText = null; // it is no longer the message that the user sent
  draw();
}

function onChecked() {
  draw();
  if (waitingText !== null) submit(waitingText);
}

export function startComposer() {
  pending = new PendingFiles(byId("pending"), byId("pending-remarks"), focusInput);
  byId("input").oninput = onInput;
  byId("input").onkeydown = onKey;
  byId("send").onclick = () => {
    submit();
    focusInput();
  };
  byId("stop").onclick = () => stopWriting(current);
  byId("think").onclick = () => setSetting("think", willThink() ? "off" : "on");
  on("opened", onOpened);
  on("draft", onDraft);
  on("checked", onChecked);
  on("chat", drawButtons);
  on("models", draw);
  on("settings", (names) => (names.includes("key") ? drawButtons() : draw())); // a key is tried once it is whole
}
