// The buttons for export and import.
import { complain, emit } from "../events.js";
import { listChats, peekChat } from "../store/chats.js";
import { PREFIX } from "../store/database.js";
import { asJson, asMarkdown } from "../store/export.js";
import { importChats } from "../store/import.js";
import { byId, download, plural } from "./dom.js";

const IMPORTING = `${PREFIX}.importing`; // in session storage, the name of the file that this tab is importing

let isClosing = false;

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
  const tell = (message) => emit("problem", { message, isGood: true });
  let lastPercent = null;
  const onProgress = (numDone, numChats) => {
    const percent = Math.floor((100 * numDone) / numChats);
    if (percent !== lastPercent) tell(`Importing ${plural(numChats, "chat")}: ${percent}%`);
    lastPercent = percent;
  };
  sessionStorage.setItem(IMPORTING, blob.name);
  tell(`Reading ${blob.name}…`);
  try {
    const { numChats, numChanged } = await importChats(blob, onProgress);
    const known = numChats > numChanged ? ` This browser already had ${plural(numChats - numChanged, "chat")}.` : "";
    tell(`Imported ${plural(numChanged, "chat")}.${known}`);
  } catch (error) {
    const cause = error?.name === "QuotaExceededError" ? "The browser's storage is full." : error?.message;
    complain(`${blob.name} was not imported. ${cause}`);
  }
  if (!isClosing) sessionStorage.removeItem(IMPORTING);
}

function tellOfInterruptedImport() {
  const name = sessionStorage.getItem(IMPORTING);
  sessionStorage.removeItem(IMPORTING);
  if (name) complain(`The page was closed while ${name} was being imported. Import it again.`);
}

export function startTransfer() {
  byId("export").onclick = exportAll;
  byId("import").onclick = () => byId("import-picker").click();
  byId("import-picker").onchange = importPicked;
  addEventListener("beforeunload", (event) => sessionStorage.getItem(IMPORTING) && event.preventDefault());
  addEventListener("pagehide", () => (isClosing = true));
  tellOfInterruptedImport();
}
