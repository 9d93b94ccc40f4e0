// Sends each file to the server once, and again only if the server has forgotten it.
import { loadFile, toBase64 } from "../store/files.js";
import { settings } from "../store/settings.js";
import { call, ServerError } from "./api.js";
import { currentModel } from "./models.js";

export const MAX_BYTES = 20e6; // as base64, this still fits the server's limit on a body

const digests = new Map(); // by the file's id

/** The name by which the server knows a file, if it was ever uploaded. */
export function digestOf(file) {
  return digests.get(file.id) ?? file.digest;
}

export function asUploaded(file) {
  return { digest: digestOf(file), name: file.name, kind: file.kind };
}

async function upload(file, signal) {
  const blob = await loadFile(file.id);
  const data = await (blob && toBase64(blob).catch(() => null));
  if (data === null) throw new ServerError("refused", "The browser cannot read it. Attach it again.");
  const { digest } = await call("web/files", { data }, signal);
  digests.set(file.id, digest);
}

export async function ensureUploaded(files, signal) {
  const known = files.map(digestOf).filter(Boolean);
  const { missing } = known.length ? await call("web/files/missing", { digests: known }, signal) : { missing: [] };
  for (const file of files) {
    const digest = digestOf(file);
    if (!digest || missing.includes(digest)) await upload(file, signal);
  }
}

async function read(path, file, signal) {
  await ensureUploaded([file], signal);
  const body = { model: currentModel()?.id, file: asUploaded(file), document_mode: settings.documentMode || null };
  return call(path, body, signal);
}

/** The file's `tokens` and `notices`. It throws if the model cannot take the file. */
export function checkFile(file, signal) {
  return read("web/files/check", file, signal);
}

/** The same, with the `parts` that the model is given. */
export function viewFile(file) {
  return read("web/files/view", file);
}

/** Whether an error from `checkFile` is the file's fault, and not the connection's or the key's. */
export function blamesFile(error) {
  return error.code === "refused" || error.code === "context";
}

/** The server's reason, made to name the file if it does not. */
export function faultOf(file, error) {
  return error.message.includes(file.name) ? error.message : `${file.name}: ${error.message}`;
}
