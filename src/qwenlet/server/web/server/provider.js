// The server, as what runs the chat's models.
import { openQuote } from "../documents/quotes.js";
import { areTooLong, searchFor } from "../documents/searching.js";
import { can, currentModel } from "../models.js";
import { givenFiles } from "../store/chat.js";
import { settings } from "../store/settings.js";
import { call, stream } from "./api.js";
import { asUploaded, digestOf, ensureUploaded } from "./uploads.js";

/** @import { AttachedFile, ChatModel, Provider, ReplyRequest } from "../types.js" */

/** @param {ReplyRequest} request */
function bodyFor({ system, history, continues, think, temperature, maxTokens }) {
  const turns = history.map((message) => ({
    role: message.role,
    content: message.content,
    files: givenFiles(message).map(asUploaded),
  }));
  return {
    model: currentModel()?.id,
    messages: system ? [{ role: "system", content: system }, ...turns] : turns,
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
    continue_final_message: continues,
    enable_thinking: think,
    temperature,
    max_tokens: maxTokens,
    document_mode: settings.documentMode || null,
  };
}

/**
 * @param {string} path
 * @param {AttachedFile} file
 * @param {AbortSignal} [signal]
 */
async function readFile(path, file, signal) {
  await ensureUploaded([file], signal);
  const body = { model: currentModel()?.id, file: asUploaded(file), document_mode: settings.documentMode || null };
  return call(path, body, signal);
}

/** @type {Provider} */
export const serverProvider = {
  readsDocuments: true,
  maxFileBytes: 20e6, // as base64, this still fits the server's limit on a body
  largeFileAdvice: "Use qwenlet run for larger ones.",
  digestOf,
  checkFile: (file, signal) => readFile("web/files/check", file, signal),
  viewFile: (file) => readFile("web/files/view", file),
  willSearch: (files) => areTooLong(files, currentModel()?.max_model_len),

  async listModels() {
    /** @type {{ data: ChatModel[] }} */
    const { data } = await call("v1/models");
    return data.filter((model) => can(model, "completion"));
  },

  async *stream(request, signal) {
    const files = request.history.flatMap(givenFiles);
    await ensureUploaded(files, signal);
    const search = request.continues ? null : await searchFor(files, currentModel()?.max_model_len);
    if (!search) {
      yield* stream("web/v1/chat/completions", bodyFor(request), signal);
      return;
    }
    for await (const chunk of stream("web/documents/ask", { ...bodyFor(request), search }, signal)) {
      yield { ...chunk, isSearch: true };
    }
  },

  async countTokens(content, signal) {
    const { tokens } = await call("tokenize", { model: currentModel()?.id, content }, signal);
    return tokens.length;
  },

  openQuote(quote, files) {
    const { name, digest } = quote;
    const quoted = files.filter((file) => digest && file.name === name && (digestOf(file) ?? digest) === digest);
    openQuote(quote, ensureUploaded(quoted));
  },
};
