// The page of an empty chat: what this model can take, and some ways to begin.

import { current } from "../current.js";
import { emit, on } from "../events.js";
import { can, currentModel } from "../models.js";
import { provider } from "../provider.js";
import { draftKey, draftOf, setDraft } from "../store/drafts.js";
import { byId, element, setHidden } from "./dom.js";

/** @typedef {{ icon: string, title: string, hint: string, text: string, picks?: boolean, needs?: string }} Starter */

/** @type {Starter[]} */
const STARTERS = [
  {
    icon: "file",
    title: "Summarise a document",
    hint: "PDF, Word, Excel, slides or mail",
    text: "Summarise this document.",
    picks: true,
    needs: "documents",
  },
  {
    icon: "image",
    title: "Look at a picture",
    hint: "A photo, a scan or a screenshot",
    text: "What is in this picture?",
    picks: true,
    needs: "vision",
  },
  {
    icon: "edit",
    title: "Improve some writing",
    hint: "Clearer, in your own voice",
    text: "Make this clearer, and keep my tone:\n\n",
  },
  {
    icon: "sum",
    title: "Work through a problem",
    hint: "Step by step, with the maths",
    text: "Solve this step by step: ",
  },
  { icon: "brackets", title: "Write some code", hint: "Or have it explained", text: "Write a Python function that " },
];
const NUM_SHOWN = 4;

/** @param {Starter} starter */
function begin(starter) {
  const key = draftKey(current);
  const typed = draftOf(key).text;
  const isOwn = !STARTERS.some((other) => other.text === typed);
  setDraft(key, { text: starter.text + (isOwn && typed ? ` ${typed}` : "") });
  emit("draft", key);
  byId("input").focus();
  if (starter.picks) byId("picker").click();
}

/** @param {Starter} starter */
function starterButton(starter) {
  const icon = element("span", { className: `icon ${starter.icon}` });
  const label = element("span", {}, element("strong", {}, starter.title), element("small", {}, starter.hint));
  return element("button", { type: "button", onclick: () => begin(starter) }, icon, label);
}

/** @param {Starter} starter */
function isPossible(starter) {
  if (starter.needs === "documents") return provider.readsDocuments;
  return !starter.needs || can(currentModel(), starter.needs);
}

function drawStarters() {
  const possible = STARTERS.filter(isPossible);
  byId("starters").replaceChildren(...possible.slice(0, NUM_SHOWN).map(starterButton));
}

function draw() {
  setHidden(byId("welcome"), !current.isEmpty);
}

export function startWelcome() {
  on("opened", draw);
  on("chat", draw);
  on("models", drawStarters);
  on("settings", (names) => names.includes("model") && drawStarters());
  drawStarters();
}
