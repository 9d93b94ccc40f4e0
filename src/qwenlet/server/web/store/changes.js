// Writes changes to chats. A change names only what it alters, so two tabs never overwrite each other's work.

import { isStorageFull, messageOf } from "../errors.js";
import { complain } from "../events.js";
import { newId } from "./chat.js";
import { result, write } from "./database.js";
import { localKeys, readLocal, writeLocal } from "./local.js";
import { PREFIX } from "./names.js";

/** @import { Change, Header, Stores } from "../types.js" */

const RESCUED = `${PREFIX}.unsaved.`;

/** @type {Set<Change>} */
const unsaved = new Set();
/** @type {Map<string, Change>} */
const failed = new Map(); // by chat: all that could not be written, which is tried again with its next change
let lastSave = Promise.resolve(true);

/**
 * @param {Header} header
 * @param {Partial<Change>} change
 */
export function changedHeader(header, change) {
  return { ...header, ...change.header, choices: { ...header.choices, ...change.choices } };
}

/**
 * Writes a change as part of a transaction, and says whether its chat exists.
 * @param {Stores} stores
 * @param {Change} change
 */
export async function putChange({ chats, messages }, change) {
  const header = (await result(chats.get(change.chat))) ?? change.create;
  if (!header) return false;
  chats.put(changedHeader(header, change));
  for (const message of change.messages ?? []) {
    const stored = await result(messages.get([change.chat, message.id]));
    if (!stored || stored.revision <= message.revision) messages.put({ ...message, chat: change.chat });
  }
  for (const id of change.removed ?? []) messages.delete([change.chat, id]);
  return true;
}

/**
 * The same, in a transaction of its own.
 * @param {Change} change
 */
export function commit(change) {
  return write((stores) => putChange(stores, change));
}

/**
 * @param {Partial<Change>} earlier
 * @param {Change} later
 */
function combined(earlier, later) {
  const messages = [...(earlier.messages ?? []), ...(later.messages ?? [])];
  return {
    chat: later.chat,
    create: earlier.create ?? later.create,
    header: { ...earlier.header, ...later.header },
    choices: { ...earlier.choices, ...later.choices },
    messages: [...new Map(messages.map((message) => [message.id, message])).values()],
    removed: [...(earlier.removed ?? []), ...(later.removed ?? [])],
  };
}

/** @param {Change} change */
async function saveInTurn(change) {
  const whole = combined(failed.get(change.chat) ?? {}, change);
  try {
    const exists = await commit(whole);
    failed.delete(change.chat);
    return exists;
  } catch (error) {
    failed.set(change.chat, whole);
    const cause = isStorageFull(error) ? "its storage is full" : messageOf(error);
    complain(`The browser could not save this chat: ${cause}. Export it, and delete some old chats.`);
    return true;
  } finally {
    unsaved.delete(change);
  }
}

/**
 * Commits a change after this tab's earlier ones. A failure is told to the user, and the chat goes on in memory.
 * @param {Change} change
 */
export function save(change) {
  unsaved.add(change);
  lastSave = lastSave.then(() => saveInTurn(change));
  return lastSave;
}

/**
 * Gives up on what could not be written of a chat that has been deleted.
 * @param {string} chatId
 */
export function dropFailed(chatId) {
  failed.delete(chatId);
}

/** A closing page cannot wait for the database, so it leaves its last changes in local storage. */
export function rescueUnsaved() {
  const changes = [...failed.values(), ...unsaved];
  if (changes.length) writeLocal(RESCUED + newId(), changes);
}

export async function commitRescued() {
  for (const key of localKeys(RESCUED).sort()) {
    for (const change of readLocal(key) ?? []) await commit(change);
    localStorage.removeItem(key);
  }
}
