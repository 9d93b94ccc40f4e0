// Reads what was thrown, which may be anything.

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {unknown} error */
export function isAbort(error) {
  return error instanceof Error && error.name === "AbortError";
}

/** @param {unknown} error */
export function isStorageFull(error) {
  return error instanceof Error && error.name === "QuotaExceededError";
}
