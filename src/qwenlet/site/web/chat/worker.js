// The worker that holds a model. It answers requests in the order in which they come.

/** @import { ChatRequest, FromWorker, ToWorker } from "./types.js" */
import { QwenletError } from "../errors.js";
import { openMachine } from "../machine/machine.js";
import { PieceStore } from "../store/pieces.js";
import { Engine } from "./engine.js";
import { emptyReply } from "./parser.js";
import { Tokenizer } from "./tokenizer.js";

/** @param {FromWorker} message */
function send(message) {
  postMessage(message);
}

/**
 * @param {number} id
 * @param {unknown} error
 */
function fail(id, error) {
  if (error instanceof QwenletError) {
    send({ id, kind: "failed", code: error.code, message: error.message });
  } else {
    send({ id, kind: "failed", code: "internal", message: `The model failed (${error}). Reload the page.` });
  }
}

class RequestQueue {
  #engine;
  #reopen;
  #last = Promise.resolve();
  /** @type {Map<number, AbortController>} of the requests that have not ended, in their order */
  #pending = new Map();

  /**
   * @param {Engine} engine
   * @param {() => Promise<Engine>} reopen
   */
  constructor(engine, reopen) {
    this.#engine = engine;
    this.#reopen = reopen;
  }

  /**
   * @param {number} id
   * @param {ChatRequest} request
   */
  add(id, request) {
    const controller = new AbortController();
    this.#pending.set(id, controller);
    this.#last = this.#last.then(async () => {
      if (!this.#pending.has(id)) return;
      await this.#answer(id, request, controller.signal).catch((error) => fail(id, error));
      this.#pending.delete(id);
    });
  }

  /** @param {number} id */
  cancel(id) {
    const [running] = this.#pending.keys();
    if (id === running) this.#pending.get(id)?.abort();
    else if (this.#pending.delete(id))
      send({ id, kind: "done", reply: { ...emptyReply(), finish_reason: "cancelled" } });
  }

  /**
   * @param {number} id
   * @param {ChatRequest} request
   * @param {AbortSignal} signal
   */
  async #answer(id, request, signal) {
    if (this.#engine.machine.broken) {
      this.#engine.machine.close();
      this.#engine = await this.#reopen();
    }
    const reply = await this.#engine.answer(request, (event) => send({ id, ...event }), signal);
    send({ id, kind: "done", reply });
  }
}

/**
 * Loads the model from the store, and then takes the page's requests.
 * @param {ToWorker & { kind: "open" }} message
 */
async function open({ id, base, manifest, threads }) {
  const store = new PieceStore(base);
  const tables = new Blob(await Promise.all(manifest.tokenizer.map((piece) => store.read(piece))));
  const tokenizer = new Tokenizer(manifest.chat.tokenizer, await tables.arrayBuffer());
  const openEngine = async () => {
    const machine = await openMachine(manifest, store.read.bind(store), {
      threads,
      on_progress: (done_bytes, total_bytes) => send({ id, kind: "loading", done_bytes, total_bytes }),
    });
    return new Engine(manifest, tokenizer, machine);
  };
  const engine = await openEngine();
  const queue = new RequestQueue(engine, openEngine);
  self.onmessage = (/** @type {MessageEvent<ToWorker>} */ { data }) => {
    if (data.kind === "chat") queue.add(data.id, data.request);
    if (data.kind === "cancel") queue.cancel(data.id);
    if (data.kind === "count") {
      send({ id: data.id, kind: "counted", count: tokenizer.encode(tokenizer.quote(data.text)).length });
    }
  };
  send({ id, kind: "opened", threads: engine.machine.threads });
}

self.onmessage = ({ data }) => open(data).catch((error) => fail(data.id, error));
