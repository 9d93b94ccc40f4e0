// What the provider thinks of the files in a draft. Each is checked once for each model and way of reading it.
import { complain, emit, on } from "./events.js";
import { currentModel } from "./models.js";
import { blamesFile, faultOf, provider } from "./provider.js";
import { settings } from "./store/settings.js";

/** @import { AttachedFile, FileCheck } from "./types.js" */

/** @type {Map<string, FileCheck>} */
const checks = new Map();

/**
 * @param {AttachedFile} file
 * @param {FileCheck} check
 */
async function run(file, check) {
  try {
    Object.assign(check, await provider.checkFile(file), { state: "good" });
  } catch (error) {
    check.state = blamesFile(error) ? "refused" : "unknown";
    check.fault = faultOf(file, error);
  }
  emit("checked");
}

/**
 * Its `state` is waiting until `done` settles.
 * @param {AttachedFile} file
 */
export function checkOf(file) {
  const key = JSON.stringify([file.id, currentModel()?.id, settings.documentMode, settings.key]);
  const known = checks.get(key);
  if (known) return known;
  /** @type {FileCheck} */
  const check = { state: "waiting", tokens: 0, notices: [] };
  checks.set(key, check);
  check.done = run(file, check);
  return check;
}

/**
 * A file of a draft, as a message holds it.
 * @param {AttachedFile} file
 */
export function asSent(file) {
  return { ...file, digest: provider.digestOf(file), tokens: checkOf(file).tokens };
}

/**
 * Says whether the provider refuses one of a draft's files, and if so tells the user.
 * @param {AttachedFile[]} files
 */
export function isAnyRefused(files) {
  const refused = files.find((file) => checkOf(file).state === "refused");
  if (refused) complain(`Remove ${refused.name} to send this message.`);
  return Boolean(refused);
}

/** The provider is there again, so what it could not be asked about is checked afresh. */
function forgetUnknown() {
  for (const [key, check] of checks) {
    if (check.state === "unknown") checks.delete(key);
  }
}

on("models", forgetUnknown);
