// The saved chats, kept the same in the database, in this tab and in the others.
import { emit } from "../events.js";
import { changedHeader, dropFailed, save } from "./changes.js";
import { Chat, titleFor } from "./chat.js";
import { askToPersist, messagesOf, read, result, write } from "./database.js";
import { draftsOf, dropDraftsOf } from "./drafts.js";
import { onTabs, tellTabs } from "./tabs.js";

/** @import { Change, Header, Message, Stores } from "../types.js" */

/** @type {Map<string, Chat>} */
const loaded = new Map(); // one Chat for each id, so a reply goes on while another chat is shown

/** The headers of all chats, newest first. */
export async function listChats() {
  /** @type {Header[]} */
  const stored = await read(({ chats }) => result(chats.getAll())).catch(() => []);
  const headers = new Map(stored.map((header) => [header.id, header]));
  for (const chat of loaded.values()) headers.set(chat.id, chat.header); // also those that could not be saved
  return [...headers.values()].sort((a, b) => b.time - a.time);
}

/**
 * A chat as it is in the stores of a transaction, or null.
 * @param {Stores} stores
 * @param {string} id
 */
export async function storedChat({ chats, messages }, id) {
  const header = await result(chats.get(id));
  return header ? new Chat(header, await result(messages.getAll(messagesOf(id)))) : null;
}

/**
 * The chat as this tab has it, which may be ahead of the database. It is not kept in memory for this.
 * @param {string} id
 */
export async function peekChat(id) {
  return loaded.get(id) ?? read((stores) => storedChat(stores, id));
}

/** @param {string} id */
export async function loadChat(id) {
  const chat = await peekChat(id);
  if (chat && !loaded.has(id)) loaded.set(id, chat);
  return loaded.get(id) ?? null;
}

/**
 * @param {Chat} chat
 * @param {Omit<Change, "chat">} change
 */
function applyTo(chat, change) {
  chat.header = changedHeader(chat.header, change);
  for (const message of change.messages ?? []) chat.put(message);
  for (const id of change.removed ?? []) chat.remove(id);
}

/**
 * Announces a change that has been made in memory.
 * @param {Chat | undefined} chat
 * @param {Change} change
 */
function announce(chat, change) {
  const grown = change.onlyWords && chat?.get(change.messages?.[0]?.id ?? "");
  if (chat && grown) emit("words", chat, grown);
  if (!change.onlyWords) emit("chat", chat);
}

/**
 * Makes a change here at once, then saves it. Says whether the chat still exists.
 * @param {Chat} chat
 * @param {Omit<Change, "chat">} fields
 */
async function changeChat(chat, fields) {
  for (const message of fields.messages ?? []) message.revision = (message.revision ?? 0) + 1;
  applyTo(chat, fields);
  const change = structuredClone({ chat: chat.id, ...fields });
  const saving = save(change);
  announce(chat, change);
  const exists = await saving;
  if (exists) tellTabs("change", change);
  else forget(chat.id);
  return exists;
}

/** @param {Message[]} messages */
function choicesFor(messages) {
  return Object.fromEntries(messages.map((message) => [message.parent, message.id]));
}

/**
 * Adds messages and shows them. The first message creates its chat.
 * @param {Chat} chat
 * @param {Message[]} messages
 * @param {string[]} removed
 */
export function addMessages(chat, messages, removed = []) {
  /** @type {Omit<Change, "chat">} */
  const fields = { messages, removed, choices: choicesFor(messages), header: { time: Date.now() } };
  askToPersist();
  if (chat.isEmpty && messages[0]) {
    chat.header.title = titleFor(messages[0]);
    fields.create = chat.header;
    loaded.set(chat.id, chat);
  }
  return changeChat(chat, fields);
}

/**
 * @param {Chat} chat
 * @param {Message} message
 */
export function saveMessage(chat, message) {
  return changeChat(chat, { messages: [message] });
}

/**
 * Saves a reply that has only grown.
 * @param {Chat} chat
 * @param {Message} message
 */
export function saveWords(chat, message) {
  return changeChat(chat, { messages: [message], onlyWords: true });
}

/**
 * Removes a message, and shows another version in its place.
 * @param {Chat} chat
 * @param {Message} message
 * @param {Message} shown
 */
export function withdrawMessage(chat, message, shown) {
  return changeChat(chat, { removed: [message.id], choices: choicesFor([shown]) });
}

/**
 * Shows the branch that holds a message.
 * @param {Chat} chat
 * @param {Message} message
 */
export function showMessage(chat, message) {
  return changeChat(chat, { choices: choicesFor(chat.pathTo(message)) });
}

/**
 * @param {Chat} chat
 * @param {string} title
 */
export function renameChat(chat, title) {
  return changeChat(chat, { header: { title } });
}

/** @param {string} id */
export async function deleteChat(id) {
  await write(async ({ chats, messages, files }) => {
    const stored = await result(messages.getAll(messagesOf(id)));
    for (const holder of [...stored, ...draftsOf(id)]) {
      for (const file of holder.files ?? []) files.delete(file.id);
    }
    messages.delete(messagesOf(id));
    chats.delete(id);
  });
  dropDraftsOf(id);
  forget(id);
  tellTabs("deleted", id);
}

/** @param {string} id */
function forget(id) {
  loaded.delete(id);
  dropFailed(id);
  emit("deleted", id);
}

/**
 * Takes in a change that has been committed by an import or by another tab.
 * @param {Change} change
 */
function receive(change) {
  const chat = loaded.get(change.chat);
  if (chat) {
    /** @type {(message: Message) => boolean} */
    const isNews = (message) => message.revision > (chat.get(message.id)?.revision ?? -1);
    applyTo(chat, { ...change, messages: change.messages?.filter(isNews) });
  }
  announce(chat, change);
}

/** @param {Change[]} changes */
export function publishImport(changes) {
  changes.forEach(receive);
  tellTabs("imported", changes);
}

onTabs("change", receive);
onTabs("imported", (changes) => changes.forEach(receive));
onTabs("deleted", forget);
