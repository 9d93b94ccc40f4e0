// What the server thinks of the files in a draft. Each is checked once for each model and way of reading it.
import { emit, on } from "../events.js";
import { settings } from "../store/settings.js";
import { currentModel } from "./models.js";
import { blamesFile, checkFile, faultOf } from "./uploads.js";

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

/** A record whose `state` is waiting, good, refused, or unknown if the server could not be asked. */
export function checkOf(file) {
  const key = JSON.stringify([file.id, currentModel()?.id, settings.documentMode, settings.key]);
  if (!checks.has(key)) {
    checks.set(key, { state: "waiting", tokens: 0, notices: [] });
    run(file, checks.get(key));
  }
  return checks.get(key);
}

/** The server is there again, so what it could not be asked about is checked afresh. */
function forgetUnknown() {
  for (const [key, check] of checks) {
    if (check.state === "unknown") checks.delete(key);
  }
}

on("models", forgetUnknown);
