// Reads exported chats. It only adds: what this browser already has stays as it is.
import { commit } from "./changes.js";
import { Chat, ROOT } from "./chat.js";
import { publish, readChat } from "./chats.js";
import { FORMAT } from "./database.js";
import { KIND } from "./export.js";
import { fromBase64, loadFile, saveFile } from "./files.js";

const MAX_BYTES = 500e6; // a browser's longest string
const STATUSES = ["done", "stopped", "interrupted", "length", "full", "looping", "failed"];

const isText = (value) => typeof value === "string";
const isId = (value) => isText(value) && /^[\w.-]{1,100}$/.test(value);
const textOr = (value, fallback) => (isText(value) ? value : fallback);
const numberOr = (value, fallback) => (Number.isFinite(value) ? value : fallback);

function need(condition, fault) {
  if (!condition) throw new Error(fault);
}

function checkedAttachment(file) {
  need(isId(file?.id) && isText(file.name), "an attachment has no id or name");
  const kind = ["image", "video"].includes(file.kind) ? file.kind : "file";
  return { id: file.id, name: file.name, kind, leftOut: Boolean(file.leftOut) };
}

function checkedMessage(source) {
  need(isId(source?.id) && isText(source.parent), "a message has no id or parent");
  need(isText(source.content), "a message has no text");
  need(["user", "assistant"].includes(source.role), "a message is neither the user's nor the assistant's");
  const { id, parent, role, content } = source;
  const message = { id, parent, role, content, time: numberOr(source.time, 0), revision: 0 };
  if (role === "user") {
    need(Array.isArray(source.files ?? []), "a message's files are not a list");
    return { ...message, files: (source.files ?? []).map(checkedAttachment) };
  }
  return {
    ...message,
    reasoning: textOr(source.reasoning, ""),
    status: STATUSES.includes(source.status) ? source.status : "interrupted",
    note: textOr(source.note, ""),
    model: textOr(source.model, undefined),
    tokens: numberOr(source.tokens, undefined),
    notices: Array.isArray(source.notices) ? source.notices.filter(isText) : [],
    problem: isText(source.problem?.message) ? { message: source.problem.message } : null,
  };
}

function checkedFile(file) {
  need(isId(file?.id) && isText(file.data), "a file has no id or data");
  try {
    return { id: file.id, blob: fromBase64(file.data, textOr(file.type, "")) };
  } catch {
    throw new Error("a file's data is not base64");
  }
}

function numReachable(chat) {
  const found = [...chat.childrenOf(ROOT)];
  for (const message of found) found.push(...chat.childrenOf(message.id));
  return found.length;
}

function checkedChat(source) {
  need(isId(source?.id) && isText(source.title), "it has no id or title");
  need(Array.isArray(source.messages) && source.messages.length, "it has no messages");
  need(Array.isArray(source.files ?? []), "its files are not a list");
  const choices = Object.fromEntries(Object.entries(source.choices ?? {}).filter(([, id]) => isId(id)));
  const header = { id: source.id, title: source.title, time: numberOr(source.time, 0), choices };
  const messages = source.messages.map(checkedMessage);
  need(new Set(messages.map((message) => message.id)).size === messages.length, "two messages have one id");
  need(numReachable(new Chat(header, messages)) === messages.length, "a message follows one that is missing");
  return { header, messages, files: (source.files ?? []).map(checkedFile) };
}

async function checkedChats(blob) {
  need(blob.size <= MAX_BYTES, `It is over ${MAX_BYTES / 1e6} MB. Export the chats one at a time.`);
  let archive;
  try {
    archive = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(await blob.arrayBuffer()));
  } catch {
    throw new Error("It is not complete JSON in UTF-8. Choose a file that Export wrote.");
  }
  need(
    archive?.kind === KIND && Array.isArray(archive.chats),
    "It holds no qwenlet chats. Choose a file that Export wrote.",
  );
  need(
    archive.version === FORMAT,
    `It has format ${archive.version}, and this qwenlet reads ${FORMAT}. Update qwenlet.`,
  );
  return archive.chats.map((source, index) => {
    try {
      return checkedChat(source);
    } catch (error) {
      throw new Error(`Chat ${index + 1} is damaged: ${error.message}. Export it again.`);
    }
  });
}

/** The messages that a chat lacks. A reply that was continued elsewhere becomes another version of itself. */
function newsFor(known, messages) {
  const news = [];
  for (const message of messages) {
    const own = known?.get(message.id);
    const version = `${message.id}.${message.content.length}`;
    if (!own) news.push(message);
    else if (!own.content.startsWith(message.content) && !known.get(version)) news.push({ ...message, id: version });
  }
  return news;
}

/** Imports all of a file or, if any of it is damaged, none. Says how many chats it held, and how many brought news. */
export async function importChats(blob) {
  const chats = await checkedChats(blob);
  let numChanged = 0;
  for (const { header, messages, files } of chats) {
    for (const file of files) {
      if (!(await loadFile(file.id))) await saveFile(file.id, file.blob);
    }
    const change = { chat: header.id, create: header, messages: newsFor(await readChat(header.id), messages) };
    if (!change.messages.length) continue;
    await commit(change);
    publish(change);
    numChanged += 1;
  }
  return { numChats: chats.length, numChanged };
}
