// The IndexedDB database that holds chats, messages and files.
import { PREFIX } from "./names.js";

/** @import { Stores } from "../types.js" */

/** @type {Promise<IDBDatabase> | null} */
let opening = null;
let hasAskedToPersist = false;

/**
 * @template Value
 * @param {IDBRequest<Value>} request
 * @returns {Promise<Value>}
 */
export function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function open() {
  const request = indexedDB.open(PREFIX, 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("messages", { keyPath: ["chat", "id"] });
    request.result.createObjectStore("files", { keyPath: "id" });
  };
  const database = await result(request);
  database.onclose = () => (opening = null); // as when the user clears the site's data
  return database;
}

/**
 * @template Value
 * @param {IDBTransactionMode} mode
 * @param {(stores: Stores) => Value} work
 */
async function transact(mode, work) {
  opening ??= open();
  const transaction = (await opening).transaction(["chats", "messages", "files"], mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = {
    chats: transaction.objectStore("chats"),
    messages: transaction.objectStore("messages"),
    files: transaction.objectStore("files"),
  };
  try {
    const [value] = await Promise.all([work(stores), committed]);
    return value;
  } catch (error) {
    if (!transaction.error) transaction.abort(); // so that none of the work is kept
    throw error;
  }
}

/**
 * Runs `work` on the stores, and gives its result.
 * @template Value
 * @param {(stores: Stores) => Value} work
 */
export function read(work) {
  return transact("readonly", work);
}

/**
 * The same, as one change that no other tab can come between.
 * @template Value
 * @param {(stores: Stores) => Value} work
 */
export function write(work) {
  return transact("readwrite", work);
}

/** Asks the browser not to clear this site's storage when the disk is short. It may ask the user, or refuse. */
export function askToPersist() {
  if (!hasAskedToPersist) navigator.storage?.persist?.().catch(() => {}); // missing over plain HTTP
  hasAskedToPersist = true;
}

/**
 * The keys of one chat's messages. An array sorts after every string.
 * @param {string} chatId
 */
export function messagesOf(chatId) {
  return IDBKeyRange.bound([chatId], [chatId, []]);
}
