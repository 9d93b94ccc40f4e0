// Keeps one version of a site's scripts for use offline, and adds the headers that allow threads.
// site/page.py puts it at the top of the site, after the constant RELEASE. qwenlet.js stores the model by itself.
//
// A new worker starts only once every tab has closed: after skipWaiting, Chromium may keep a page waiting for minutes.
// So every worker serves the oldest release that is stored, and a new release takes over by dropping those before it.
//
// Other pages in the folder are left as they are, unless they call install.js: the headers would block what they load
// from other origins.

/** @import { WorkerAnswer, WorkerRequest } from "./worker-types.js" */

const worker = /** @type {ServiceWorkerGlobalScope} */ (/** @type {unknown} */ (self));
const FOLDER = worker.registration.scope;
const RELEASES = `qwenlet-release:${FOLDER} `;
const THIS_RELEASE = RELEASES + RELEASE.version;
const OTHER_PAGES = `qwenlet-pages:${FOLDER}`;
const PATIENCE_MS = 3000;
const ISOLATION = { "Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp" };

/** @param {string} url */
function withoutQuery(url) {
  return url.replace(/[?#].*/, "");
}

/** @param {string} address in the folder */
function pathOf(address) {
  return withoutQuery(address).slice(FOLDER.length) || "index.html";
}

/** @param {string} address in the folder */
function isReleased(address) {
  return Object.hasOwn(RELEASE.files, pathOf(address));
}

/** The names of the releases' caches, oldest first. One that is later than this release is being installed. */
async function storedReleases() {
  return (await caches.keys()).filter((name) => name.startsWith(RELEASES));
}

/** @param {Response} response */
function isolated(response) {
  const headers = new Headers(response.headers);
  for (const [name, value] of Object.entries(ISOLATION)) headers.set(name, value);
  return new Response(response.body, { headers });
}

/**
 * A file of this release. One that is not stored is fetched, and refused if it is of another version.
 * @param {string} path
 */
async function releasedFile(path) {
  const cache = await caches.open(THIS_RELEASE);
  const stored = await cache.match(FOLDER + path, { ignoreVary: true });
  if (stored) return stored;
  const response = await fetch(FOLDER + path, { cache: "no-cache", integrity: RELEASE.files[path] });
  if (!response.ok) throw new Error(`The host answered ${response.status} for ${path}.`);
  await cache.put(FOLDER + path, response.clone());
  return response;
}

/**
 * Fetches a file of another page, and keeps a copy.
 * @param {Request | string} request
 * @param {string} address
 */
async function fetchAndKeep(request, address) {
  const response = await fetch(request);
  if (response.status !== 200) return response;
  await (await caches.open(OTHER_PAGES)).put(address, response.clone());
  return isolated(response);
}

/** @param {string} address */
function keptCopy(address) {
  return caches.match(address, { cacheName: OTHER_PAGES, ignoreVary: true });
}

/**
 * The host's answer. What a page asked to keep comes from its copy if the host is away, slow or failing.
 * @param {Request} request
 */
async function otherFile(request) {
  const address = withoutQuery(request.url);
  const copy = await keptCopy(address);
  if (!copy) return fetch(request);
  /** @type {Promise<null>} */
  const timeout = new Promise((resolve) => setTimeout(resolve, PATIENCE_MS, null));
  const response = await Promise.race([fetchAndKeep(request, address).catch(() => null), timeout]);
  return response && response.status < 500 ? response : isolated(copy);
}

/**
 * @param {Request} request
 * @returns {Promise<Response>}
 */
async function respond(request) {
  const path = pathOf(request.url);
  const [cacheName = THIS_RELEASE] = await storedReleases();
  const stored = await caches.match(FOLDER + path, { cacheName, ignoreVary: true });
  if (stored) return isolated(stored);
  const [oldest = THIS_RELEASE] = await storedReleases();
  if (oldest !== cacheName) return respond(request); // it was dropped meanwhile, and must not be made again
  return isReleased(request.url) ? isolated(await releasedFile(path)) : otherFile(request);
}

/**
 * Keeps a page and its files from now on.
 * @param {string[]} addresses
 * @returns {Promise<WorkerAnswer>}
 */
async function keep(addresses) {
  let isAnyNew = false;
  for (const address of addresses.map(withoutQuery)) {
    if (isReleased(address) || (await keptCopy(address))) continue;
    const { status } = await fetchAndKeep(address, address);
    if (status !== 200) throw new Error(`The host answered ${status} for ${address}.`);
    isAnyNew = true;
  }
  return isAnyNew ? "changed" : "unchanged";
}

/**
 * Replaces the older release, unless another tab runs it, and would then be given some scripts of this one.
 * @returns {Promise<WorkerAnswer>}
 */
async function takeOver() {
  const isNew = (await olderReleases()).length > 0;
  const tabs = await worker.clients.matchAll({ type: "window", includeUncontrolled: true });
  if (isNew && tabs.filter((tab) => tab.url.startsWith(FOLDER)).length > 1) return "blocked";
  await dropOlderReleases();
  return isNew ? "changed" : "unchanged";
}

async function olderReleases() {
  await caches.open(THIS_RELEASE);
  const names = await storedReleases();
  return names.slice(0, names.indexOf(THIS_RELEASE));
}

/** The one that is served goes last, so that no unfinished one is ever the oldest. */
async function dropOlderReleases() {
  for (const name of (await olderReleases()).reverse()) await caches.delete(name);
}

/** @param {WorkerRequest} request */
function answer(request) {
  return request.kind === "keep" ? keep(request.addresses) : takeOver();
}

worker.addEventListener("install", (event) => {
  event.waitUntil(Promise.all(Object.keys(RELEASE.files).map(releasedFile)));
});

worker.addEventListener("activate", (event) => event.waitUntil(dropOlderReleases()));

worker.addEventListener("message", (event) => {
  const outcome = answer(event.data).catch((error) => ({ failure: String(error.message) }));
  event.waitUntil(outcome.then((value) => event.ports[0]?.postMessage(value)));
});

worker.addEventListener("fetch", (event) => {
  const { request } = event;
  if (request.method !== "GET" || !request.url.startsWith(FOLDER)) return;
  const isOfModel = request.cache === "no-store" && !isReleased(request.url);
  if (!isOfModel) event.respondWith(respond(request));
});
