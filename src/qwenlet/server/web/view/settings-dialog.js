// The settings dialog, and the theme. A field is saved as it is typed.
import { complain, on } from "../events.js";
import { setSetting, settings } from "../store/settings.js";
import { byId, dialogById, hasKeyboard } from "./dom.js";

/** @type {Record<string, string>} */
let before = {}; // the settings as they were when the dialog opened

function fields() {
  return /** @type {HTMLInputElement[]} */ ([...byId("settings").querySelectorAll("[name]")]);
}

/** @param {string | undefined} name */
function fieldNamed(name) {
  return fields().find((field) => field.name === name);
}

/** @param {string[]} names */
function fill(names) {
  for (const name of names) {
    const field = fieldNamed(name);
    const value = settings[name] ?? "";
    if (field?.validity.valid && field.value !== value) field.value = value;
  }
  document.documentElement.dataset.theme = settings.theme ?? "";
}

function fillAll() {
  fill(fields().map((field) => field.name));
}

/**
 * Opens the dialog, at one field if it is named.
 * @param {string} [name]
 */
export function openSettings(name) {
  before = { ...settings };
  fillAll();
  dialogById("settings").showModal();
  if (name) fieldNamed(name)?.focus();
  else if (!hasKeyboard()) byId("settings-title").focus(); // a phone's keyboard would cover the dialog
}

/**
 * While a field is wrong its setting is the old one, so that "25" does not leave the "2" that it began with.
 * @param {Event} event
 */
function onInput(event) {
  const target = /** @type {HTMLInputElement} */ (event.target);
  setSetting(target.name, target.validity.valid ? target.value : (before[target.name] ?? ""));
}

function onClose() {
  for (const field of fields().filter(({ validity }) => !validity.valid)) {
    complain(`${field.labels?.[0]?.firstChild?.textContent?.trim()} was not changed. ${field.validationMessage}`);
    field.value = "";
  }
}

export function startSettings() {
  byId("open-settings").onclick = () => openSettings();
  byId("settings").oninput = onInput;
  byId("settings").addEventListener("close", onClose);
  on("settings", fill);
  fillAll();
}
