// Finds chats by the words in their titles, messages and file names, on every branch.
import { listChats, peekChat } from "./chats.js";

const BEFORE = 20; // characters of an excerpt
const AFTER = 80;

function folded(text) {
  return text
    .normalize("NFD")
    .replace(/[\u0300-\u036f]/g, "")
    .toLowerCase();
}

function textOf(message) {
  const names = (message.files ?? []).map((file) => file.name);
  return [message.content, ...names].join(" ");
}

function excerpt(message, word) {
  const text = textOf(message);
  const at = folded(text).indexOf(word);
  const start = Math.max(at - BEFORE, 0);
  return (start ? "…" : "") + text.slice(start, at + AFTER).replace(/\s+/g, " ");
}

function matchIn(chat, words) {
  const title = folded(chat.header.title);
  const texts = chat.messages.map((message) => folded(textOf(message)));
  const isFound = (word) => title.includes(word) || texts.some((text) => text.includes(word));
  if (!words.every(isFound)) return null;
  const counts = texts.map((text) => words.filter((word) => text.includes(word)).length);
  const most = counts.reduce((a, b) => Math.max(a, b), 0);
  if (!most) return { header: chat.header };
  const best = counts.indexOf(most);
  const message = chat.messages[best];
  const word = words.find((word) => texts[best].includes(word));
  return { header: chat.header, messageId: message.id, excerpt: excerpt(message, word) };
}

/** The chats that hold every word, newest first, each with its best message. No words match every chat. */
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
