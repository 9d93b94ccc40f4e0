// Which chat the page shows. Its id is in the address, so reloading, bookmarks and Back work.
import { complain, emit, on } from "./events.js";
import { Chat } from "./store/chat.js";
import { loadChat, showMessage } from "./store/chats.js";

/** @import { Message } from "./types.js" */

export let current = new Chat();
let numOpenings = 0;

function address() {
  return current.isEmpty ? location.pathname : `#${current.id}`;
}

/**
 * @param {Chat} chat
 * @param {Message} [message]
 */
function show(chat, message) {
  numOpenings += 1;
  current = chat;
  if (location.hash.slice(1) !== (chat.isEmpty ? "" : chat.id)) history.pushState(null, "", address());
  emit("opened", chat, message);
}

export function openNewChat() {
  show(new Chat());
}

/**
 * Opens a chat at its end, or at one of its messages.
 * @param {string} id
 * @param {string} [messageId]
 */
export async function openChat(id, messageId) {
  numOpenings += 1;
  const opening = numOpenings;
  const chat = await loadChat(id);
  if (opening !== numOpenings) return; // the user has chosen another meanwhile
  if (!chat) {
    history.replaceState(null, "", location.pathname);
    openNewChat();
    complain("That chat is not saved in this browser.");
    return;
  }
  const message = messageId ? chat.get(messageId) : undefined;
  if (message) showMessage(chat, message);
  show(chat, message);
}

export async function openFromAddress() {
  const id = location.hash.slice(1);
  if (id) await openChat(id);
  else openNewChat();
}

addEventListener("hashchange", openFromAddress);

on("chat", (chat) => {
  if (chat === current && !location.hash) history.replaceState(null, "", address());
});

on("deleted", (id) => {
  if (id !== current.id) return;
  history.replaceState(null, "", location.pathname);
  openNewChat();
});
