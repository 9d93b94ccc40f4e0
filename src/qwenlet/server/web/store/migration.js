// Moves the chats of format 1 into the database: each is a list of messages in local storage, with its files in a
// database of its own. An original is removed only after its copy has been committed.

import { messageOf } from "../errors.js";
import { complain } from "../events.js";
import { commit } from "./changes.js";
import { ROOT, titleFor } from "./chat.js";
import { read, result } from "./database.js";
import { fromBase64, saveFile } from "./files.js";
import { localKeys } from "./local.js";
import { FIRST_PREFIX } from "./names.js";

/** @import { AttachedFile, Message } from "../types.js" */

/** @typedef {{ id: string, time: number, messages: [Message, ...Message[]] }} OldChat */

const START = `${FIRST_PREFIX}.chat.`;

/**
 * @template Value
 * @param {(files: IDBObjectStore) => IDBRequest<Value>} work
 */
async function withOldFiles(work) {
  const request = indexedDB.open(FIRST_PREFIX, 1);
  request.onupgradeneeded = () => request.result.createObjectStore("files");
  const database = await result(request);
  try {
    return await result(work(database.transaction("files", "readwrite").objectStore("files")));
  } finally {
    database.close();
  }
}

/**
 * Format 1 had only the note to say how a reply ended, and left it empty if the reply broke off.
 * @param {Message} reply
 */
function statusOf({ content, reasoning, note = "" }) {
  if (note.includes("token limit")) return "length";
  if (note.includes("stopped")) return "stopped";
  if (note) return "done";
  return content || reasoning ? "interrupted" : "failed";
}

/**
 * @param {AttachedFile} file
 * @param {number} time
 */
async function copiedFile(file, time) {
  const id = `${time}-${file.id}`;
  const url = await withOldFiles((files) => files.get(file.id));
  const parts = url?.match(/^data:([^;,]*).*?,(.*)$/s);
  if (parts) await saveFile(id, new Blob([fromBase64(parts[2])], { type: parts[1] }));
  return { ...file, id };
}

/**
 * @param {OldChat} old
 * @param {string} id
 */
async function copyChat({ messages: sources, time }, id) {
  /** @type {Message[]} */
  const messages = [];
  for (const [index, source] of sources.entries()) {
    const message = { ...source, id: `${time}-${index}`, parent: messages.at(-1)?.id ?? ROOT, time, revision: 0 };
    if (source.role === "assistant") message.status = statusOf(source);
    if (source.files) message.files = await Promise.all(source.files.map((file) => copiedFile(file, time)));
    messages.push(message);
  }
  const create = { id, title: titleFor(sources[0]), time, releasedTime: time, choices: {} };
  await commit({ chat: id, create, messages });
}

/**
 * `releasedTime` says of which state of the original a chat is a copy. Any other state becomes a chat of its own.
 * @param {string} key
 */
async function moveChat(key) {
  /** @type {OldChat | null} */
  const old = JSON.parse(localStorage.getItem(key) ?? "null");
  if (!old) return; // another tab has moved it
  const copy = await read(({ chats }) => result(chats.get(old.id)));
  if (!copy) await copyChat(old, old.id);
  else if (copy.releasedTime !== old.time) await copyChat(old, `${old.id}-${old.time}`);
  localStorage.removeItem(key);
  for (const file of old.messages.flatMap((message) => message.files ?? [])) {
    await withOldFiles((files) => files.delete(file.id));
  }
}

export async function migrateChats() {
  for (const key of localKeys(START)) {
    try {
      await moveChat(key);
    } catch (error) {
      complain(`An older chat could not be opened: ${messageOf(error)}. It is still in local storage, under ${key}.`);
    }
  }
}
