// Decides what a question is answered from: the served folder, a search of the chat's files, or neither.

import { call } from "../server/api.js";
import { settings } from "../store/settings.js";

/** @import { AttachedFile } from "../types.js" */
/** @import { Folder } from "./types.js" */

const MOST_SHARE = 0.9; // of the context, that files may take; the rest is for the question and its answer

/** Returns the served folder, or null if the server has none. */
export async function readFolder() {
  return /** @type {{ folder: Folder | null }} */ (await call("web/documents")).folder;
}

export function wantsFolder() {
  return settings.documents !== "off";
}

/**
 * Whether a chat's files are too long for the context, and can be searched instead.
 * @param {AttachedFile[]} files
 * @param {number | undefined} context
 */
export function areTooLong(files, context) {
  const documents = files.filter((file) => file.kind === "file");
  const numTokens = documents.reduce((sum, file) => sum + (file.tokens ?? 0), 0);
  return context !== undefined && numTokens > MOST_SHARE * context;
}

/**
 * A chat with files is about those, and not about the folder.
 * @param {AttachedFile[]} files
 * @param {number | undefined} context
 */
export async function searchFor(files, context) {
  if (files.length) return areTooLong(files, context) ? "files" : null;
  return wantsFolder() && (await readFolder()) ? "folder" : null;
}
