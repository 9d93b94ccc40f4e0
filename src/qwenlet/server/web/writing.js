// The replies being written, by this tab or by another. Each belongs to its chat, whichever chat is shown.

import { complete } from "./completion.js";
import { isAbort, messageOf } from "./errors.js";
import { emit, on } from "./events.js";
import { readModels } from "./models.js";
import { ProviderError } from "./provider.js";
import { saveMessage, saveWords } from "./store/chats.js";
import { onTabs, tellTabs } from "./store/tabs.js";

/** @import { Chat } from "./store/chat.js" */
/** @import { Message, Progress } from "./types.js" */

const SAVE_MS = 400;
const ROLL_CALL_MS = 1500;

/**
 * A reply that this tab is writing.
 * @typedef {object} Job
 * @property {Chat} chat
 * @property {Message} reply
 * @property {AbortController} controller
 * @property {Progress} [progress]
 * @property {number} [timer] of its next saving
 */

/** @type {Map<string, Job>} */
const jobs = new Map(); // this tab's, by the reply's id
const answered = new Set(); // the replies that another tab has claimed since the last roll call
const watched = new Set();

/** @param {Chat} chat */
export function isWriting(chat) {
  return chat.messages.some((message) => message.status === "writing");
}

/** @param {string} chatId */
export function isWritingHere(chatId) {
  return [...jobs.values()].some((job) => job.chat.id === chatId);
}

/**
 * What a reply that this tab is writing waits for.
 * @param {Message} reply
 */
export function progressOf(reply) {
  return jobs.get(reply.id)?.progress;
}

/** @param {unknown} error */
function problemFor(error) {
  if (error instanceof ProviderError) return { message: error.message, code: error.code, file: error.file };
  return isAbort(error) ? null : { message: messageOf(error) };
}

/**
 * @param {unknown} error
 * @param {Message} reply
 */
function statusAfter(error, reply) {
  if (isAbort(error)) return "stopped";
  return reply.content || reply.reasoning ? "interrupted" : "failed";
}

/**
 * Writes a reply until it ends, saving it as it grows. A failure is recorded in the reply.
 * @param {Chat} chat
 * @param {Message} reply
 */
export async function writeReply(chat, reply) {
  /** @type {Job} */
  const job = { chat, reply, controller: new AbortController() };
  const save = () => {
    job.timer = undefined;
    saveWords(chat, reply);
  };
  const onChunk = (/** @type {Progress | undefined} */ progress) => {
    job.progress = { ...job.progress, ...progress };
    job.timer ??= setTimeout(save, SAVE_MS);
    emit("words", chat, reply);
  };
  jobs.set(reply.id, job);
  Object.assign(reply, { status: "writing", problem: null, note: "" });
  saveMessage(chat, reply);
  try {
    reply.status = await complete(chat, reply, job.controller.signal, onChunk);
    readModels().catch(() => {}); // the provider is there, and may have loaded a model for this reply
  } catch (error) {
    reply.status = statusAfter(error, reply);
    reply.problem = problemFor(error);
  }
  clearTimeout(job.timer);
  if (jobs.delete(reply.id)) await saveMessage(chat, reply);
}

/** @param {string} chatId */
function stopHere(chatId) {
  for (const job of jobs.values()) {
    if (job.chat.id === chatId) job.controller.abort();
  }
}

/** @param {Chat} chat */
export function stopWriting(chat) {
  stopHere(chat.id);
  tellTabs("stop", chat.id);
}

/** Marks this tab's replies as cut off, since the page is closing. */
export function interruptAll() {
  for (const { chat, reply } of jobs.values()) {
    reply.status = "interrupted";
    saveMessage(chat, reply);
  }
  jobs.clear();
}

/**
 * Shows a reply as cut off once no tab claims it, as after a crash. If its tab was only slow, it comes back.
 * @param {Chat} chat
 * @param {Message} reply
 */
async function watch(chat, reply) {
  watched.add(reply.id);
  while (reply.status === "writing" && !jobs.has(reply.id)) {
    answered.delete(reply.id);
    tellTabs("who-writes", reply.id);
    await new Promise((resolve) => setTimeout(resolve, ROLL_CALL_MS));
    if (reply.status !== "writing" || jobs.has(reply.id) || answered.has(reply.id)) continue;
    reply.status = "interrupted";
    emit("chat", chat);
  }
  watched.delete(reply.id);
}

/** @param {Chat | undefined} chat */
function watchOthers(chat) {
  if (!chat) return;
  for (const message of chat.messages) {
    if (message.status === "writing" && !jobs.has(message.id) && !watched.has(message.id)) watch(chat, message);
  }
}

on("opened", watchOthers);
on("chat", watchOthers);
on("words", (chat, reply) => jobs.has(reply.id) || watchOthers(chat));
on("deleted", stopHere);
onTabs("stop", stopHere);
onTabs("who-writes", (id) => jobs.has(id) && tellTabs("i-write", id));
onTabs("i-write", (id) => answered.add(id));
