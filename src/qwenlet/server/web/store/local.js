// JSON in local storage, which is small but is written at once, even while the page closes.
import { complain } from "../events.js";

/** @param {string} key */
export function readLocal(key) {
  try {
    return JSON.parse(localStorage.getItem(key) ?? "null");
  } catch {
    return null;
  }
}

/**
 * @param {string} key
 * @param {unknown} value
 */
export function writeLocal(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    complain("The browser has no room to save this draft or setting. It lasts until the page is closed.");
  }
}

/** @param {string} prefix */
export function localKeys(prefix) {
  return Object.keys(localStorage).filter((key) => key.startsWith(prefix));
}
