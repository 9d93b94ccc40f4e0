// How full the model's context is, with the files that are about to be sent.

import { asSent } from "../checks.js";
import { current, openNewChat } from "../current.js";
import { on } from "../events.js";
import { currentModel } from "../models.js";
import { provider } from "../provider.js";
import { draftKey, draftOf } from "../store/drafts.js";
import { byId, setHidden, setText } from "./dom.js";

const NEARLY_FULL = 0.9;
const short = new Intl.NumberFormat("en", { notation: "compact" });

function numTokensUsed() {
  const lastCounted = current.path().findLast((message) => message.tokens);
  const files = draftOf(draftKey(current)).files.map(asSent);
  if (provider.willSearch(files)) return 0; // they will be searched
  return files.reduce((sum, file) => sum + file.tokens, lastCounted?.tokens ?? 0);
}

function draw() {
  const limit = currentModel()?.max_model_len ?? 0;
  const used = limit ? numTokensUsed() : 0;
  const share = used ? Math.min(used / limit, 1) : 0;
  const meter = byId("context");
  setHidden(meter, !used);
  setHidden(byId("nearly-full"), share < NEARLY_FULL || current.isEmpty);
  if (!used) return;
  const words = `${used.toLocaleString()} of ${limit.toLocaleString()} tokens`;
  meter.ariaValueNow = String(Math.round(100 * share));
  meter.ariaValueText = words;
  meter.title = `The context holds ${words}`;
  meter.style.setProperty("--share", String(share));
  meter.classList.toggle("high", share >= NEARLY_FULL);
  setText(meter, `${short.format(used)} / ${short.format(limit)}`);
}

export function startMeter() {
  byId("afresh").onclick = openNewChat;
  on(["opened", "chat", "draft", "checked", "models"], draw);
  on("settings", (names) => names.includes("model") && draw());
}
