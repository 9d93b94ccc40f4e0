// Finds chats by the words in their titles, messages and file names, on every branch.
import { listChats, peekChat } from "./chats.js";

const BEFORE = 20; // characters of an excerpt
const AFTER = 80;

function folded(text) {
  return text
    .normalize("NFD")
    .replace(/[\u0300-\u036f]/g, "")
    .normalize("NFC") // Korean syllables are whole again
    .toLowerCase();
}

function textOf(message) {
  const names = (message.files ?? []).map((file) => file.name);
  return [message.content, ...names].join(" ");
}

/** The words around the first match. Folding changes a text's length, so the place is counted through it. */
function excerpt(message, word) {
  const text = textOf(message).normalize("NFC");
  const characters = [...text];
  let at = 0;
  for (let before = folded(text).indexOf(word); before > 0 && at < characters.length; at++) {
    before -= folded(characters[at]).length;
  }
  const start = Math.max(at - BEFORE, 0);
  const around = characters.slice(start, at + AFTER).join("");
  return (start ? "…" : "") + around.replace(/\s+/g, " ");
}

function matchAmong(messages, header, words) {
  const title = folded(header.title);
  const texts = messages.map((message) => folded(textOf(message)));
  const isFound = (word) => title.includes(word) || texts.some((text) => text.includes(word));
  if (!words.every(isFound)) return null;
  const counts = texts.map((text) => words.filter((word) => text.includes(word)).length);
  const most = counts.reduce((a, b) => Math.max(a, b), 0);
  if (!most) return { header };
  const best = counts.indexOf(most);
  const word = words.find((word) => texts[best].includes(word));
  return { header, messageId: messages[best].id, excerpt: excerpt(messages[best], word) };
}

/** Opening a match shows its branch, so the branch that is shown comes first. */
function matchIn(chat, words) {
  const shown = chat.path();
  return matchAmong(shown, chat.header, words) ?? matchAmong([...shown, ...chat.messages], chat.header, words);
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
