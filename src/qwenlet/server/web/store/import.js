// Reads exported chats. It only adds: what this browser already has stays as it is.

import { messageOf } from "../errors.js";
import { putChange } from "./changes.js";
import { Chat, newId, ROOT } from "./chat.js";
import { publishImport, storedChat } from "./chats.js";
import { askToPersist, result, write } from "./database.js";
import { KIND } from "./export.js";
import { fromBase64 } from "./files.js";
import { FORMAT } from "./names.js";

/** @import { Change, Message } from "../types.js" */

const MAX_BYTES = 500e6; // a browser's longest string
const STATUSES = ["done", "stopped", "interrupted", "length", "full", "looping", "failed"];

/** @typedef {any} Unchecked What a file holds, which may be any JSON. */

/** @param {unknown} value */
const isText = (value) => typeof value === "string";
/** @param {unknown} value */
const isId = (value) => isText(value) && /^[\w.-]{1,100}$/.test(value);
/** @type {<Fallback>(value: unknown, fallback: Fallback) => string | Fallback} */
const textOr = (value, fallback) => (isText(value) ? value : fallback);
/** @param {unknown} value */
const textsIn = (value) => (Array.isArray(value) ? value.filter(isText) : []);
/** @type {<Fallback>(value: unknown, fallback: Fallback) => number | Fallback} */
const numberOr = (value, fallback) => (Number.isFinite(value) ? Number(value) : fallback);

/**
 * @param {unknown} condition
 * @param {string} fault
 */
function need(condition, fault) {
  if (!condition) throw new Error(fault);
}

/** @param {Unchecked} file */
function checkedAttachment(file) {
  need(isId(file?.id) && isText(file.name), "an attachment has no id or name");
  const kind = ["image", "video"].includes(file.kind) ? file.kind : "file";
  return {
    id: file.id,
    name: file.name,
    kind,
    leftOut: Boolean(file.leftOut),
    tokens: numberOr(file.tokens, undefined),
  };
}

/** @param {Unchecked} source */
function checkedQuote(source) {
  need(isText(source?.quote) && isText(source.name), "a quote has no text or file");
  return {
    number: numberOr(source.number, 1),
    quote: source.quote,
    before: textOr(source.before, ""),
    name: source.name,
    place: textOr(source.place, source.name),
    page: numberOr(source.page, null),
    attachment: textOr(source.attachment, null),
    digest: textOr(source.digest, null),
  };
}

/**
 * @param {Unchecked} source
 * @returns {Message}
 */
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
    continuedBy: source.continuedBy ? textsIn(source.continuedBy) : undefined,
    tokens: numberOr(source.tokens, undefined),
    notices: textsIn(source.notices),
    quotes: Array.isArray(source.quotes) ? source.quotes.map(checkedQuote) : undefined,
    problem: isText(source.problem?.message) ? { message: source.problem.message } : null,
  };
}

/** @param {Unchecked} file */
function checkedFile(file) {
  need(isId(file?.id) && isText(file.data), "a file has no id or data");
  try {
    return { id: file.id, type: textOr(file.type, ""), bytes: fromBase64(file.data) };
  } catch {
    throw new Error("a file's data is not base64");
  }
}

/**
 * The messages that can be reached from the chat's start, each after its parent.
 * @param {Chat} chat
 */
function fromTheTop(chat) {
  const found = [...chat.childrenOf(ROOT)];
  for (const message of found) found.push(...chat.childrenOf(message.id));
  return found;
}

/**
 * @param {Unchecked} source
 * @returns {{ chat: Chat, files: ReturnType<typeof checkedFile>[] }}
 */
