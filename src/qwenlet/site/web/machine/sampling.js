// Applies the penalties as engine/sampling.py does, and has the core draw a token.
/** @import { Core } from "./core.js" */
/** @import { Choice, TextPart } from "./types.js" */
import { QwenletError } from "../errors.js";

const LONGEST_SHORTLIST = 20;

/**
 * The logits that must be exact for this choice: the best few, not counting tokens that may be lowered.
 * It is empty if the choice may fall on any.
 * @param {Choice} choice
 * @param {TextPart} part
 */
export function shortlist(choice, { num_tokens, vocab_size }) {
  const { presence_penalty = 0, frequency_penalty = 0, repetition_penalty = 1 } = choice;
  const count = choice.temperature ? choice.top_k : 1;
  const raises_some = Math.min(presence_penalty, frequency_penalty, repetition_penalty - 1) < 0;
  if (raises_some || count < 1 || count > LONGEST_SHORTLIST) return [];
  const penalized = presence_penalty || frequency_penalty || repetition_penalty !== 1 ? choice.counts?.keys() : null;
  const padding = Array.from({ length: vocab_size - num_tokens }, (_, index) => num_tokens + index);
  const uncounted = [...(penalized ?? []), ...(choice.banned ?? []), ...padding].sort((a, b) => a - b);
  const num_mask_words = 0;
  return [count, uncounted.length, num_mask_words, ...uncounted];
}

/**
 * @param {Core} core
 * @param {Float32Array} logits In the core's memory. They are changed.
 * @param {Choice} choice
 * @param {TextPart} part
 */
export function draw(core, logits, choice, { num_tokens }) {
  const { presence_penalty = 0, frequency_penalty = 0, repetition_penalty = 1 } = choice;
  for (const [token, count] of choice.counts ?? []) {
    const logit = logits[token] ?? 0;
    const scaled = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    logits[token] = scaled - presence_penalty - count * frequency_penalty;
  }
  for (const token of choice.banned ?? []) logits[token] = -Infinity;
  const { temperature, top_k, top_p, min_p, uniform } = choice;
  const token = core.exports.sample(logits.byteOffset, num_tokens, temperature, top_k, top_p, min_p, uniform);
  if (token >= 0) return token;
  throw new QwenletError(
    "damaged",
    "The model's output is not finite, so its weights are damaged. Tell the site's owner.",
  );
}
