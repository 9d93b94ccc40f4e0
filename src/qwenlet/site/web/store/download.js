// Fetches a model's pieces, checks them and stores them. No copy stays in the HTTP cache or the service worker's.

/** @import { Manifest } from "../chat/types.js" */
/** @import { Piece } from "../machine/types.js" */
/** @import { LoadOptions } from "../types.js" */
/** @import { PieceStore } from "./pieces.js" */
import { QwenletError } from "../errors.js";
import { chunksOf, sha256, sizeOf } from "./pieces.js";

const PAUSES_MS = [250, 1000]; // before each further try that follows one with no progress
const STALL_MS = 30_000;

/**
 * Stores the pieces of a version that are not stored yet.
 * @param {PieceStore} store
 * @param {Manifest} manifest
 * @param {LoadOptions} options
 */
export async function download(store, manifest, { signal, on_progress }) {
  const missing = await store.missing(manifest);
  if (!missing.length) return;
  await requireRoom(sizeOf(missing));
  navigator.storage?.persist?.().catch(() => {}); // a browser may ask the visitor, and the download need not wait
  const total = sizeOf(manifest.files);
  let done = total - sizeOf(missing);
  /** @param {number} ofPiece */
  const report = (ofPiece) => on_progress?.({ phase: "downloading", done_bytes: done + ofPiece, total_bytes: total });
  const buffer = new Uint8Array(Math.max(...missing.map(({ size }) => size))); // one for all, which leaves no garbage
  for (const piece of missing) {
    report(0);
    const bytes = buffer.subarray(0, piece.size);
    await new Transfer(new URL(piece.path, store.base), piece, bytes, report).complete(signal);
    await store.write(piece, bytes).catch((error) => {
      throw error.name === "QuotaExceededError" ? noRoom(total - done) : error;
    });
    done += piece.size;
  }
}

/** @param {number} bytes */
async function requireRoom(bytes) {
  const { quota = Infinity, usage = 0 } = (await navigator.storage?.estimate?.()) ?? {};
  if (quota - usage < bytes) throw noRoom(bytes);
}

/** @param {number} bytes */
function noRoom(bytes) {
  const needed = `${Math.ceil(bytes / 1e6).toLocaleString("en")} MB`;
  const advice = "Free some space on the device, or leave a private window, and try again.";
  return new QwenletError("storage", `The model needs ${needed} more storage, which the browser refuses. ${advice}`);
}

/** The download of one piece. After a break it goes on where it was, if the host allows that. */
class Transfer {
  #received = 0;
  #furthest = 0;

  /**
   * @param {URL} url
   * @param {Piece} piece
   * @param {Uint8Array<ArrayBuffer>} bytes to fill
   * @param {(received: number) => unknown} report
   */
  constructor(url, piece, bytes, report) {
    this.url = url;
    this.piece = piece;
    this.bytes = bytes;
    this.report = report;
  }

  /** @param {AbortSignal} [signal] */
  async complete(signal) {
    let failures = 0;
    while (true) {
      const before = this.#furthest;
      try {
        return await this.#try(signal);
      } catch (error) {
        signal?.throwIfAborted();
        if (this.#furthest > before) failures = 0;
        const pause = PAUSES_MS[failures++];
        if (pause === undefined) throw error instanceof QwenletError ? error : brokenOff();
        await new Promise((resolve) => setTimeout(resolve, pause));
      }
    }
  }

  /** @param {AbortSignal} [signal] */
  async #try(signal) {
    signal?.throwIfAborted();
    const connection = new AbortController();
    const hangUp = () => connection.abort();
    signal?.addEventListener("abort", hangUp);
    let timer = setTimeout(hangUp, STALL_MS);
    try {
      const { body, promised } = await this.#open(connection.signal);
      for await (const chunk of chunksOf(body)) {
        clearTimeout(timer);
        timer = setTimeout(hangUp, STALL_MS);
        this.#take(chunk);
      }
      // Firefox may end a body that was cut short with no error.
      if (this.#received < this.piece.size && this.#received !== promised) throw brokenOff();
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", hangUp);
      hangUp();
    }
    if (this.#received < this.piece.size || (await sha256(this.bytes)) !== this.piece.sha256) throw this.#damaged();
  }

  /**
   * Asks for the rest. `promised` is where the host says that the piece ends.
   * @param {AbortSignal} signal
   */
  async #open(signal) {
    if (this.#received === this.piece.size) this.#received = 0; // no range is left to ask for
    const headers = this.#received ? { Range: `bytes=${this.#received}-` } : undefined;
    const response = await fetch(this.url, { cache: "no-store", headers, signal });
    if (response.status !== 206) this.#received = 0;
    const promised = this.#received + Number(response.headers.get("Content-Length") ?? Infinity);
    if (response.ok && response.body) return { body: response.body, promised };
    const advice = "The site may be in the middle of an update. Try again in a while.";
    throw new QwenletError("network", `The host answered ${response.status} for ${this.piece.path}. ${advice}`);
  }

  /** @param {Uint8Array} chunk */
  #take(chunk) {
    if (this.#received + chunk.length > this.piece.size) throw this.#damaged();
    this.bytes.set(chunk, this.#received);
    this.#received += chunk.length;
    this.#furthest = Math.max(this.#furthest, this.#received);
    this.report(this.#furthest);
  }

  #damaged() {
    this.#received = 0;
    const advice = "Try again later. If it stays so, the site's owner must upload the files again.";
    return new QwenletError("damaged", `The host's copy of ${this.piece.path} is damaged. ${advice}`);
  }
}

function brokenOff() {
  return new QwenletError(
    "network",
    "The download broke off. Check the connection and try again: it will go on from here.",
  );
}