function checkedChat(source) {
  need(isId(source?.id) && isText(source.title), "it has no id or title");
  need(Array.isArray(source.messages) && source.messages.length, "it has no messages");
  need(Array.isArray(source.files ?? []), "its files are not a list");
  const choices = Object.fromEntries(Object.entries(source.choices ?? {}).filter(([, id]) => isId(id)));
  const header = { id: source.id, title: source.title, time: numberOr(source.time, 0), choices };
  /** @type {Message[]} */
  const messages = source.messages.map(checkedMessage);
  need(new Set(messages.map((message) => message.id)).size === messages.length, "two messages have one id");
  const chat = new Chat(header, messages);
  need(fromTheTop(chat).length === messages.length, "a message follows one that is missing");
  return { chat, files: (source.files ?? []).map(checkedFile) };
}

/** @param {Blob} blob */
async function checkedChats(blob) {
  need(blob.size <= MAX_BYTES, `It is over ${MAX_BYTES / 1e6} MB. Export the chats one at a time.`);
  /** @type {Unchecked} */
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
  return /** @type {Unchecked[]} */ (archive.chats).map((source, index) => {
    try {
      return checkedChat(source);
    } catch (error) {
      throw new Error(`Chat ${index + 1} is damaged: ${messageOf(error)}. Export it again.`);
    }
  });
}

/**
 * The known message that says the same as an imported one. A cut-off reply with nothing after it says no more.
 * @param {Chat} known
 * @param {Chat} imported
 * @param {Message} message
 */
function counterpart(known, imported, message) {
  const own = known.get(message.id);
  if (!own) return undefined;
  const versions = [own, ...known.versionsOf(own)];
  const same = versions.find((version) => version.content === message.content);
  const isFollowed = imported.childrenOf(message.id).some((child) => !known.get(child.id));
  return same ?? (isFollowed ? undefined : versions.find((version) => version.content.startsWith(message.content)));
}

/**
 * The change that adds what a chat lacks. A reply that went on elsewhere is a new version, with its later turns.
 * @param {Chat} known
 * @param {Chat} imported
 */
function changeFor(known, imported) {
  /** @type {Required<Pick<Change, "chat" | "create" | "messages" | "choices">>} */
  const change = { chat: imported.id, create: imported.header, messages: [], choices: {} };
  const ids = new Map([[ROOT, ROOT]]); // from the file's to this browser's
  for (const message of fromTheTop(imported)) {
    const same = counterpart(known, imported, message);
    const own = known.get(message.id);
    const id = same?.id ?? (own ? newId() : message.id);
    ids.set(message.id, id);
    if (same) continue;
    const parent = own?.parent ?? ids.get(message.parent) ?? ROOT;
    change.messages.push({ ...message, id, parent });
    if (known.isEmpty) continue; // the header has its choices
    const shown = known.shownChild(parent);
    const isChosen = imported.shownChild(message.parent) === message;
    const completesShown = own && shown === own && !known.shownChild(own.id) && message.content.startsWith(own.content);
    if (isChosen && (!shown || completesShown)) change.choices[parent] = id;
    else if (shown) change.choices[parent] ??= shown.id;
  }
  return change;
}

/**
 * Imports all of a file in one transaction, so that a fault or a reload leaves none of it. `onProgress` is told how
 * many chats of how many are done. Says how many chats the file held, and how many brought news.
 * @param {Blob} blob
 * @param {(numDone: number, numChats: number) => void} onProgress
 */
export async function importChats(blob, onProgress) {
  const chats = await checkedChats(blob);
  /** @type {Change[]} */
  const changes = [];
  askToPersist();
  await write(async (stores) => {
    for (const [index, { chat, files }] of chats.entries()) {
      onProgress(index, chats.length);
      for (const file of files) {
        if (!(await result(stores.files.count(file.id)))) stores.files.put(file);
      }
      const change = changeFor((await storedChat(stores, chat.id)) ?? new Chat(), chat);
      if (!change.messages.length) continue;
      await putChange(stores, change);
      changes.push(change);
    }
  });
  publishImport(changes);
  return { numChats: chats.length, numChanged: changes.length };
}
