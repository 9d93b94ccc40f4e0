// The dialog that shows a file as the model is given it.
import { faultOf, viewFile } from "../server/uploads.js";
import { loadFile } from "../store/files.js";
import { byId, download, element, plural } from "./dom.js";

let shown = null;

function partView({ text, picture, seconds }) {
  if (!picture) return text.trim() && element("pre", { dir: "auto" }, text);
  const alt = seconds === null ? "A picture as the model sees it" : `A frame near ${seconds.toFixed(1)} seconds`;
  return element("img", { src: picture, alt, title: alt, className: seconds === null ? "" : "frame" });
}

export async function openFileViewer(file) {
  shown = file;
  byId("viewer-title").textContent = file.name;
  byId("viewer-summary").textContent = "Reading…";
  byId("viewer-parts").replaceChildren();
  byId("viewer").showModal();
  const view = await viewFile(file).catch((error) => ({ fault: faultOf(file, error) }));
  if (shown !== file) return;
  byId("viewer-summary").textContent = view.fault ?? `What the model is given: ${plural(view.tokens, "token")}`;
  if (view.fault) return;
  const notices = view.notices.map((notice) => element("p", { className: "notice" }, notice));
  byId("viewer-parts").replaceChildren(...notices, ...view.parts.map(partView).filter(Boolean));
}

async function saveOriginal() {
  const blob = await loadFile(shown.id);
  if (blob) download(blob, shown.name);
  else byId("viewer-summary").textContent = "This browser no longer has the file.";
}

export function startFileViewer() {
  byId("viewer-save").onclick = saveOriginal;
  byId("viewer-close").onclick = () => byId("viewer").close();
}
