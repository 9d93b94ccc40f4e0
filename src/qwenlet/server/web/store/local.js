// JSON in local storage, which is small but is written at once, even while the page closes.
import { complain } from "../events.js";

export function readLocal(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

export function writeLocal(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    complain("The browser has no room to save this draft or setting. It lasts until the page is closed.");
  }
}

export function localKeys(prefix) {
  return Object.keys(localStorage).filter((key) => key.startsWith(prefix));
}
