/** @import { ErrorCode } from "./types.js" */

/** Every failure of qwenlet.js. The message names the cause and the fix, in words for a visitor. */
export class QwenletError extends Error {
  /**
   * @param {ErrorCode} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.name = "QwenletError";
    this.code = code;
  }
}

/**
 * The error for messages or options that are wrong.
 * @param {string} message
 */
export function refusal(message) {
  return new QwenletError("request", message);
}

/**
 * The error for a prompt that does not fit.
 * @param {string} size in tokens
 * @param {number} context
 */
export function tooLong(size, context) {
  const limit = `the context holds ${context.toLocaleString("en")} including the reply`;
  return new QwenletError("context", `The prompt has ${size} tokens, and ${limit}. Shorten it, or start a new chat.`);
}
