import { QwenletError } from "../errors.js";

/** @param {number} size_bytes The weights'. */
export function outOfMemory(size_bytes) {
  const megabytes = Math.ceil(size_bytes / 1e6).toLocaleString("en");
  return new QwenletError(
    "memory",
    `The browser has too little memory for this model, which takes ${megabytes} MB, and more as a chat grows. ` +
      "Close other tabs and apps, or use a device with more memory.",
  );
}

/** @param {string} reason */
export function internal(reason) {
  return new QwenletError("internal", `The model failed: ${reason}. Reload the page.`);
}
