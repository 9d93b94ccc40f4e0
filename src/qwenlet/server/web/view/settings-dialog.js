// The settings dialog, and the theme. A field is saved as it is typed.
import { complain, on } from "../events.js";
import { setSetting, settings } from "../store/settings.js";
import { byId } from "./dom.js";

let before = {}; // the settings as they were when the dialog opened

function fields() {
  return byId("settings").querySelector("form").elements;
}

function invalidField() {
  return byId("settings").querySelector("input:invalid");
}

function fill(names) {
  for (const name of names) {
    const field = fields()[name];
    const value = settings[name] ?? "";
    if (field?.validity.valid && field.value !== value) field.value = value;
  }
  document.documentElement.dataset.theme = settings.theme ?? "";
}

function fillAll() {
  fill([...fields()].map((field) => field.name).filter(Boolean));
}

/** Opens the dialog, at one field if it is named. */
export function openSettings(name) {
  before = { ...settings };
  fillAll();
  byId("settings").showModal();
  fields()[name]?.focus();
}

/** While a field is wrong its setting is the old one, so that "25" does not leave the "2" that it began with. */
function onInput({ target }) {
  setSetting(target.name, target.validity.valid ? target.value : (before[target.name] ?? ""));
}

function onClose() {
  for (let field = invalidField(); field; field = invalidField()) {
    complain(`${field.labels[0].firstChild.data.trim()} was not changed. ${field.validationMessage}`);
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
