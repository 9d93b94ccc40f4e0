// What a browser keeps of a site's model: its pieces, under their hashes, and the manifest of the version that last ran.
// It is one cache of the Cache Storage, which the service worker leaves alone.

/** @import { Manifest } from "../chat/types.js" */
/** @import { Piece } from "../machine/types.js" */
import { QwenletError } from "../errors.js";

const CHUNK_BYTES = 1 << 20;

/** @param {BufferSource} bytes */
export async function sha256(bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** @param {Piece[]} pieces */
export function sizeOf(pieces) {
  return pieces.reduce((sum, piece) => sum + piece.size, 0);
}

/**
 * Yields a body's bytes, each chunk in the memory of the one before if the browser can do that. Chromium may collect no
 * garbage until a whole model has passed, so fresh chunks would double the memory that it takes.
 * @param {ReadableStream<Uint8Array>} body
 * @returns {AsyncGenerator<Uint8Array>}
 */
export async function* chunksOf(body) {
  let reader;
  try {
    reader = body.getReader({ mode: "byob" });
  } catch {
    const plain = body.getReader();
    for (let chunk = await plain.read(); !chunk.done; chunk = await plain.read()) yield chunk.value;
    return;
  }
  let chunk = await reader.read(new Uint8Array(CHUNK_BYTES));
  while (!chunk.done) {
    yield chunk.value;
    chunk = await reader.read(new Uint8Array(chunk.value.buffer));
  }
}

/**
 * Returns the part of the buffer that a body fills.
 * @param {Uint8Array<ArrayBuffer>} buffer
 * @param {ReadableStream<Uint8Array>} body
 */
async function readInto(buffer, body) {
  let length = 0;
  for await (const chunk of chunksOf(body)) {
    buffer.set(chunk, length);
    length += chunk.length;
  }
  return buffer.subarray(0, length);
}

export class PieceStore {
  /** @param {string} base the address of the site's folder */
  constructor(base) {
    this.base = base;
    this.name = `qwenlet-model:${base}`;
  }

  /** The manifest of the version that last ran, if all its pieces are still here. */
  async wholeVersion() {
    const response = await caches.match(`${this.base}stored-manifest`, { cacheName: this.name });
    /** @type {Manifest | null} */
    const manifest = (await response?.json().catch(() => null)) ?? null;
    return manifest && !(await this.missing(manifest)).length ? manifest : null;
  }

  /**
   * Makes a version the one that runs offline, and only then drops the one before it.
   * @param {Manifest} manifest
   */
  async commit(manifest) {
    const cache = await caches.open(this.name);
    await cache.put(`${this.base}stored-manifest`, new Response(JSON.stringify(manifest)));
    await this.keepOnly(manifest.files);
  }

  /** @param {Manifest} manifest */
  async missing(manifest) {
    const stored = new Set(await this.#keys());
    return manifest.files.filter((piece) => !stored.has(this.#keyOf(piece)));
  }

  async storedBytes() {
    return (await this.#keys()).reduce((sum, key) => sum + Number(key.split("-").at(-1)), 0);
  }

  /** @param {Piece[]} pieces */
  async keepOnly(pieces) {
    const kept = new Set(pieces.map((piece) => this.#keyOf(piece)));
    const cache = await caches.open(this.name);
    for (const key of await this.#keys()) if (!kept.has(key)) await cache.delete(key);
  }

  /**
   * @param {Piece} piece
   * @param {Uint8Array<ArrayBuffer>} bytes which have been checked
   */
  async write(piece, bytes) {
    const cache = await caches.open(this.name);
    // Given the bytes themselves, a response would keep a copy until it is collected.
    const body = new ReadableStream({
      start(controller) {
        controller.enqueue(bytes);
        controller.close();
      },
    });
    await cache.put(this.#keyOf(piece), new Response(body));
  }

  /**
   * A piece's bytes. One that has changed since it was stored is dropped, so that the next load fetches it again.
   * @param {Piece} piece
   * @param {Uint8Array<ArrayBuffer>} [buffer] which gets them
   */
  async read(piece, buffer = new Uint8Array(piece.size)) {
    const response = await caches.match(this.#keyOf(piece), { cacheName: this.name });
    const bytes = response?.body && (await readInto(buffer, response.body).catch(() => null));
    if (bytes && (await sha256(bytes)) === piece.sha256) return bytes;
    if (response) await (await caches.open(this.name)).delete(this.#keyOf(piece));
    const cause = response ? "is damaged" : "has been deleted or replaced by a newer version";
    throw new QwenletError("damaged", `A stored part of the model ${cause}. Reload the page to load the model again.`);
  }

  async clear() {
    await caches.delete(this.name);
  }

  /** @param {Piece} piece */
  #keyOf(piece) {
    return `${this.base}stored/${piece.sha256}-${piece.size}`;
  }

  async #keys() {
    if (!(await caches.has(this.name))) return [];
    const requests = await (await caches.open(this.name)).keys();
    return requests.map(({ url }) => url).filter((url) => url.startsWith(`${this.base}stored/`));
  }
}
