// The line above the message box that tells of a problem, or of something done.
import { on } from "../events.js";
import { byId, element, iconButton } from "./dom.js";
import { remedyFor, wordsFor } from "./remedies.js";

/** @import { Problem } from "../types.js" */

/** @type {Problem | null} */
let shown = null;

/** @param {Problem | null} problem */
function show(problem) {
  const banner = byId("problem");
  shown = problem;
  banner.hidden = !problem;
  if (!problem) {
    banner.replaceChildren();
    return;
  }
  const words = element("span", {}, wordsFor(problem));
  const remedy = remedyFor(problem, problem.chat, problem.reply);
  const dismiss = iconButton("close", "Dismiss", () => show(null));
  banner.className = problem.isGood ? "ending" : "ending bad";
  banner.replaceChildren(words, ...(remedy ? [remedy] : []), dismiss);
}

export function startBanner() {
  on("problem", show);
  on("opened", () => shown?.chat && show(null));
  on("models", () => ["key", "unreachable"].includes(shown?.code ?? "") && show(null));
}
