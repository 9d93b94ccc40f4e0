// The words for a problem, and the button that gets the user past it.
import { openNewChat } from "../current.js";
import { emit } from "../events.js";
import { NEW_CHAT } from "../store/drafts.js";
import { loadFile } from "../store/files.js";
import { carryOver, retry, setLeftOut } from "../turns.js";
import { button } from "./dom.js";
import { attach } from "./intake.js";
import { openSettings } from "./settings-dialog.js";

/** Opens a new chat, with the message that did not fit as its draft. */
async function askInNewChat(question) {
  carryOver(question.content);
  openNewChat();
  for (const file of question.files ?? []) {
    const blob = file.leftOut ? null : await loadFile(file.id);
    if (blob) attach([new File([blob], file.name, { type: blob.type })], NEW_CHAT);
  }
}

/** The question goes along, unless it had the whole context to itself already. */
export function newChatButton(chat, reply) {
  const wasAlone = chat.historyOf(reply).filter((message) => message.role === "user").length === 1;
  return button("Start a new chat", () => (wasAlone ? openNewChat() : askInNewChat(chat.get(reply.parent))), "primary");
}

export function wordsFor(problem) {
  if (problem.code === "context") return `This chat no longer fits in the model's context. ${problem.message}`;
  if (problem.code === "oversize") return `This message is too long, even for a new chat. ${problem.message}`;
  return problem.message;
}

/** A button, or null if there is no particular remedy. */
export function remedyFor(problem, chat, reply) {
  if (problem.code === "key") return button("Enter the key", () => openSettings("key"), "primary");
  if (problem.code === "context") return newChatButton(chat, reply);
  if (problem.code === "oversize") return button("Shorten it", () => emit("edit", chat.get(reply.parent)), "primary");
  if (!problem.file) return null;
  const leaveOut = () => {
    setLeftOut(chat, problem.file.id, true);
    retry(chat, reply);
  };
  return button("Leave it out and try again", leaveOut, "primary");
}
