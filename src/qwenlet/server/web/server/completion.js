// One request for a reply: builds its body from a chat, and writes the chunks of its stream into a message.
import { searchFor } from "../documents/searching.js";
import { givenFiles } from "../store/chat.js";
import { settings } from "../store/settings.js";
import { call, ServerError, stream } from "./api.js";
import { currentModel } from "./models.js";
import { asUploaded, blamesFile, checkFile, ensureUploaded, faultOf } from "./uploads.js";

const FRAME_TOKENS = 64; // for the chat template's own words, and the least that an answer needs
const THINKING_CUTS = { budget: "reasoning closed at its budget", repetition: "reasoning closed as it repeated" };

function numberOrNull(text) {
  return text ? Number(text) : null;
}

function bodyFor(history, continues) {
  const messages = history.map((message) => ({
    role: message.role,
    content: message.content,
    files: givenFiles(message).map(asUploaded),
  }));
  if (settings.system) messages.unshift({ role: "system", content: settings.system });
  const think = settings.think ? settings.think === "on" : null;
  return {
    model: currentModel()?.id,
    messages,
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
    continue_final_message: continues,
    enable_thinking: continues ? false : think,
    temperature: numberOrNull(settings.temperature),
    max_tokens: numberOrNull(settings.maxTokens),
    document_mode: settings.documentMode || null,
  };
}

function statusFor(choice, usage) {
  if (choice.answer_cut) return "looping";
  if (choice.finish_reason !== "length") return "done";
  return usage?.total_tokens >= currentModel()?.max_model_len ? "full" : "length";
}

function noteFor(choice, { usage, timings }) {
  const count = usage.completion_tokens;
  const notes = [count === 1 ? "1 token" : `${count.toLocaleString()} tokens`];
  if (timings?.predicted_per_second) notes.push(`${timings.predicted_per_second.toFixed(1)} tokens/s`);
  if (choice.thinking_cut) notes.push(THINKING_CUTS[choice.thinking_cut] ?? "reasoning closed");
  return notes.join(" · ");
}

/** Labels a reply with the model that the server says is writing it, after any that wrote its earlier words. */
function credit(reply, model) {
  const later = reply.continuedBy ?? [];
  if (!(reply.content || reply.reasoning)) reply.model = model;
  else if (model !== (later.at(-1) ?? reply.model)) reply.continuedBy = [...later, model];
}

async function readStream(body, reply, signal, onChunk) {
  let ending = null;
  let usage = null;
  for await (const chunk of stream(body.search ? "web/documents/ask" : "web/v1/chat/completions", body, signal)) {
    const choice = chunk.choices?.[0];
    if (chunk.model && (choice?.delta?.content || choice?.delta?.reasoning_content)) credit(reply, chunk.model);
    reply.content += choice?.delta?.content ?? "";
    reply.reasoning += choice?.delta?.reasoning_content ?? "";
    if (chunk.notices) reply.notices = chunk.notices;
    if (chunk.notice) reply.notices = [...new Set([...(reply.notices ?? []), chunk.notice])];
    if (chunk.citations) reply.quotes = chunk.citations;
    if (chunk.prompt_progress && !body.search) reply.tokens = chunk.prompt_progress.total;
    if (choice?.finish_reason) ending = choice;
    if (chunk.usage && ending) {
      usage = chunk.usage;
      reply.note = noteFor(ending, chunk);
      reply.tokens = usage.total_tokens - (usage.completion_tokens_details?.reasoning_tokens ?? 0);
    }
    onChunk(chunk.stage ? { stage: chunk.stage } : chunk.prompt_progress);
  }
  if (!ending) throw new ServerError("unreachable", "The connection closed before the answer ended.");
  return statusFor(ending, usage);
}

/** A refusal made to name the file that caused it, if one did. */
async function withBlame(refusal, files, signal) {
  for (const file of files) {
    const error = await checkFile(file, signal).then(
      () => null,
      (error) => error,
    );
    if (error && blamesFile(error)) return Object.assign(new ServerError("refused", faultOf(file, error)), { file });
  }
  return refusal;
}

/** Whether the last question would fit in the context as the first of a new chat. */
async function fitsAlone(history, signal) {
  const questions = history.filter((message) => message.role === "user");
  if (questions.length === 1) return false;
  const question = questions.at(-1);
  const model = currentModel();
  const content = [settings.system, question.content].join("\n");
  const { tokens } = await call("tokenize", { model: model?.id, content }, signal);
  const numTokens = givenFiles(question).reduce((sum, file) => sum + (file.tokens ?? 0), tokens.length);
  return numTokens + FRAME_TOKENS < model?.max_model_len;
}

/** Writes the reply, going on from what it already holds, and gives its final status. */
export async function complete(chat, reply, signal, onChunk) {
  const history = chat.historyOf(reply);
  const files = history.flatMap(givenFiles);
  try {
    await ensureUploaded(files, signal);
    const continues = history.at(-1) === reply;
    const search = continues ? null : await searchFor(files, currentModel()?.max_model_len);
    return await readStream({ ...bodyFor(history, continues), ...(search && { search }) }, reply, signal, onChunk);
  } catch (error) {
    if (error.code === "context" && !(await fitsAlone(history, signal).catch(() => false))) error.code = "oversize";
    throw error.code === "refused" ? await withBlame(error, files, signal) : error;
  }
}
