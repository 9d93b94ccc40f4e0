// The words for a problem, and the button that gets the user past it.
import { openNewChat } from "../current.js";
import { emit } from "../events.js";
import { NEW_CHAT } from "../store/drafts.js";
import { loadFile } from "../store/files.js";
import { carryOver, retry, setLeftOut } from "../turns.js";
import { button } from "./dom.js";
import { attach } from "./intake.js";
import { openSettings } from "./settings-dialog.js";

/** @import { Chat } from "../store/chat.js" */
/** @import { Message, Problem } from "../types.js" */

/**
 * Opens a new chat, with the message that did not fit as its draft.
 * @param {Message} question
 */
async function askInNewChat(question) {
  carryOver(question.content);
  openNewChat();
  for (const file of question.files ?? []) {
    const blob = file.leftOut ? null : await loadFile(file.id);
    if (blob) attach([new File([blob], file.name, { type: blob.type })], NEW_CHAT);
  }
}

/**
 * The question goes along, unless it had the whole context to itself already.
 * @param {Chat} chat
 * @param {Message} reply
 */
export function newChatButton(chat, reply) {
  const wasAlone = chat.historyOf(reply).filter((message) => message.role === "user").length === 1;
  const question = wasAlone ? undefined : chat.get(reply.parent);
  return button("Start a new chat", () => (question ? askInNewChat(question) : openNewChat()), "primary");
}

/** @param {Problem} problem */
export function wordsFor(problem) {
  if (problem.code === "context") return `This chat no longer fits in the model's context. ${problem.message}`;
  if (problem.code === "oversize") return `This message is too long, even for a new chat. ${problem.message}`;
  return problem.message;
}

/**
 * A button, or null if there is no particular remedy.
 * @param {Problem} problem
 * @param {Chat} [chat]
 * @param {Message} [reply]
 */
export function remedyFor(problem, chat, reply) {
  if (problem.code === "key") return button("Enter the key", () => openSettings("key"), "primary");
  const question = reply && chat?.get(reply.parent);
  if (!chat || !reply || !question) return null;
  if (problem.code === "context") return newChatButton(chat, reply);
  if (problem.code === "oversize") return button("Shorten it", () => emit("edit", question), "primary");
  const { file } = problem;
  if (!file) return null;
  const leaveOut = () => {
    setLeftOut(chat, file.id, true);
    retry(chat, reply);
  };
  return button("Leave it out and try again", leaveOut, "primary");
}
