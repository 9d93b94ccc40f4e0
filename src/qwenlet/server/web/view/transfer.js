// The buttons for export and import.
import { isStorageFull, messageOf } from "../errors.js";
import { complain, emit } from "../events.js";
import { listChats, peekChat } from "../store/chats.js";
import { asJson, asMarkdown } from "../store/export.js";
import { importChats } from "../store/import.js";
import { PREFIX } from "../store/names.js";
import { byId, download, inputById, plural } from "./dom.js";

/** @import { Chat } from "../store/chat.js" */

const IMPORTING = `${PREFIX}.importing`; // in session storage, the name of the file that this tab is importing

let isClosing = false;

/**
 * @param {Chat} chat
 * @param {string} ending
 */
function fileName(chat, ending) {
  const name = chat.header.title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim();
  return `${name || "chat"}.${ending}`;
}

/** @param {string} id */
export async function exportChat(id) {
  const chat = await peekChat(id);
  if (chat) download(await asJson([id]), fileName(chat, "json"));
}

/** @param {string} id */
export async function exportMarkdown(id) {
  const chat = await peekChat(id);
  if (chat) download(asMarkdown(chat), fileName(chat, "md"));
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
  const [blob] = inputById("import-picker").files ?? [];
  inputById("import-picker").value = "";
  if (!blob) return;
  const tell = (/** @type {string} */ message) => emit("problem", { message, isGood: true });
  let lastPercent = -1;
  /** @type {(numDone: number, numChats: number) => void} */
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
    const cause = isStorageFull(error) ? "The browser's storage is full." : messageOf(error);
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
