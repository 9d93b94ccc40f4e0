// The settings dialog, and the theme. A field is saved as it is typed.
import { on } from "../events.js";
import { setSetting, settings } from "../store/settings.js";
import { byId } from "./dom.js";

function fields() {
  return byId("settings").querySelector("form").elements;
}

function fill(names) {
  for (const name of names) {
    const field = fields()[name];
    const value = settings[name] ?? "";
    if (field && field.value !== value) field.value = value;
  }
  document.documentElement.dataset.theme = settings.theme ?? "";
}

function fillAll() {
  fill([...fields()].map((field) => field.name).filter(Boolean));
}

/** Opens the dialog, at one field if it is named. */
export function openSettings(name) {
  fillAll();
  byId("settings").showModal();
  fields()[name]?.focus();
}

export function startSettings() {
  byId("open-settings").onclick = () => openSettings();
  byId("settings").oninput = ({ target }) => {
    if (target.validity.valid) setSetting(target.name, target.value);
  };
  on("settings", fill);
  fillAll();
}
