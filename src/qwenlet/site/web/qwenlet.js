// Runs the model of a folder that `qwenlet site` wrote, in this browser. types.d.ts has the types of all that is here.
//
//   const model = await (await import("./qwenlet.js")).load("./");
//   const reply = await model.chat("What is the capital of France?");

/** @import { Manifest } from "./chat/types.js" */
/** @import { LoadOptions, Model, Status } from "./types.js" */
import { factsOf, openModel } from "./chat/model.js";
import { QwenletError, refusal } from "./errors.js";
import { download } from "./store/download.js";
import { canRun, hostedVersion, requireRunnable, storedVersion } from "./store/manifest.js";
import { PieceStore, sizeOf } from "./store/pieces.js";

export { QwenletError };

const LOAD_OPTIONS = ["signal", "on_progress", "update", "threads"];

/**
 * Downloads what is not stored yet, and starts the model. If a new version cannot be had, the stored one runs.
 * @param {string | URL} [base] the site's folder, relative to the page; by default that of this script
 * @param {LoadOptions} options
 * @returns {Promise<Model>}
 */
export async function load(base, options = {}) {
  const unknown = Object.keys(options).find((name) => !LOAD_OPTIONS.includes(name));
  if (unknown) throw refusal(`${unknown} is not an option of load. These are: ${LOAD_OPTIONS.join(", ")}.`);
  const threads = options.threads ?? 1;
  if (!Number.isInteger(threads) || threads < 1)
    throw refusal(`threads must be a whole number from 1 up, not ${threads}.`);
  return usingStore(base, (store) => inTurn(store, options, () => loadNewest(store, options)));
}

/**
 * What is stored of the model, and what `load` would download. This downloads only the manifest.
 * @param {string | URL} [base]
 * @returns {Promise<Status>}
 */
export function status(base) {
  return usingStore(base, async (store) => {
    const stored = await storedVersion(store);
    const hosted = await hostedVersion(store.base, stored);
    const newest = stored && !(hosted && canRun(hosted)) ? stored : requireRunnable(hosted);
    const missing = sizeOf(await store.missing(newest));
    const total = sizeOf(newest.files);
    /** @type {Status["state"]} */
    let state = missing < total ? "partial" : "absent";
    if (stored) state = "outdated";
    if (!missing) state = "stored";
    const sizes = { total_bytes: total, missing_bytes: missing, stored_bytes: await store.storedBytes() };
    return { ...factsOf(newest), ...sizes, state, online: Boolean(hosted) };
  });
}

/**
 * Deletes all that is stored of the model, after any download that is under way.
 * @param {string | URL} [base]
 */
export function remove(base) {
  return usingStore(base, (store) => inTurn(store, {}, () => store.clear()));
}

/**
 * @param {PieceStore} store
 * @param {LoadOptions} options
 */
async function loadNewest(store, options) {
  const stored = await storedVersion(store);
  const keepsStored = stored && options.update === false;
  const hosted = keepsStored ? null : await hostedVersion(store.base, stored, options.signal);
  if (stored && (!hosted || hosted.version === stored.version)) return start(store, stored, options);
  try {
    const manifest = requireRunnable(hosted);
    await store.keepOnly([...manifest.files, ...(stored?.files ?? [])]); // not those of an update that was never finished
    const model = await start(store, manifest, options);
    await store.commit(manifest).catch((error) => {
      model.close();
      throw error;
    });
    return model;
  } catch (error) {
    if (!stored || options.signal?.aborted) throw error;
    const model = await start(store, stored, options);
    model.notices.push(`The stored version runs, since the new one could not be loaded. ${explained(error).message}`);
    return model;
  }
}

/**
 * Completes a version in the store, and opens it. A stored piece that proves damaged is fetched again.
 * @param {PieceStore} store
 * @param {Manifest} manifest
 * @param {LoadOptions} options
 */
async function start(store, manifest, options) {
  for (let repairs = 0; ; repairs++) {
    await download(store, manifest, options);
    try {
      return await openModel(store.base, manifest, options);
    } catch (error) {
      if (repairs >= manifest.files.length || !(await store.missing(manifest)).length) throw error;
    }
  }
}

/**
 * Runs some work while no other tab changes or loads the stored model.
 * @template T
 * @param {PieceStore} store
 * @param {LoadOptions} options
 * @param {() => Promise<T>} work
 * @returns {Promise<T>}
 */
async function inTurn(store, { signal, on_progress }, work) {
  const { held = [] } = await navigator.locks.query();
  if (held.some(({ name }) => name === store.name)) on_progress?.({ phase: "waiting", done_bytes: 0, total_bytes: 0 });
  return navigator.locks.request(store.name, { signal }, work);
}

/**
 * Runs some work on a site's store, and explains a browser's refusal to keep one.
 * @template T
 * @param {string | URL | undefined} base
 * @param {(store: PieceStore) => Promise<T>} work
 */
async function usingStore(base, work) {
  if (!isSecureContext || location.protocol === "file:") {
    throw new QwenletError("browser", "A model can run only on a page that comes by HTTPS, or from localhost.");
  }
  if (!("caches" in globalThis && navigator.locks && "any" in AbortSignal)) {
    throw new QwenletError("browser", "This browser is too old to run a model, or keeps no site data. Update it.");
  }
  const url =
    base === undefined ? new URL(".", import.meta.url) : new URL(base, globalThis.document?.baseURI ?? location.href);
  try {
    return await work(new PieceStore(`${url.origin}${url.pathname.replace(/\/?$/, "/")}`));
  } catch (error) {
    throw error instanceof DOMException && !["AbortError", "TimeoutError"].includes(error.name)
      ? explained(error)
      : error;
  }
}

/**
 * Whatever else fails while a model is fetched and opened has its own message, so this comes from the storage.
 * @param {unknown} error
 */
function explained(error) {
  if (error instanceof QwenletError) return error;
  const advice = "Free some space on the device, allow this site to keep data, or leave a private window.";
  return new QwenletError("storage", `The browser cannot store the model (${error}). ${advice}`);
}
