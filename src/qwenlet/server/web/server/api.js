// Calls to the server, and its refusals in words for the user.

import { isAbort } from "../errors.js";
import { ProviderError } from "../provider.js";
import { settings } from "../store/settings.js";

function headers() {
  const key = settings.key?.trim();
  const json = { "Content-Type": "application/json" };
  if (!key) return json;
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header holds bytes, not characters
  return { ...json, Authorization: `Bearer ${bytes}` };
}

/**
 * @param {number} status
 * @param {{ message?: string, code?: string } | undefined} error
 */
function errorFor(status, error) {
  if (status === 401 && settings.key?.trim()) return new ProviderError("key", "The API key is wrong.");
  if (status === 401) return new ProviderError("key", "This server needs its API key.");
  const message = error?.message ?? `The server answered with status ${status}.`;
  if (error?.code === "context_length_exceeded") return new ProviderError("context", message);
  if (status === 410) return new ProviderError("forgotten", message);
  return new ProviderError([400, 413].includes(status) ? "refused" : "failed", message);
}

/**
 * Waits for a step of a request. A broken connection becomes a ProviderError, and Stop stays an AbortError.
 * @template Value
 * @param {Promise<Value>} step
 */
async function connected(step) {
  try {
    return await step;
  } catch (error) {
    if (isAbort(error)) throw error;
    throw new ProviderError("unreachable", "The server cannot be reached. Is qwenlet serve still running?");
  }
}

/**
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
async function respond(path, body, signal) {
  const method = body ? "POST" : "GET";
  const response = await connected(fetch(path, { method, headers: headers(), body: JSON.stringify(body), signal }));
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw errorFor(response.status, refusal?.error);
}

/**
 * Posts the body, or without one gets the path, and gives the answer's JSON.
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 */
export async function call(path, body, signal) {
  const response = await respond(path, body, signal);
  return connected(response.json());
}

/**
 * Posts the body, and yields the JSON of each server-sent event.
 * @param {string} path
 * @param {object} body
 * @param {AbortSignal} signal
 */
export async function* stream(path, body, signal) {
  const response = await respond(path, body, signal);
  if (!response.body) return;
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await connected(reader.read());
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (!line.startsWith("data: {")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw errorFor(500, event.error);
      yield event;
    }
  }
}
