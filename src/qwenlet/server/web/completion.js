// One request for a reply: makes it from a chat and the settings, and writes the chunks of its stream into a message.
import { currentModel } from "./models.js";
import { blamesFile, faultOf, ProviderError, provider } from "./provider.js";
import { givenFiles } from "./store/chat.js";
import { settings } from "./store/settings.js";

/** @import { Chat } from "./store/chat.js" */
/** @import { AttachedFile, Choice, Chunk, Message, Progress, ReplyRequest, Status, Usage } from "./types.js" */

const FRAME_TOKENS = 64; // for the chat template's own words, and the least that an answer needs
/** @type {Record<string, string>} */
const THINKING_CUTS = { budget: "reasoning closed at its budget", repetition: "reasoning closed as it repeated" };

/** @param {string | undefined} text */
function numberOrNull(text) {
  return text ? Number(text) : null;
}

/**
 * @param {Message[]} history
 * @param {boolean} continues
 * @returns {ReplyRequest}
 */
function requestFor(history, continues) {
  const think = settings.think ? settings.think === "on" : null;
  return {
    system: settings.system ?? "",
    history,
    continues,
    think: continues ? false : think,
    temperature: numberOrNull(settings.temperature),
    maxTokens: numberOrNull(settings.maxTokens),
  };
}

/**
 * @param {Choice} choice
 * @param {Usage | null} usage
 * @returns {Status}
 */
function statusFor(choice, usage) {
  if (choice.answer_cut) return "looping";
  if (choice.finish_reason !== "length") return "done";
  return (usage?.total_tokens ?? 0) >= (currentModel()?.max_model_len ?? Infinity) ? "full" : "length";
}

/**
 * @param {Choice} choice
 * @param {Usage} usage
 * @param {number | undefined} tokensPerSecond
 */
function noteFor(choice, usage, tokensPerSecond) {
  const count = usage.completion_tokens;
  const notes = [count === 1 ? "1 token" : `${count.toLocaleString()} tokens`];
  if (tokensPerSecond) notes.push(`${tokensPerSecond.toFixed(1)} tokens/s`);
  if (choice.thinking_cut) notes.push(THINKING_CUTS[choice.thinking_cut] ?? "reasoning closed");
  return notes.join(" · ");
}

/**
 * Labels a reply with the model that the provider says is writing it, after any that wrote its earlier words.
 * @param {Message} reply
 * @param {string} model
 */
function credit(reply, model) {
  const later = reply.continuedBy ?? [];
  if (!(reply.content || reply.reasoning)) reply.model = model;
  else if (model !== (later.at(-1) ?? reply.model)) reply.continuedBy = [...later, model];
}

/**
 * @param {AsyncIterable<Chunk>} chunks
 * @param {Message} reply
 * @param {(progress?: Progress) => void} onChunk
 */
async function readStream(chunks, reply, onChunk) {
  let ending = null;
  let usage = null;
  for await (const chunk of chunks) {
    const choice = chunk.choices?.[0];
    if (chunk.model && (choice?.delta?.content || choice?.delta?.reasoning_content)) credit(reply, chunk.model);
    reply.content += choice?.delta?.content ?? "";
    reply.reasoning += choice?.delta?.reasoning_content ?? "";
    if (chunk.notices) reply.notices = chunk.notices;
    if (chunk.notice) reply.notices = [...new Set([...(reply.notices ?? []), chunk.notice])];
    if (chunk.citations) reply.quotes = chunk.citations;
    if (chunk.prompt_progress && !chunk.isSearch) reply.tokens = chunk.prompt_progress.total;
    if (choice?.finish_reason) ending = choice;
    if (chunk.usage && ending) {
      usage = chunk.usage;
      reply.note = noteFor(ending, usage, chunk.timings?.predicted_per_second);
      reply.tokens = usage.total_tokens - (usage.completion_tokens_details?.reasoning_tokens ?? 0);
    }
    onChunk(chunk.stage ? { stage: chunk.stage } : chunk.prompt_progress);
  }
  if (!ending) throw new ProviderError("unreachable", "The connection closed before the answer ended.");
  return statusFor(ending, usage);
}

/**
 * A refusal made to name the file that caused it, if one did.
 * @param {ProviderError} refusal
 * @param {AttachedFile[]} files
 * @param {AbortSignal} signal
 */
async function withBlame(refusal, files, signal) {
  for (const file of files) {
    try {
      await provider.checkFile(file, signal);
    } catch (error) {
      if (blamesFile(error)) return new ProviderError("refused", faultOf(file, error), file);
    }
  }
  return refusal;
}

/**
 * Whether the last question would fit in the context as the first of a new chat.
 * @param {Message[]} history
 * @param {AbortSignal} signal
 */
async function fitsAlone(history, signal) {
  const questions = history.filter((message) => message.role === "user");
  const question = questions.at(-1);
  if (!question || questions.length === 1) return false;
  const numTextTokens = await provider.countTokens([settings.system, question.content].join("\n"), signal);
  const numTokens = givenFiles(question).reduce((sum, file) => sum + (file.tokens ?? 0), numTextTokens);
  return numTokens + FRAME_TOKENS < (currentModel()?.max_model_len ?? 0);
}

/**
 * Writes the reply, going on from what it already holds, and gives its final status.
 * @param {Chat} chat
 * @param {Message} reply
 * @param {AbortSignal} signal
 * @param {(progress?: Progress) => void} onChunk
 */
export async function complete(chat, reply, signal, onChunk) {
  const history = chat.historyOf(reply);
  try {
    return await readStream(provider.stream(requestFor(history, history.at(-1) === reply), signal), reply, onChunk);
  } catch (error) {
    if (!(error instanceof ProviderError)) throw error;
    if (error.code === "context" && !(await fitsAlone(history, signal).catch(() => false))) error.code = "oversize";
    throw error.code === "refused" ? await withBlame(error, history.flatMap(givenFiles), signal) : error;
  }
}
