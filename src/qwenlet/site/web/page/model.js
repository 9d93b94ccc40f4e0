// The site's model, from the question whether to download it until it runs.
import { load, remove, status } from "../qwenlet.js";
import { messageOf } from "./errors.js";
import { readModels } from "./models.js";
import { ProviderError } from "./provider.js";
import { PREFIX } from "./store/names.js";

/** @import { Model, Progress, Status } from "../types.js" */

/**
 * @typedef {object} ModelState
 * @property {"checking" | "missing" | Progress["phase"] | "ready" | "failed"} phase
 * @property {Status} [status] what is stored, as it was last read
 * @property {Progress} [progress]
 * @property {Model} [model] while it is ready
 * @property {string} [fault]
 */

const FOLDER = new URL("..", import.meta.url);
const STARTING = `${PREFIX}.starting`; // in session storage, which outlasts a tab that the system has ended
const ENDED =
  "The page was ended while the model was starting, which usually means that the device has too little memory. " +
  "Close other tabs and apps, and try again.";

/** @type {ModelState} */
export let state = { phase: "checking" };
/** Has a `change` event for each new state. */
export const changes = new EventTarget();
let loading = new AbortController();

/** @param {ModelState} next It keeps the last status, unless it has its own. */
function enter(next) {
  const wasStarting = state.phase === "loading";
  state = { status: state.status, ...next };
  if (state.phase === "loading") sessionStorage.setItem(STARTING, "yes");
  else if (wasStarting) sessionStorage.removeItem(STARTING);
  if (next.status || next.model) readModels();
  changes.dispatchEvent(new Event("change"));
}

/** Ends the model, or its download, and returns the signal of the work that takes its place. */
function begin() {
  loading.abort();
  loading = new AbortController();
  state.model?.close();
  enter({ phase: "checking" });
  return loading.signal;
}

/**
 * Shows why the model cannot run.
 * @param {unknown} error
 */
export function failModel(error) {
  state.model?.close();
  enter({ phase: "failed", fault: messageOf(error) });
}

/** Reads what is stored, and starts the model if that takes no download. This also cancels a download. */
export async function checkModel() {
  const wasEnded = sessionStorage.getItem(STARTING) && state.phase === "checking";
  sessionStorage.removeItem(STARTING);
  const signal = begin();
  try {
    const found = await status(FOLDER);
    if (signal.aborted) return;
    const isStored = found.state === "stored" || found.state === "outdated";
    if (wasEnded && isStored) enter({ phase: "failed", status: found, fault: ENDED });
    else enter({ phase: isStored ? "checking" : "missing", status: found });
    if (isStored && !wasEnded) await run(signal, found.state === "stored");
  } catch (error) {
    if (!signal.aborted) failModel(error);
  }
}

/** Downloads what is missing of the newest version, and starts it. */
export function downloadModel() {
  return run(begin(), true);
}

/**
 * @param {AbortSignal} signal
 * @param {boolean} update
 */
async function run(signal, update) {
  const on_progress = (/** @type {Progress} */ progress) =>
    signal.aborted || enter({ phase: progress.phase, progress });
  /** @type {ModelState} */
  const outcome = await load(FOLDER, { signal, update, on_progress }).then(
    (model) => ({ phase: "ready", model }),
    (error) => ({ phase: "failed", fault: messageOf(error) }),
  );
  const found = update ? await status(FOLDER).catch(() => state.status) : state.status;
  if (signal.aborted) outcome.model?.close();
  else enter({ ...outcome, status: found });
}

export async function deleteModel() {
  const signal = begin();
  try {
    await remove(FOLDER);
  } catch (error) {
    if (!signal.aborted) failModel(error);
    return;
  }
  if (!signal.aborted) await checkModel();
}

/**
 * Waits for the model, for as long as the visitor takes to download it. After a failure, it is tried again.
 * @param {AbortSignal} signal
 */
export async function readyModel(signal) {
  if (state.phase === "failed") checkModel();
  while (!state.model) {
    signal.throwIfAborted();
    await new Promise((resolve) => {
      changes.addEventListener("change", resolve, { once: true });
      signal.addEventListener("abort", resolve, { once: true });
    });
    if (state.fault) throw new ProviderError("failed", "The model is not running.");
  }
  return state.model;
}

addEventListener("pagehide", () => sessionStorage.removeItem(STARTING));
