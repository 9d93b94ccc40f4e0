// The dialog that shows a file as the model is given it.
import { faultOf, provider } from "../provider.js";
import { loadFile } from "../store/files.js";
import { byId, dialogById, download, element, plural } from "./dom.js";

/** @import { AttachedFile, FilePart } from "../types.js" */

/** @type {AttachedFile | null} */
let shown = null;

/** @param {FilePart} part */
function partView({ text, picture, seconds }) {
  if (!picture) return element("pre", { dir: "auto" }, text);
  const alt = seconds === null ? "A picture as the model sees it" : `A frame near ${seconds.toFixed(1)} seconds`;
  return element("img", { src: picture, alt, title: alt, className: seconds === null ? "" : "frame" });
}

/** @param {{ tokens: number, notices: string[], parts: FilePart[] }} view */
function draw({ tokens, notices, parts }) {
  byId("viewer-summary").textContent = tokens ? `What the model is given: ${plural(tokens, "token")}` : "";
  byId("viewer-parts").replaceChildren(
    ...notices.map((notice) => element("p", { className: "notice" }, notice)),
    ...parts.filter((part) => part.picture || part.text.trim()).map(partView),
  );
}

/** @param {AttachedFile} file */
export async function openFileViewer(file) {
  shown = file;
  byId("viewer-title").textContent = file.name;
  byId("viewer-summary").textContent = "Reading…";
  byId("viewer-parts").replaceChildren();
  dialogById("viewer").showModal();
  try {
    const view = await provider.viewFile(file);
    if (shown === file) draw(view);
  } catch (error) {
    if (shown === file) byId("viewer-summary").textContent = faultOf(file, error);
  }
}

/** @param {AttachedFile} file */
async function saveOriginal(file) {
  const blob = await loadFile(file.id);
  if (blob) download(blob, file.name);
  else byId("viewer-summary").textContent = "This browser no longer has the file.";
}

export function startFileViewer() {
  byId("viewer-save").onclick = () => shown && saveOriginal(shown);
  byId("viewer-close").onclick = () => dialogById("viewer").close();
}
