// Finds the versions of a site's model that these scripts can run: the host's, and the one that is stored.

/** @import { Manifest } from "../chat/types.js" */
/** @import { PieceStore } from "./pieces.js" */
import { QwenletError } from "../errors.js";
import { INTERFACE } from "../machine/interface.js";

const FORMAT = 1;
const CHAT_FORMAT = 1; // as in site/chat_settings.py
const PATIENCE_MS = 30_000;
const PATIENCE_WITH_STORED_MS = 5000; // a connection that carries nothing must not hold up a model that is here

/** @param {Manifest} manifest */
export function canRun(manifest) {
  return (
    manifest.format === FORMAT && manifest.chat?.format === CHAT_FORMAT && manifest.machine?.interface === INTERFACE
  );
}

/**
 * The version that is stored whole, if it can run.
 * @param {PieceStore} store
 */
export async function storedVersion(store) {
  const manifest = await store.wholeVersion();
  return manifest && canRun(manifest) ? manifest : null;
}

/**
 * The host's version. Null if the host gives none and `stored` can run instead.
 * @param {string} base
 * @param {Manifest | null} stored
 * @param {AbortSignal} [signal]
 */
export async function hostedVersion(base, stored, signal) {
  const url = `${base}model.json`;
  const timeout = AbortSignal.timeout(stored ? PATIENCE_WITH_STORED_MS : PATIENCE_MS);
  let status = 0;
  try {
    const response = await fetch(url, { cache: "no-store", signal: AbortSignal.any([timeout, signal ?? timeout]) });
    status = response.status;
    /** @type {Manifest} */
    const manifest = await response.json();
    if (response.ok && manifest.format) return manifest;
  } catch {
    signal?.throwIfAborted();
  }
  if (stored) return null;
  if (!status)
    throw new QwenletError("network", "The model is not stored here, and its host cannot be reached. Go online.");
  const advice = "Give the address of the folder that `qwenlet site` wrote.";
  throw new QwenletError("network", `${url} is not a model's manifest (the host answered ${status}). ${advice}`);
}

/**
 * Returns a version, unless it was written for other scripts than these.
 * @param {Manifest | null} manifest
 */
export function requireRunnable(manifest) {
  if (manifest && canRun(manifest)) return manifest;
  throw new QwenletError("outdated", "The site has been updated, and this page is of another version. Reload it.");
}
