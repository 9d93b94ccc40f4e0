// Brings over the chats of format 1: each a list of messages in local storage, with its files in a database of its own.
// The originals stay until their chat is deleted, so an older qwenlet still opens them.
import { complain } from "../events.js";
import { commit } from "./changes.js";
import { Chat, ROOT, titleFor } from "./chat.js";
import { messagesOf, read, result } from "./database.js";
import { fromBase64, saveFile } from "./files.js";
import { localKeys, readLocal } from "./local.js";

const START = "qwenlet.v1.chat.";

async function withOldFiles(work) {
  const request = indexedDB.open("qwenlet.v1", 1);
  request.onupgradeneeded = () => request.result.createObjectStore("files");
  const database = await result(request);
  try {
    return await result(work(database.transaction("files", "readwrite").objectStore("files")));
  } finally {
    database.close();
  }
}

function filesOf(old) {
  return old?.messages?.flatMap((message) => message.files ?? []) ?? [];
}

/** Format 1 had only the note to say how a reply ended, and left it empty if the reply broke off. */
function statusOf({ content, reasoning, note = "" }) {
  if (note.includes("token limit")) return "length";
  if (note.includes("stopped")) return "stopped";
  if (note) return "done";
  return content || reasoning ? "interrupted" : "failed";
}

/** The old messages that the chat lacks. Those that an older qwenlet has changed since become another branch. */
function missingMessages(old, chat) {
  const missing = [];
  let parent = ROOT;
  for (const [index, source] of old.messages.entries()) {
    const isSame = (known) => known.content === source.content || known.id === `${old.time}-${index}`;
    let message = chat.childrenOf(parent).find(isSame);
    if (!message) {
      message = { ...source, id: `${old.time}-${index}`, parent, time: old.time, revision: 0 };
      if (message.role === "assistant") message.status = statusOf(source);
      missing.push(message);
    }
    parent = message.id;
  }
  return missing;
}

async function bringOver(old) {
  const header = await read(({ chats }) => result(chats.get(old.id)));
  if (header && header.releasedTime === old.time) return;
  for (const file of filesOf(old)) {
    const url = await withOldFiles((files) => files.get(file.id));
    const parts = url?.match(/^data:([^;,]*).*?,(.*)$/s);
    if (parts) await saveFile(file.id, fromBase64(parts[2], parts[1]));
  }
  const known = await read(({ messages }) => result(messages.getAll(messagesOf(old.id))));
  await commit({
    chat: old.id,
    create: { id: old.id, title: titleFor(old.messages[0]), choices: {} },
    header: { time: Math.max(old.time, header?.time ?? 0), releasedTime: old.time },
    messages: missingMessages(old, new Chat(header, known)),
  });
}

export async function bringOverReleased() {
  for (const key of localKeys(START)) {
    try {
      await bringOver(readLocal(key));
    } catch (error) {
      complain(`An older chat could not be opened: ${error.message}. It is still in local storage, under ${key}.`);
    }
  }
}

export async function deleteReleased(id) {
  const old = readLocal(START + id);
  localStorage.removeItem(START + id);
  for (const file of filesOf(old)) await withOldFiles((files) => files.delete(file.id));
}
