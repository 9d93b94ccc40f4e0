// Writes chats as files: JSON that holds everything and can be imported, or Markdown to read.
import { authorsOf } from "./chat.js";
import { peekChat } from "./chats.js";
import { loadFile, toBase64 } from "./files.js";
import { FORMAT } from "./names.js";

/** @import { Chat } from "./chat.js" */
/** @import { Message } from "../types.js" */

export const KIND = "qwenlet chats";

/** @param {Chat} chat */
async function exportedFiles(chat) {
  const ids = new Set(chat.messages.flatMap((message) => message.files ?? []).map((file) => file.id));
  const files = [];
  for (const id of ids) {
    const blob = await loadFile(id);
    if (blob) files.push({ id, type: blob.type, data: await toBase64(blob) });
  }
  return files;
}

/**
 * Every branch and file of these chats.
 * @param {string[]} ids
 */
export async function asJson(ids) {
  const pieces = []; // a Blob for each chat, since all together may be longer than a string can be
  for (const id of ids) {
    const chat = await peekChat(id);
    if (!chat) continue;
    const record = { ...chat.header, messages: chat.messages, files: await exportedFiles(chat) };
    if (pieces.length) pieces.push(",\n");
    pieces.push(new Blob([JSON.stringify(record)]));
  }
  const start = `{"kind": "${KIND}", "version": ${FORMAT}, "chats": [\n`;
  return new Blob([start, ...pieces, "\n]}\n"], { type: "application/json" });
}

/** @param {Message} message */
function section(message) {
  const paragraphs = [message.role === "user" ? "## You" : `## ${authorsOf(message) || "Assistant"}`];
  for (const file of message.files ?? []) paragraphs.push(`Attached: ${file.name}`);
  if (message.reasoning) paragraphs.push(message.reasoning.trim().replace(/^/gm, "> "));
  if (message.content) paragraphs.push(message.content);
  for (const { number, quote, place } of message.quotes ?? []) {
    paragraphs.push(`${quote.replace(/^/gm, "> ")}\n\n\\[${number}\\] ${place}`);
  }
  if (message.status && message.status !== "done") paragraphs.push("*This answer was not finished.*");
  return paragraphs.join("\n\n");
}

/**
 * The branch that is shown.
 * @param {Chat} chat
 */
export function asMarkdown(chat) {
  const sections = [`# ${chat.header.title}`, ...chat.path().map(section)];
  return new Blob([sections.join("\n\n"), "\n"], { type: "text/markdown" });
}
