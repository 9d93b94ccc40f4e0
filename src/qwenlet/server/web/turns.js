// What the user can do to a conversation. None of it removes a word that was written.
import { complain, emit } from "./events.js";
import { newId, ROOT } from "./store/chat.js";
import { addMessages, saveMessage, withdrawMessage } from "./store/chats.js";
import { draftOf, NEW_CHAT, setDraft } from "./store/drafts.js";
import { isWriting, writeReply } from "./writing.js";

/** @import { Chat } from "./store/chat.js" */
/** @import { AttachedFile, Message } from "./types.js" */

/**
 * @param {string} parent
 * @param {Pick<Message, "role" | "content"> & Partial<Message>} fields
 */
function newMessage(parent, fields) {
  return { id: newId(), parent, time: Date.now(), revision: 0, ...fields };
}

/** @param {string} parent */
function newReply(parent) {
  return newMessage(parent, { role: "assistant", content: "", reasoning: "", status: "writing" });
}

/**
 * @param {Chat} chat
 * @param {Message} reply
 */
function isBlank(chat, reply) {
  return !reply.content && !reply.reasoning && !chat.childrenOf(reply.id).length;
}

/**
 * Puts text in the draft of a new chat, after whatever is there.
 * @param {string} content
 */
export function carryOver(content) {
  setDraft(NEW_CHAT, { text: [draftOf(NEW_CHAT).text, content].filter(Boolean).join("\n\n") });
  emit("draft", NEW_CHAT);
}

/**
 * @param {Chat} chat
 * @param {string} parent
 * @param {string} content
 * @param {AttachedFile[]} files
 */
async function ask(chat, parent, content, files) {
  const question = newMessage(parent, { role: "user", content, files });
  const reply = newReply(question.id);
  emit("problem", null);
  const saving = addMessages(chat, [question, reply]);
  writeReply(chat, reply);
  if (await saving) return;
  carryOver(content);
  complain("That chat was deleted in another tab. The text of your message is here, in a new one.");
}

/**
 * @param {Chat} chat
 * @param {string} content
 * @param {AttachedFile[]} files
 */
export function send(chat, content, files) {
  return ask(chat, chat.path().at(-1)?.id ?? ROOT, content, files);
}

/**
 * Starts a branch with another version of a user's message.
 * @param {Chat} chat
 * @param {Message} message
 * @param {string} content
 * @param {AttachedFile[]} files
 */
export function sendEdited(chat, message, content, files) {
  return ask(chat, message.parent, content, files);
}

/**
 * Starts a branch with another answer. If not a word of it comes, the earlier answer is shown again.
 * @param {Chat} chat
 * @param {Message} earlier
 */
export async function retry(chat, earlier) {
  if (isWriting(chat)) return;
  const reply = newReply(earlier.parent);
  const replaces = isBlank(chat, earlier);
  emit("problem", null);
  addMessages(chat, [reply], replaces ? [earlier.id] : []);
  await writeReply(chat, reply);
  if (replaces || !isBlank(chat, reply)) return;
  withdrawMessage(chat, reply, earlier);
  if (reply.problem) emit("problem", { ...reply.problem, chat, reply: earlier });
}

/**
 * Goes on with an answer from where it was cut off.
 * @param {Chat} chat
 * @param {Message} reply
 */
export function resume(chat, reply) {
  if (isWriting(chat)) return;
  emit("problem", null);
  return writeReply(chat, reply);
}

/**
 * Keeps a file from the model in all later turns, or gives it again. The chat still holds it.
 * @param {Chat} chat
 * @param {string} fileId
 * @param {boolean} leftOut
 */
export function setLeftOut(chat, fileId, leftOut) {
  for (const message of chat.messages) {
    if (!message.files?.some((file) => file.id === fileId)) continue;
    message.files = message.files.map((file) => (file.id === fileId ? { ...file, leftOut } : file));
    saveMessage(chat, message);
  }
}
