// What has been typed or attached, and not yet sent. Each chat has a draft, and so has each message being edited.
import { emit } from "../events.js";
import { PREFIX } from "./database.js";
import { localKeys, readLocal, writeLocal } from "./local.js";

const START = `${PREFIX}.draft.`;
export const NEW_CHAT = "new";

const drafts = new Map(); // they stay here even if local storage is full

export function draftKey(chat) {
  return chat.isEmpty ? NEW_CHAT : chat.id;
}

export function editKey(chat, message) {
  return `${chat.id}/${message.id}`;
}

export function findDraft(key) {
  return drafts.get(key) ?? readLocal(START + key);
}

export function draftOf(key) {
  return findDraft(key) ?? { text: "", files: [] };
}

export function setDraft(key, changes) {
  const draft = { ...draftOf(key), ...changes };
  drafts.set(key, draft);
  writeLocal(START + key, draft);
}

export function dropDraft(key) {
  drafts.delete(key);
  localStorage.removeItem(START + key);
}

export function dropDraftsOf(chatId) {
  dropDraft(chatId);
  for (const key of localKeys(`${START}${chatId}/`)) dropDraft(key.slice(START.length));
}

addEventListener("storage", (event) => {
  if (!event.key?.startsWith(START)) return;
  const key = event.key.slice(START.length);
  drafts.delete(key);
  emit("draft", key);
});
