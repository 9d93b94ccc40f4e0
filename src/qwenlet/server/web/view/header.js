// The model picker, and the chat's title in the header and in the tab.
import { current } from "../current.js";
import { emit, on } from "../events.js";
import { currentModel, models, readModels } from "../models.js";
import { setSetting } from "../store/settings.js";
import { byId, element, inputById, setText } from "./dom.js";

function drawPicker() {
  const picker = inputById("model");
  const ids = models.map((model) => model.id);
  const listed = [...picker.querySelectorAll("option")].map((option) => option.value);
  if (String(ids) !== String(listed)) picker.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  picker.hidden = !ids.length;
  picker.value = currentModel()?.id ?? "";
}

function drawTitle() {
  setText(byId("title"), current.header.title);
  const title = current.isEmpty ? "qwenlet" : `${current.header.title} · qwenlet`;
  if (document.title !== title) document.title = title;
}

function connect() {
  readModels().catch(({ message, code }) => emit("problem", { message, code }));
}

export function startHeader() {
  byId("model").onchange = () => setSetting("model", inputById("model").value);
  byId("settings").addEventListener("close", connect);
  addEventListener("focus", connect); // a server may have been restarted, perhaps with other models
  on("models", drawPicker);
  on("settings", drawPicker);
  on("opened", drawTitle);
  on("chat", drawTitle);
  connect();
}
