// The bytes of attached files. A message holds only each file's id, name and kind.
import { newId } from "./chat.js";
import { read, result, write } from "./database.js";

/** @type {Map<string, Blob>} */
const unsaved = new Map(); // by id, until the database has them

/** @param {File} blob */
function kindOf(blob) {
  if (/\.hei[cf]$/i.test(blob.name)) return "image";
  if (/\.(svg|m?ts)$/i.test(blob.name)) return "file"; // text, though systems call them a picture and a video
  return blob.type.match(/^(image|video)\//)?.[1] ?? "file";
}

/**
 * How a message refers to a file that is about to be saved.
 * @param {File} blob
 */
export function describeFile(blob) {
  return { id: newId(), name: blob.name, kind: kindOf(blob) };
}

/**
 * @param {string} id
 * @param {Blob} blob
 */
export async function saveFile(id, blob) {
  unsaved.set(id, blob);
  const bytes = await blob.arrayBuffer(); // Safari's private windows cannot store a Blob
  if (!unsaved.has(id)) return; // it was removed meanwhile
  await write(({ files }) => files.put({ id, type: blob.type, bytes }));
  unsaved.delete(id);
}

/**
 * The file as a Blob, or null if this browser does not have it.
 * @param {string} id
 */
export async function loadFile(id) {
  const held = unsaved.get(id);
  if (held) return held;
  const record = await read(({ files }) => result(files.get(id)));
  return record ? new Blob([record.bytes], { type: record.type }) : null;
}

/** @param {string} id */
export function deleteFile(id) {
  unsaved.delete(id);
  return write(({ files }) => files.delete(id));
}

/**
 * @param {Blob} blob
 * @returns {Promise<string>}
 */
export function toBase64(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result).split("base64,")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** @param {string} encoded */
export function fromBase64(encoded) {
  const binary = atob(encoded);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return bytes.buffer;
}
