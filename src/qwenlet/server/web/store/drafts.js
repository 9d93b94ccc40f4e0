// What has been typed or attached, and not yet sent. Each chat has a draft, and so has each message being edited.
// The draft of a new chat belongs to one tab, and passes to the next tab that opens after its own has closed.
import { emit } from "../events.js";
import { newId } from "./chat.js";
import { localKeys, readLocal, writeLocal } from "./local.js";
import { PREFIX } from "./names.js";
import { onTabs, tellTabs } from "./tabs.js";

/** @import { Chat } from "./chat.js" */
/** @import { Draft, Message } from "../types.js" */

const START = `${PREFIX}.draft.`;
const LAST_KEY = `${PREFIX}.new-chat`; // in session storage, so that a reloaded tab finds its own draft
const ROLL_CALL_MS = 500;
export const NEW_CHAT = `new.${newId()}`;

/** @type {Map<string, Draft>} */
const drafts = new Map(); // they stay here even if local storage is full

/** @param {Chat} chat */
export function draftKey(chat) {
  return chat.isEmpty ? NEW_CHAT : chat.id;
}

/**
 * @param {Chat} chat
 * @param {Message} message
 */
export function editKey(chat, message) {
  return `${chat.id}/${message.id}`;
}

/**
 * @param {string} key
 * @returns {Draft | null}
 */
export function findDraft(key) {
  return drafts.get(key) ?? readLocal(START + key);
}

/** @param {string} key */
export function draftOf(key) {
  return findDraft(key) ?? { text: "", files: [] };
}

/**
 * @param {string} key
 * @param {Partial<Draft>} changes
 */
export function setDraft(key, changes) {
  const draft = { ...draftOf(key), ...changes };
  drafts.set(key, draft);
  if (key === NEW_CHAT && !draft.text && !draft.files.length) localStorage.removeItem(START + key);
  else writeLocal(START + key, draft);
}

/** @param {string} key */
export function dropDraft(key) {
  drafts.delete(key);
  localStorage.removeItem(START + key);
}

/** @param {string} chatId */
function keysOf(chatId) {
  return [chatId, ...localKeys(`${START}${chatId}/`).map((key) => key.slice(START.length))];
}

/**
 * A chat's draft, and those of its messages.
 * @param {string} chatId
 */
export function draftsOf(chatId) {
  return keysOf(chatId).map(draftOf);
}

/** @param {string} chatId */
export function dropDraftsOf(chatId) {
  keysOf(chatId).forEach(dropDraft);
}

/**
 * Those of some drafts that no open tab claims.
 * @param {string[]} keys
 * @returns {Promise<string[]>}
 */
function unclaimed(keys) {
  const left = new Set(keys);
  return new Promise((resolve) => {
    onTabs("my-draft", (key) => left.delete(key) && !left.size && resolve([]));
    tellTabs("whose-drafts", null);
    setTimeout(() => resolve([...left]), ROLL_CALL_MS);
  });
}

/** Takes over the draft of a new chat that this tab had before a reload, or else the latest of a closed tab. */
export async function adoptDraft() {
  const own = sessionStorage.getItem(LAST_KEY);
  const stored = localKeys(START).map((key) => key.slice(START.length));
  const keys = stored.filter((key) => /^new(\.|$)/.test(key)).sort();
  const free = keys.length ? await unclaimed(keys) : [];
  const key = own && free.includes(own) ? own : free.at(-1);
  if (key && findDraft(key)) {
    setDraft(NEW_CHAT, draftOf(key));
    dropDraft(key);
  }
  sessionStorage.setItem(LAST_KEY, NEW_CHAT);
}

onTabs("whose-drafts", () => tellTabs("my-draft", NEW_CHAT));

addEventListener("storage", (event) => {
  if (!event.key?.startsWith(START)) return;
  const key = event.key.slice(START.length);
  if (key === NEW_CHAT) {
    setDraft(key, {}); // this tab slept through a roll call, and keeps its draft all the same
    return;
  }
  drafts.delete(key);
  emit("draft", key);
});
