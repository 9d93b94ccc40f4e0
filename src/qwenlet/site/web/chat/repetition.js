// Tells when generated text has fallen into a loop. It follows chat/repetition.py.

/** @import { Tokenizer } from "./tokenizer.js" */

const MAX_PERIOD = 256; // tokens
const LEAST_REPEATS = 4;
const TOKENS_BETWEEN_LOOKS = 16;

// A copy may be laid out anew, so a passage is looked for by its letters and digits, or failing those by its marks.
const IGNORED = [/[^\p{L}\p{N}]+/gu, /\s+/g, /\r/g];

/** A loop is one passage, at least four times in a row and for `span` tokens beyond the repeats in the prompt. */
export class RepetitionDetector {
  #tokenizer;
  #prompt;
  #span;
  #nextLook;
  /** @type {number[]} */
  #tokens = [];
  /** @type {string | undefined} decoded when a loop is first suspected */
  #promptText;

  /**
   * @param {Tokenizer} tokenizer
   * @param {number[]} prompt
   * @param {number} span
   */
  constructor(tokenizer, prompt, span) {
    this.#tokenizer = tokenizer;
    this.#prompt = prompt;
    this.#span = span;
    this.#nextLook = span;
  }

  /**
   * Takes the next token, and says whether the text is now in a loop.
   * @param {number} token
   */
  add(token) {
    const tokens = this.#tokens;
    tokens.push(token);
    if (tokens.length < this.#nextLook) return false;
    this.#nextLook += TOKENS_BETWEEN_LOOKS;
    for (let period = 1; period <= Math.min(MAX_PERIOD, tokens.length / LEAST_REPEATS); period++) {
      const lastBreak = tokens.findLastIndex(
        (each, index) => each !== tokens[index + period] && index + period < tokens.length,
      );
      const surplus = tokens.length - lastBreak - 1 - Math.max(this.#span, LEAST_REPEATS * period);
      if (surplus >= 0) return !this.#isInPrompt(tokens.slice(-period), Math.floor(surplus / period) + 1);
    }
    return false;
  }

  /**
   * Whether the prompt has these tokens' text so many times in a row.
   * @param {number[]} passage
   * @param {number} times
   */
  #isInPrompt(passage, times) {
    this.#promptText ??= this.#text(this.#prompt);
    const text = this.#text(passage);
    for (const ignored of IGNORED) {
      const bare = text.replace(ignored, "");
      if (bare) return this.#promptText.replace(ignored, "").includes(bare.repeat(times));
    }
    return false;
  }

  /**
   * A passage may begin inside a character, whose start is then at its end.
   * @param {number[]} tokens
   */
  #text(tokens) {
    const bytes = tokens.flatMap((token) => [...this.#tokenizer.shownBytesOf(token)]);
    const torn = bytes.findIndex((byte) => (byte & 0xc0) !== 0x80);
    return new TextDecoder().decode(new Uint8Array([...bytes.slice(torn), ...bytes.slice(0, torn)]));
  }
}
