// Opens a site's page. The chat's scripts are loaded only once the service worker serves them, all of one version.
import { install } from "../install.js";

/** @typedef {{ createPolicy(name: string, rules: object): unknown }} TrustedTypes */

const FOLDER = new URL("..", import.meta.url).href;

/** The page's policy refuses every string as HTML or as a script. This lets workers start from the site's folder. */
function allowOwnWorkers() {
  const { trustedTypes } = /** @type {{ trustedTypes?: TrustedTypes }} */ (/** @type {unknown} */ (window));
  const createScriptURL = (/** @type {string} */ url) => (url.startsWith(FOLDER) ? url : null);
  trustedTypes?.createPolicy("default", { createScriptURL });
}

allowOwnWorkers();
const notice = await install();
try {
  const { startSite } = await import("./site.js");
  await startSite(notice);
} catch (error) {
  const advice = "Go online and reload it. If that does not help, update the browser.";
  document.body.textContent = `This page could not start (${error}). ${advice}`;
  document.documentElement.dataset.site = "failed";
}
