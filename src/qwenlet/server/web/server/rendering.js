// Has the server render Markdown: many texts in a request, one request at a time, and a rest between them.
//
// A client has `source()`, which gives the text to render now, and `rendered(text, result)`, whose result is null
// on failure.
import { on } from "../events.js";
import { call } from "./api.js";

const BATCH_TEXTS = 100;
const BATCH_CHARACTERS = 100_000;
const REST_MS = 80;

const waiting = new Set();
const failed = new Set(); // tried again when the server is back
let running = false;

export function requestRendering(client) {
  failed.delete(client);
  waiting.add(client);
  if (running) return;
  running = true;
  queueMicrotask(run); // so the messages of a chat being opened go together
}

export function cancelRendering(client) {
  waiting.delete(client);
  failed.delete(client);
}

/** The newest come first, since a chat opens at its end. */
function takeBatch() {
  const batch = new Map();
  let size = 0;
  for (const client of [...waiting].reverse()) {
    const text = client.source();
    size += text.length;
    if (batch.size && (size > BATCH_CHARACTERS || batch.size === BATCH_TEXTS)) break;
    batch.set(client, text);
    waiting.delete(client);
  }
  return batch;
}

async function render(batch) {
  const answer = await call("web/render", { texts: [...batch.values()] }).catch(() => null);
  for (const [index, [client, text]] of [...batch].entries()) {
    if (!answer) failed.add(client);
    client.rendered(text, answer?.rendered[index] ?? null);
  }
}

async function run() {
  try {
    while (waiting.size) {
      const start = performance.now();
      await render(takeBatch());
      const rest = Math.max(REST_MS, Math.min(2 * (performance.now() - start), 1000)); // the model needs the cores
      await new Promise((resolve) => setTimeout(resolve, rest));
    }
  } finally {
    running = false;
  }
}

on("models", () => [...failed].forEach(requestRendering));
