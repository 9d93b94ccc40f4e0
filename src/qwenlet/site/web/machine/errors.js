/** A failure of the machine. Its message is a sentence for the visitor. */
export class MachineError extends Error {
  /**
   * @param {"memory" | "browser" | "damaged" | "outdated" | "internal"} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.name = "MachineError";
    this.code = code;
  }
}

/** @param {number} size_bytes The weights'. */
export function outOfMemory(size_bytes) {
  const megabytes = Math.ceil(size_bytes / 1e6).toLocaleString("en");
  return new MachineError(
    "memory",
    `The browser has too little memory for this model, which takes ${megabytes} MB, and more as a chat grows. ` +
      "Close other tabs and apps, or use a device with more memory.",
  );
}

/** @param {string} reason */
export function internal(reason) {
  return new MachineError("internal", `The model failed: ${reason}. Reload the page.`);
}
