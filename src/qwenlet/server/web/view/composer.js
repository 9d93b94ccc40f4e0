// The message box, with Send, Stop and the switch for thinking.
import { current } from "../current.js";
import { complain, emit, on } from "../events.js";
import { checkOf } from "../server/checks.js";
import { can, currentModel, willThink } from "../server/models.js";
import { digestOf } from "../server/uploads.js";
import { draftKey, draftOf, dropDraft, setDraft } from "../store/drafts.js";
import { setSetting } from "../store/settings.js";
import { send } from "../turns.js";
import { isWriting, stopWriting } from "../writing.js";
import { byId, fitHeight, focusInput, isSendKey, setHidden } from "./dom.js";
import { drawPending } from "./pending.js";

let isOpen = false; // false until the page knows which chat it shows
let waitsForFiles = false; // Send was pressed while a file was being read

function drawButtons() {
  const { text, files } = draftOf(draftKey(current));
  const writing = isWriting(current);
  if (!writing && document.activeElement === byId("stop")) focusInput();
  setHidden(byId("stop"), !writing); // beside Send and not in its place, or a double click would press it
  byId("send").ariaDisabled = String(writing || !(text.trim() || files.length));
  byId("send").ariaBusy = String(waitsForFiles);
  setHidden(byId("think"), !can(currentModel(), "thinking"));
  byId("think").ariaPressed = String(willThink());
}

function draw() {
  if (!isOpen) return;
  const input = byId("input");
  const { text } = draftOf(draftKey(current));
  if (input.value !== text) input.value = text;
  fitHeight(input);
  drawPending(draftKey(current));
  drawButtons();
}

function asSent(file) {
  return { ...file, digest: digestOf(file), tokens: checkOf(file).tokens };
}

function submit() {
  const key = draftKey(current);
  const { text, files } = draftOf(key);
  waitsForFiles = false;
  if (!isOpen || isWriting(current) || !(text.trim() || files.length)) return;
  const refused = files.find((file) => checkOf(file).state === "refused");
  waitsForFiles = !refused && files.some((file) => checkOf(file).state === "waiting");
  if (refused) complain(`Remove ${refused.name} to send this message.`);
  if (refused || waitsForFiles) {
    drawButtons();
    return;
  }
  send(current, text, files.map(asSent));
  dropDraft(key);
  emit("draft", draftKey(current));
}

function onInput() {
  if (!isOpen) return;
  setDraft(draftKey(current), { text: byId("input").value });
  fitHeight(byId("input"));
  drawButtons();
}

function onKey(event) {
  if (event.key === "Escape" && !event.shiftKey && !event.isComposing) stopWriting(current);
  if (!isSendKey(event)) return;
  event.preventDefault();
  submit();
}

function onOpened() {
  const typedEarly = isOpen ? "" : byId("input").value;
  const key = draftKey(current);
  if (typedEarly) setDraft(key, { text: draftOf(key).text + typedEarly });
  isOpen = true;
  waitsForFiles = false;
  draw();
  focusInput();
}

function onDraft(key) {
  if (key !== draftKey(current)) return;
  waitsForFiles = false; // it is no longer the message that the user sent
  draw();
}

function onChecked() {
  draw();
  if (waitsForFiles) submit();
}

export function startComposer() {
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
