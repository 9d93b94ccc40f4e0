// The user's settings. Each is a string, and an empty one means the default.

import { emit } from "../events.js";
import { readLocal, writeLocal } from "./local.js";
import { FIRST_PREFIX } from "./names.js";

const KEY = `${FIRST_PREFIX}.settings`;

/** @type {Record<string, string>} */
export const settings = readLocal(KEY) ?? {};

/**
 * Changes one setting, and leaves the others as any tab last saved them.
 * @param {string} name
 * @param {string} value
 */
export function setSetting(name, value) {
  settings[name] = value;
  writeLocal(KEY, { ...readLocal(KEY), [name]: value });
  emit("settings", [name]);
}

addEventListener("storage", (event) => {
  if (event.key !== KEY) return;
  const saved = readLocal(KEY) ?? {};
  const changed = Object.keys(saved).filter((name) => saved[name] !== settings[name]);
  Object.assign(settings, saved);
  emit("settings", changed);
});
