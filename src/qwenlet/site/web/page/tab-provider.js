// qwenlet.js, as what runs the chat's model.
import { QwenletError } from "../qwenlet.js";
import { complain } from "./events.js";
import { failModel, readyModel, state } from "./model.js";
import { ProviderError } from "./provider.js";
import { givenFiles } from "./store/chat.js";
import { loadFile, toBase64 } from "./store/files.js";

/** @import { Event, Message as ModelMessage, Part, Reply } from "../types.js" */
/** @import { AttachedFile, Chunk, Message, Provider, ReplyRequest } from "./types.js" */

/** Those of the version that runs, which may be older than the host's. */
function modelFacts() {
  return state.model ?? state.status;
}

/**
 * A file's picture. Any other file is refused.
 * @param {AttachedFile} file
 */
async function pictureOf(file) {
  if (file.kind === "video") throw new ProviderError("refused", "A model in a browser cannot watch a video.");
  if (file.kind !== "image") {
    throw new ProviderError("refused", "A model in a browser cannot read a document. Paste its text instead.");
  }
  if (modelFacts()?.abilities.vision === false) throw new ProviderError("refused", "This model cannot see pictures.");
  const blob = await loadFile(file.id);
  if (!blob) throw new ProviderError("refused", "The browser cannot read it. Attach it again.");
  return blob;
}

/** @param {Blob} blob */
async function canDecode(blob) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
  await new Promise((resolve) => Object.assign(image, { onload: resolve, onerror: resolve }));
  URL.revokeObjectURL(image.src);
  return image.naturalWidth > 0;
}

/**
 * @param {Message} message
 * @returns {Promise<ModelMessage>}
 */
async function turnOf(message) {
  const pictures = await Promise.all(givenFiles(message).map(pictureOf));
  /** @type {Part[]} */
  const parts = pictures.map((image) => ({ type: "image", image }));
  const content = parts.length ? parts.concat({ type: "text", text: message.content }) : message.content;
  return { role: message.role, content };
}

/**
 * @param {Reply} reply
 * @returns {Chunk}
 */
function lastChunk({ finish_reason, thinking_cut, answer_cut, usage, notices }) {
  const { prompt_tokens, completion_tokens, reasoning_tokens, completion_seconds } = usage;
  return {
    choices: [{ finish_reason, thinking_cut, answer_cut }],
    notices,
    usage: {
      completion_tokens,
      total_tokens: prompt_tokens + completion_tokens,
      completion_tokens_details: { reasoning_tokens },
    },
    timings: { predicted_per_second: completion_seconds && (completion_tokens - 1) / completion_seconds },
  };
}

/**
 * @param {Event} event
 * @returns {Chunk}
 */
function chunkOf(event) {
  switch (event.kind) {
    case "progress":
      return { prompt_progress: { processed: event.num_read, total: event.usage.prompt_tokens } };
    case "reasoning":
      return { choices: [{ delta: { reasoning_content: event.text } }] };
    case "content":
      return { choices: [{ delta: { content: event.text } }] };
    case "done":
      return lastChunk(event.reply);
    default: // the page offers no tools
      return {};
  }
}

/** @param {unknown} error */
function asProviderError(error) {
  if (!(error instanceof QwenletError)) return error;
  if (error.code === "context") return new ProviderError("context", error.message);
  if (error.code === "closed") return new ProviderError("failed", "The model was stopped.");
  if (error.code === "browser") failModel(error); // its worker has ended
  return new ProviderError(error.code === "request" ? "refused" : "failed", error.message);
}

/**
 * @param {ReplyRequest} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
async function* stream({ system, history, continues, think, temperature, maxTokens }, signal) {
  const messages = await Promise.all(history.map(turnOf));
  if (system) messages.unshift({ role: "system", content: system });
  const model = await readyModel(signal);
  const options = {
    signal,
    temperature,
    think: model.abilities.thinking ? think : null,
    max_tokens: maxTokens,
    continue_reply: continues,
  };
  try {
    for await (const event of model.stream(messages, options)) {
      signal.throwIfAborted();
      yield { model: model.name, ...chunkOf(event) };
    }
  } catch (error) {
    throw asProviderError(error);
  }
}

/** @type {Provider} */
export const tabProvider = {
  readsDocuments: false,
  maxFileBytes: 50e6,
  largeFileAdvice: "Choose a smaller picture.",
  stream,
  digestOf: () => undefined,
  willSearch: () => false,
  countTokens: async (text, signal) => (await readyModel(signal)).count_tokens(text),
  openQuote: () => complain("A quote opens its page only in the chat of the server that has its file."),

  async listModels() {
    const facts = modelFacts();
    if (!facts) return [];
    const { name, context, abilities, thinks } = facts;
    const features = Object.entries(abilities).flatMap(([feature, isThere]) => (isThere ? [feature] : []));
    return [{ id: name, max_model_len: context, features, thinks }];
  },

  async checkFile(file) {
    if (await canDecode(await pictureOf(file))) return { tokens: 0, notices: [] };
    throw new ProviderError("refused", "This browser cannot open it as a picture. Save it as JPEG or PNG.");
  },

  async viewFile(file) {
    const blob = await pictureOf(file);
    const picture = `data:${blob.type};base64,${await toBase64(blob)}`;
    return { tokens: 0, notices: [], parts: [{ text: "", picture, seconds: null }] };
  },
};
