// The buttons for export and import.
import { complain, emit } from "../events.js";
import { listChats, peekChat } from "../store/chats.js";
import { asJson, asMarkdown } from "../store/export.js";
import { importChats } from "../store/import.js";
import { byId, download, plural } from "./dom.js";

function fileName(chat, ending) {
  const name = chat.header.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim();
  return `${name || "chat"}.${ending}`;
}

export async function exportChat(id) {
  download(await asJson([id]), fileName(await peekChat(id), "json"));
}

export async function exportMarkdown(id) {
  const chat = await peekChat(id);
  download(asMarkdown(chat), fileName(chat, "md"));
}

async function exportAll() {
  const ids = (await listChats()).map((header) => header.id);
  if (!ids.length) {
    complain("There are no chats to export.");
    return;
  }
  const day = new Date().toISOString().slice(0, 10);
  download(await asJson(ids), `qwenlet-chats-${day}.json`);
}

async function importPicked() {
  const [blob] = byId("import-picker").files;
  byId("import-picker").value = "";
  if (!blob) return;
  try {
    const { numChats, numChanged } = await importChats(blob);
    const known = numChats > numChanged ? ` This browser already had ${plural(numChats - numChanged, "chat")}.` : "";
    emit("problem", { message: `Imported ${plural(numChanged, "chat")}.${known}`, isGood: true });
  } catch (error) {
    complain(`${blob.name} was not imported. ${error?.message}`);
  }
}

export function startTransfer() {
  byId("export").onclick = exportAll;
  byId("import").onclick = () => byId("import-picker").click();
  byId("import-picker").onchange = importPicked;
}
