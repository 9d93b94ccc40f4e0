// What the server thinks of the files in a draft. Each is checked once for each model and way of reading it.
import { complain, emit, on } from "../events.js";
import { settings } from "../store/settings.js";
import { currentModel } from "./models.js";
import { blamesFile, checkFile, digestOf, faultOf } from "./uploads.js";

const checks = new Map();

async function run(file, check) {
  try {
    Object.assign(check, await checkFile(file), { state: "good" });
  } catch (error) {
    check.state = blamesFile(error) ? "refused" : "unknown";
    check.fault = faultOf(file, error);
  }
  emit("checked");
}

/** A record whose `state` is waiting until `done` settles, then good, refused, or unknown if nobody answered. */
export function checkOf(file) {
  const key = JSON.stringify([file.id, currentModel()?.id, settings.documentMode, settings.key]);
  if (!checks.has(key)) {
    const check = { state: "waiting", tokens: 0, notices: [] };
    checks.set(key, check);
    check.done = run(file, check);
  }
  return checks.get(key);
}

/** A file of a draft, as a message holds it. */
export function asSent(file) {
  return { ...file, digest: digestOf(file), tokens: checkOf(file).tokens };
}

/** Says whether the server refuses one of a draft's files, and if so tells the user. */
export function isAnyRefused(files) {
  const refused = files.find((file) => checkOf(file).state === "refused");
  if (refused) complain(`Remove ${refused.name} to send this message.`);
  return Boolean(refused);
}

/** The server is there again, so what it could not be asked about is checked afresh. */
function forgetUnknown() {
  for (const [key, check] of checks) {
    if (check.state === "unknown") checks.delete(key);
  }
}

on("models", forgetUnknown);
