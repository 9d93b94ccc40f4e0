// Finds chats by the words in their titles, messages and file names, on every branch.
import { listChats, peekChat } from "./chats.js";

/** @import { Chat } from "./chat.js" */
/** @import { Header, Match, Message } from "../types.js" */

const BEFORE = 20; // characters of an excerpt
const AFTER = 80;

/** @param {string} text */
function folded(text) {
  return text
    .normalize("NFD")
    .replace(/[\u0300-\u036f]/g, "")
    .normalize("NFC") // Korean syllables are whole again
    .toLowerCase();
}

/** @param {Message} message */
function textOf(message) {
  const names = (message.files ?? []).map((file) => file.name);
  return [message.content, ...names].join(" ");
}

/**
 * The words around the first match. Folding changes a text's length, so the place is counted through it.
 * @param {Message} message
 * @param {string} word
 */
function excerpt(message, word) {
  const text = textOf(message).normalize("NFC");
  const characters = [...text];
  let at = 0;
  for (let before = folded(text).indexOf(word); before > 0 && at < characters.length; at++) {
    before -= folded(characters[at] ?? "").length;
  }
  const start = Math.max(at - BEFORE, 0);
  const around = characters.slice(start, at + AFTER).join("");
  return (start ? "…" : "") + around.replace(/\s+/g, " ");
}

/**
 * @param {Message[]} messages
 * @param {Header} header
 * @param {string[]} words
 */
function matchAmong(messages, header, words) {
  const title = folded(header.title);
  const texts = messages.map((message) => folded(textOf(message)));
  const isFound = (/** @type {string} */ word) => title.includes(word) || texts.some((text) => text.includes(word));
  if (!words.every(isFound)) return null;
  const counts = texts.map((text) => words.filter((word) => text.includes(word)).length);
  const most = counts.reduce((a, b) => Math.max(a, b), 0);
  const best = counts.indexOf(most);
  const message = messages[best];
  const word = words.find((word) => texts[best]?.includes(word));
  return message && word ? { header, messageId: message.id, excerpt: excerpt(message, word) } : { header };
}

/**
 * Opening a match shows its branch, so the branch that is shown comes first.
 * @param {Chat} chat
 * @param {string[]} words
 */
function matchIn(chat, words) {
  const shown = chat.path();
  return matchAmong(shown, chat.header, words) ?? matchAmong([...shown, ...chat.messages], chat.header, words);
}

/**
 * The chats that hold every word, newest first, each with its best message. No words match every chat.
 * @param {string} query
 * @returns {Promise<Match[]>}
 */
export async function searchChats(query) {
  const words = folded(query).split(/\s+/).filter(Boolean);
  const headers = await listChats();
  if (!words.length) return headers.map((header) => ({ header }));
  const matches = [];
  for (const header of headers) {
    const chat = await peekChat(header.id);
    const match = chat && matchIn(chat, words);
    if (match) matches.push(match);
  }
  return matches;
}
