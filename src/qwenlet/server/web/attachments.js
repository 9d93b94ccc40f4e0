// Files attached to messages. They are too large for local storage, so a message holds their ids and IndexedDB their bytes.
import { element } from "./markdown.js";

export const MAX_BYTES = 20e6;  // as base64, this still fits the server's limit

const finished = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

const opening = indexedDB.open("qwenlet.v1", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore("files");
const database = finished(opening);
const files = async () => (await database).transaction("files", "readwrite").objectStore("files");
const load = async (file) => finished((await files()).get(file.id));

export async function keep(blob) {
  const kind = /\.hei[cf]$/i.test(blob.name) ? "image" : blob.type.match(/^(image|video)\//)?.[1] ?? "file";
  const file = { id: `${Date.now()}-${Math.random()}`, name: blob.name, kind };
  const url = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
  await finished((await files()).put(url, file.id));
  return file;
}

export const forget = async (file) => finished((await files()).delete(file.id));

export async function asContent({ content, files: attached = [] }) {
  const parts = await Promise.all(attached.map(async (file) => ({ type: file.kind, [file.kind]: await load(file) })));
  return parts.length ? [...parts, { type: "text", text: content }] : content;
}

export function preview(file) {
  const chip = element("span", { className: "attachment", title: file.name }, file.name);
  if (file.kind === "file") return chip;
  load(file).then((src) => {  // the name stays for a kind that this browser cannot show
    const shown = element(file.kind === "image" ? "img" : "video", { src, alt: file.name, controls: true });
    shown.onload = shown.onloadeddata = () => chip.firstChild.replaceWith(shown);
  });
  return chip;
}
