// The replies being written, by this tab or by another. Each belongs to its chat, whichever chat is shown.
import { emit, on } from "./events.js";
import { complete } from "./server/completion.js";
import { readModels } from "./server/models.js";
import { saveMessage, saveWords } from "./store/chats.js";
import { onTabs, tellTabs } from "./store/tabs.js";

const SAVE_MS = 400;
const ROLL_CALL_MS = 1500;

const jobs = new Map(); // this tab's, by the reply's id
const answered = new Set(); // the replies that another tab has claimed since the last roll call
const watched = new Set();

export function isWriting(chat) {
  return chat.messages.some((message) => message.status === "writing");
}

export function isWritingHere(chatId) {
  return [...jobs.values()].some((job) => job.chat.id === chatId);
}

/** How far the prefill of a reply's prompt is, as `processed` and `total`, and the `stage` of a search. */
export function progressOf(reply) {
  return jobs.get(reply.id)?.progress;
}

function problemFor(error) {
  if (error.name === "AbortError") return null;
  return { message: error.message, code: error.code, file: error.file };
}

function statusAfter(error, reply) {
  if (error.name === "AbortError") return "stopped";
  return reply.content || reply.reasoning ? "interrupted" : "failed";
}

/** Writes a reply until it ends, saving it as it grows. A failure is recorded in the reply. */
export async function writeReply(chat, reply) {
  const job = { chat, reply, controller: new AbortController(), progress: null, timer: null };
  const save = () => {
    job.timer = null;
    saveWords(chat, reply);
  };
  const onChunk = (progress) => {
    job.progress = { ...job.progress, ...progress };
    job.timer ??= setTimeout(save, SAVE_MS);
    emit("words", chat, reply);
  };
  jobs.set(reply.id, job);
  Object.assign(reply, { status: "writing", problem: null, note: "" });
  saveMessage(chat, reply);
  try {
    reply.status = await complete(chat, reply, job.controller.signal, onChunk);
    readModels().catch(() => {}); // the server is there, and may have loaded a model for this reply
  } catch (error) {
    reply.status = statusAfter(error, reply);
    reply.problem = problemFor(error);
  }
  clearTimeout(job.timer);
  if (jobs.delete(reply.id)) await saveMessage(chat, reply);
}

function stopHere(chatId) {
  for (const job of jobs.values()) {
    if (job.chat.id === chatId) job.controller.abort();
  }
}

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

/** Shows a reply as cut off once no tab claims it, as after a crash. If its tab was only slow, it comes back. */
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

function watchOthers(chat) {
  for (const message of chat?.messages ?? []) {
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
