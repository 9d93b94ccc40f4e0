// Makes a page in this folder work offline, and lets its model use threads on a host that sets no headers.
//
//   import { install } from "./install.js";
//   await install({ files: ["app.js", "app.css"] }); // first of all: it may reload the page

/** @import { WorkerAnswer, WorkerRequest } from "./page/worker-types.js" */

const FOLDER = new URL(".", import.meta.url).href;
const SCRIPT = `${FOLDER}service-worker.js`;
const RELOADED = `qwenlet-reloaded:${FOLDER}`; // in session storage, so that no fault can reload a page for ever
const PATIENCE_MS = 5000; // a connection that carries nothing must not hold up a page that is stored

/**
 * Starts the folder's service worker, and reloads the page if that did not serve it, or served an older version.
 * Resolves to a notice for the visitor if something is amiss, and else to null. The model runs either way.
 * @param {{ files?: string[] }} options the page's own scripts, styles and pictures, to keep with it
 * @returns {Promise<string | null>}
 */
export async function install({ files = [] } = {}) {
  const addresses = [location.href, ...files].map((file) => new URL(file, document.baseURI).href);
  const outside = addresses.find((address) => !address.startsWith(FOLDER));
  if (outside) throw new Error(`A service worker can serve only what is in ${FOLDER}. Move ${outside} there.`);
  try {
    return await startWorker(addresses);
  } catch (error) {
    const cause = error instanceof Error ? error.message : error;
    return `This page will not work offline, and its model may be slower. ${cause}`;
  }
}

/** @param {string[]} addresses of the page and its files */
async function startWorker(addresses) {
  if (!navigator.serviceWorker) throw new Error("The browser allows it no service worker here.");
  const wasServed = navigator.serviceWorker.controller?.scriptURL === SCRIPT;
  const known = await navigator.serviceWorker.getRegistration(FOLDER);
  const earlier = known?.active?.scriptURL === SCRIPT ? known.active : null;
  const registration = known && earlier ? await updated(known) : await installed();
  const release = registration.waiting && (await ask(registration.waiting, { kind: "take-over" }));
  if (release === "changed") await reload();
  const worker = registration.active;
  if (!worker) throw new Error("Some of its files could not be fetched and stored. Reload it to try again.");
  if (worker.scriptURL !== SCRIPT) throw new Error("Another service worker serves it. Close all of its tabs first.");
  await leaving(worker, ["activating"]);
  const isNewPage = (await ask(worker, { kind: "keep", addresses })) === "changed";
  const wasReloaded = sessionStorage.getItem(RELOADED);
  sessionStorage.removeItem(RELOADED);
  if (worker !== earlier || (!wasReloaded && (!wasServed || isNewPage))) await reload();
  return release === "blocked"
    ? "There is a new version of this page. To get it, close its other tabs and reload."
    : null;
}

/** Registers the worker, and waits until it has stored the site's files, or has failed to. */
async function installed() {
  const registration = await navigator.serviceWorker.register(SCRIPT, { updateViaCache: "none" });
  await leaving(registration.installing ?? registration.waiting, ["parsed", "installing"]);
  if (!registration.active) await leaving(registration.waiting, ["installed"]); // else it waits for another script's
  return registration;
}

/**
 * Gives a new version some time to be found and stored. One that takes longer is there at the next visit.
 * @param {ServiceWorkerRegistration} registration
 */
async function updated(registration) {
  const update = async () => {
    if (!registration.installing) await registration.update();
    await leaving(registration.installing, ["parsed", "installing"]);
  };
  const timeout = new Promise((resolve) => setTimeout(resolve, PATIENCE_MS));
  await Promise.race([update().catch(() => {}), timeout]); // it fails offline
  return registration;
}

/** Never resolves, so that no more of this page runs. */
function reload() {
  sessionStorage.setItem(RELOADED, "yes");
  location.reload();
  return new Promise(() => {});
}

/**
 * Waits until a worker is in none of these states.
 * @param {ServiceWorker | null} worker
 * @param {ServiceWorkerState[]} states
 */
async function leaving(worker, states) {
  while (worker && states.includes(worker.state)) {
    await new Promise((resolve) => worker.addEventListener("statechange", resolve, { once: true }));
  }
}

/**
 * @param {ServiceWorker} worker
 * @param {WorkerRequest} request
 * @returns {Promise<WorkerAnswer>}
 */
function ask(worker, request) {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve, reject) => {
    port1.onmessage = ({ data }) => (data.failure ? reject(new Error(data.failure)) : resolve(data));
    leaving(worker, ["installed", "activating", "activated"]).then(() => resolve("unchanged")); // it was replaced
    worker.postMessage(request, [port2]);
  });
}
