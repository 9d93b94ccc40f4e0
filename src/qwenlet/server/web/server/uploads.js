// Sends each file to the server once, and again only if the server has forgotten it.

import { ProviderError } from "../provider.js";
import { loadFile, toBase64 } from "../store/files.js";
import { call } from "./api.js";

/** @import { AttachedFile } from "../types.js" */

/** @type {Map<string, string>} */
const digests = new Map(); // by the file's id

/**
 * The name by which the server knows a file, if it was ever uploaded.
 * @param {AttachedFile} file
 */
export function digestOf(file) {
  return digests.get(file.id) ?? file.digest;
}

/** @param {AttachedFile} file */
export function asUploaded(file) {
  return { digest: digestOf(file), name: file.name, kind: file.kind };
}

/**
 * @param {AttachedFile} file
 * @param {AbortSignal} [signal]
 */
async function upload(file, signal) {
  const blob = await loadFile(file.id);
  const data = await (blob && toBase64(blob).catch(() => null));
  if (data === null) throw new ProviderError("refused", "The browser cannot read it. Attach it again.");
  const { digest } = await call("web/files", { data }, signal);
  digests.set(file.id, digest);
}

/**
 * @param {AttachedFile[]} files
 * @param {AbortSignal} [signal]
 */
export async function ensureUploaded(files, signal) {
  const known = files.map(digestOf).filter(Boolean);
  const { missing } = known.length ? await call("web/files/missing", { digests: known }, signal) : { missing: [] };
  for (const file of files) {
    const digest = digestOf(file);
    if (!digest || missing.includes(digest)) await upload(file, signal);
  }
}
