// Talks to `qwenlet review`. Its key is kept in the browser, so a tab that outlives a restart gets the new one.

const KEY_ITEM = "qwenlet.review.v1.key";
const STOPPED = "qwenlet review is not running. Start it again, and open its link.";
const NO_KEY = "Open the link that qwenlet review printed. It has the key to this page.";

/** Takes the key, or a ticket for it, out of the address. */
export async function signIn() {
  const given = new URLSearchParams(location.hash.slice(1));
  let key = given.get("key");
  const ticket = given.get("ticket");
  if (key || ticket) history.replaceState(null, "", location.pathname);
  if (ticket) {
    const response = await fetch("review/key", { method: "POST", headers: { "x-ticket": ticket } });
    key = (await response.json()).key;
  }
  if (key) localStorage.setItem(KEY_ITEM, key);
}

/**
 * Returns a route's answer, or throws an error whose message is for the reviewer.
 * @template Answer
 * @param {string} route
 * @param {object} body
 * @returns {Promise<Answer>}
 */
export async function post(route, body) {
  const key = localStorage.getItem(KEY_ITEM);
  if (!key) throw new Error(NO_KEY);
  const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
  const answer = await fetch(`review/${route}`, { method: "POST", headers, body: JSON.stringify(body) })
    .then((response) => (response.status === 401 ? { error: { message: NO_KEY } } : response.json()))
    .catch(() => ({ error: { message: STOPPED } }));
  if (answer.error) throw new Error(answer.error.message);
  return answer;
}
