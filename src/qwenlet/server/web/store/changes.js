// Writes changes to chats. A change names only what it alters, so two tabs never overwrite each other's work.
//
// A change has `chat`, an id, and any of:
//   create     the header to store if the chat is not there; without it, a change to a deleted chat is dropped
//   header     fields of the header
//   choices    children to show, by their parents
//   messages   to add or replace
//   removed    ids of messages
import { complain } from "../events.js";
import { newId } from "./chat.js";
import { PREFIX, result, write } from "./database.js";
import { localKeys, readLocal, writeLocal } from "./local.js";

const RESCUED = `${PREFIX}.unsaved.`;

const unsaved = new Set();

export function changedHeader(header, change) {
  return { ...header, ...change.header, choices: { ...header.choices, ...change.choices } };
}

/** Writes a change, and says whether its chat exists. */
export function commit(change) {
  return write(async ({ chats, messages }) => {
    const header = (await result(chats.get(change.chat))) ?? change.create;
    if (!header) return false;
    chats.put(changedHeader(header, change));
    for (const message of change.messages ?? []) {
      const stored = await result(messages.get([change.chat, message.id]));
      if (!stored || stored.revision <= message.revision) messages.put({ ...message, chat: change.chat });
    }
    for (const id of change.removed ?? []) messages.delete([change.chat, id]);
    return true;
  });
}

/** The same, but a failure is told to the user, and the chat goes on in memory. */
export async function save(change) {
  unsaved.add(change);
  try {
    return await commit(change);
  } catch (error) {
    const cause = error?.name === "QuotaExceededError" ? "its storage is full" : error?.message;
    complain(`The browser could not save this chat: ${cause}. Export it, and delete some old chats.`);
    return true;
  } finally {
    unsaved.delete(change);
  }
}

/** A closing page cannot wait for the database, so it leaves its last changes in local storage. */
export function rescueUnsaved() {
  if (unsaved.size) writeLocal(RESCUED + newId(), [...unsaved]);
}

export async function commitRescued() {
  for (const key of localKeys(RESCUED).sort()) {
    for (const change of readLocal(key) ?? []) await commit(change);
    localStorage.removeItem(key);
  }
}
