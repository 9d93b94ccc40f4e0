// How the parts of the page hear of each other's changes.
//
//   chat      (chat)            its messages, branches or title changed
//   words     (chat, message)   a reply grew
//   deleted   (id)              a chat is gone
//   opened    (chat)            the page shows another chat
//   draft     (key)             a draft was changed from outside its box
//   edit      (message)         a user's message should be opened for editing
//   checked   ()                the server has judged an attached file
//   settings  (names)
//   models    ()                the list of models was read
//   problem   (problem)         something to tell the user, or null to take it back

/** @type {Map<string, ((...details: never[]) => unknown)[]>} */
const listeners = new Map();

/**
 * @param {string} name
 * @param {(...details: never[]) => unknown} listener
 */
export function on(name, listener) {
  if (!listeners.has(name)) listeners.set(name, []);
  listeners.get(name)?.push(listener);
}

/**
 * @param {string} name
 * @param {...unknown} details
 */
export function emit(name, ...details) {
  for (const listener of listeners.get(name) ?? []) listener(.../** @type {never[]} */ (details));
}

/**
 * Tells the user of something that went wrong.
 * @param {string} message
 */
export function complain(message) {
  emit("problem", { message });
}
