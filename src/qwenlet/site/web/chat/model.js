// A loaded model as a page sees it. The work is done by chat/worker.js.

/** @import { ChatOptions, Event, LoadOptions, Message, Model, Reply, ReplyData } from "../types.js" */
/** @import { FromWorker, Manifest, Task, ToWorker } from "./types.js" */
import { QwenletError, refusal } from "../errors.js";
import { readRequest, thinks } from "./request.js";

/**
 * What a manifest tells of its model.
 * @param {Manifest} manifest
 */
export function factsOf({ name, context, vision, chat }) {
  const abilities = { tools: !chat.is_base, thinking: chat.can_think, vision: Boolean(vision) };
  return { name, context, abilities, thinks: thinks(chat, chat.preset.options) };
}

/** The page's end of the worker. */
class Connection {
  #worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  #lastId = 0;
  /** @type {Map<number, ReadableStreamDefaultController<FromWorker>>} of the tasks whose answers are being read */
  #tasks = new Map();
  /** @type {unknown} why the worker has ended */
  #ending;

  constructor() {
    this.#worker.onmessage = ({ data }) => this.#tasks.get(data.id)?.enqueue(data);
    this.#worker.onerror = ({ message }) => {
      const cause = message ? `failed (${message})` : "could not be loaded";
      this.close(new QwenletError("browser", `The model's scripts ${cause}. Go online, and reload the page.`));
    };
  }

  /**
   * Starts a task, and yields the worker's answers to it. Leaving the loop cancels it.
   * @param {Task} task
   * @param {AbortSignal} [signal]
   */
  async *run(task, signal) {
    if (this.#ending) throw this.#ending;
    const id = ++this.#lastId;
    const cancel = () => this.#send({ id, kind: "cancel" });
    /** @type {ReadableStreamDefaultReader<FromWorker>} */
    const answers = new ReadableStream({ start: (controller) => void this.#tasks.set(id, controller) }).getReader();
    this.#send({ id, ...task });
    if (signal?.aborted) cancel();
    signal?.addEventListener("abort", cancel);
    try {
      for (let next = await answers.read(); !next.done; next = await answers.read()) {
        if (next.value.kind === "failed") throw new QwenletError(next.value.code, next.value.message);
        yield next.value;
      }
    } finally {
      signal?.removeEventListener("abort", cancel);
      this.#tasks.delete(id);
      if (task.kind === "chat") cancel();
    }
  }

  /** @param {unknown} reason what every task, running or later, fails with */
  close(reason) {
    this.#ending ??= reason;
    this.#worker.terminate();
    for (const task of this.#tasks.values()) task.error(this.#ending);
    this.#tasks.clear();
  }

  /** @param {ToWorker} message */
  #send(message) {
    this.#worker.postMessage(message);
  }
}

/**
 * Starts a version that is stored whole.
 * @param {string} base
 * @param {Manifest} manifest
 * @param {LoadOptions} options
 */
export async function openModel(base, manifest, { signal, on_progress, threads }) {
  signal?.throwIfAborted();
  const connection = new Connection();
  const abort = () => connection.close(signal?.reason);
  signal?.addEventListener("abort", abort);
  try {
    for await (const answer of connection.run({ kind: "open", base, manifest, threads })) {
      if (answer.kind === "opened") return modelOn(connection, manifest, answer.threads);
      if (answer.kind !== "loading") continue;
      on_progress?.({ phase: "loading", done_bytes: answer.done_bytes, total_bytes: answer.total_bytes });
    }
    throw closed();
  } catch (error) {
    connection.close(error);
    throw error;
  } finally {
    signal?.removeEventListener("abort", abort);
  }
}

function closed() {
  return new QwenletError("closed", "The model is closed. Load it again.");
}

/**
 * @param {Connection} connection
 * @param {Manifest} manifest
 * @param {number} threads
 * @returns {Model}
 */
function modelOn(connection, manifest, threads) {
  /**
   * @param {string | Message[]} messages
   * @param {ChatOptions} [given]
   * @returns {AsyncGenerator<Event, void>}
   */
  async function* stream(messages, given) {
    if (Array.isArray(given) || typeof (given ?? {}) !== "object") {
      throw refusal("The options must be an object, such as {tools, max_tokens}.");
    }
    const { signal, ...options } = given ?? {};
    const request = await readRequest(messages, options, manifest);
    for await (const { id: _, ...answer } of connection.run({ kind: "chat", request }, signal)) {
      if (answer.kind === "done") return yield { kind: "done", reply: replyOf(answer.reply) };
      yield/** @type {Event} */ (answer);
    }
  }

  return {
    ...factsOf(manifest),
    threads,
    notices: [],
    stream,
    async chat(messages, options) {
      for await (const event of stream(messages, options)) if (event.kind === "done") return event.reply;
      throw closed();
    },
    async count_tokens(text) {
      if (typeof text !== "string") throw refusal("count_tokens takes a string.");
      for await (const answer of connection.run({ kind: "count", text }))
        if (answer.kind === "counted") return answer.count;
      throw closed();
    },
    close: () => connection.close(closed()),
  };
}

/**
 * Gives a reply its method, in such a way that the reply can still be cloned and stored.
 * @param {ReplyData} data
 */
function replyOf(data) {
  const message = () => {
    /** @type {Message} */
    const next = { role: "assistant", content: data.content };
    if (data.reasoning) next.reasoning_content = data.reasoning;
    if (data.tool_calls.length) {
      next.tool_calls = data.tool_calls.map(({ id, ...call }) => ({ id, type: "function", function: call }));
    }
    return next;
  };
  return /** @type {Reply} */ (Object.defineProperty(data, "message", { value: message }));
}
