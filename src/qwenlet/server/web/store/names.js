// The names under which the page keeps things in the browser.

/** Several sites may share a host, so each keeps its things under its own folder's path. */
const SCOPE = "site" in document.documentElement.dataset ? new URL(".", location.href).pathname : "";

export const FORMAT = 2;
export const PREFIX = `${SCOPE}qwenlet.v${FORMAT}`;
export const FIRST_PREFIX = `${SCOPE}qwenlet.v1`;
