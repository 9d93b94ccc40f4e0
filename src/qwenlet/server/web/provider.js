// What runs the models for the chat: the server, or on a site the browser itself. types.d.ts has the interface.

import { messageOf } from "./errors.js";

/** @import { AttachedFile, Provider } from "./types.js" */

/** @type {Provider} */
export let provider;

/** @param {Provider} chosen */
export function setProvider(chosen) {
  provider = chosen;
}

/** `code` is unreachable, key, context, oversize, forgotten or refused, or is "failed" if the request was not at fault. */
export class ProviderError extends Error {
  /**
   * @param {string} code
   * @param {string} message
   * @param {AttachedFile} [file] that caused it
   */
  constructor(code, message, file) {
    super(message);
    this.code = code;
    this.file = file;
  }
}

/** @param {unknown} error */
export function codeOf(error) {
  return error instanceof ProviderError ? error.code : undefined;
}

/**
 * Whether an error from `checkFile` is the file's fault, and not the connection's or the key's.
 * @param {unknown} error
 */
export function blamesFile(error) {
  return codeOf(error) === "refused" || codeOf(error) === "context";
}

/**
 * The reason of a refusal, made to name the file if it does not.
 * @param {AttachedFile} file
 * @param {unknown} error
 */
export function faultOf(file, error) {
  const message = messageOf(error);
  return message.includes(file.name) ? message : `${file.name}: ${message}`;
}
