// One reply: says how each token is to be chosen, and turns the tokens into events.
// It follows chat/generation.py, chat/steering.py and engine/sampling.py.

/** @import { Choice } from "../machine/types.js" */
/** @import { ReplyData, Sampling, Step } from "../types.js" */
/** @import { Tokenizer } from "./tokenizer.js" */
/** @import { ChatRequest, Manifest, Options, Prompt, Settings } from "./types.js" */
import { ReplyParser } from "./parser.js";
import { RepetitionDetector } from "./repetition.js";
import { thinks } from "./request.js";
import { signaturesOf } from "./signatures.js";

const CLOSING_TOKENS = 3;

/**
 * The sampling options that were given, and the model's defaults for the rest.
 * @param {Settings} settings
 * @param {Options} options
 * @param {boolean} hasPictures
 */
export function samplingFor(settings, options, hasPictures) {
  const sampling = { ...settings.sampling[thinks(settings, options) ? 1 : 0][hasPictures ? 1 : 0] };
  for (const name of /** @type {(keyof Sampling)[]} */ (Object.keys(sampling))) {
    sampling[name] = options[name] ?? sampling[name];
  }
  // The model cards' penalty suits prose, and harms copying.
  if (sampling.temperature === 0) sampling.presence_penalty = options.presence_penalty ?? 0;
  return sampling;
}

/**
 * The most tokens of reasoning. Any budget leaves some room for the answer: by default a quarter, or of a little, half.
 * @param {number | undefined} asked
 * @param {number} maxTokens
 * @param {number} usual
 */
function thinkBudget(asked, maxTokens, usual) {
  if (asked === -1) return Infinity;
  const half = Math.floor(maxTokens / 2);
  const room = Math.max(Math.floor(maxTokens / 4), Math.min(half, 256));
  return Math.min(asked ?? Math.min(usual, maxTokens - room), maxTokens - Math.min(half, 64) - CLOSING_TOKENS);
}

/**
 * Returns a source of numbers in [0, 1) that a seed decides. It is SplitMix64.
 * @param {number} seed
 */
function seeded(seed) {
  let state = BigInt(seed);
  return () => {
    state = BigInt.asUintN(64, state + 0x9e3779b97f4a7c15n);
    let mixed = BigInt.asUintN(64, (state ^ (state >> 30n)) * 0xbf58476d1ce4e5b9n);
    mixed = BigInt.asUintN(64, (mixed ^ (mixed >> 27n)) * 0x94d049bb133111ebn);
    return Number((mixed ^ (mixed >> 31n)) >> 11n) / 2 ** 53;
  };
}

/** Holds back text that may be the start of a stop string. */
class StopStrings {
  held = "";
  /** @type {string | null} */
  found = null;

  /** @param {string | string[]} stops */
  constructor(stops) {
    this.stops = [stops].flat().filter(Boolean).sort();
  }

  /**
   * Returns the text that is now known to come before any stop string.
   * @param {string} piece
   */
  feed(piece) {
    const text = this.release() + piece;
    const hits = this.stops.filter((stop) => text.includes(stop));
    const [first] = hits.sort((a, b) => text.indexOf(a) - text.indexOf(b));
    if (first) {
      this.found = first;
      return text.slice(0, text.indexOf(first));
    }
    let at = 0;
    while (at < text.length && !this.stops.some((stop) => stop.startsWith(text.slice(at)))) at++;
    this.held = text.slice(at);
    return text.slice(0, at);
  }

  /** Gives up the text that was held back. */
  release() {
    const { held } = this;
    this.held = "";
    return held;
  }
}

export class Generation {
  #tokenizer;
  #prompt;
  #options;
  #sampling;
  #random;
  #maxTokens;
  #parser;
  #stops;
  #banned;
  #closing;
  #reasoningLeft; // tokens
  #reasoningLoops;
  #answerLoops;
  #inLoop = false;
  #utf8 = new TextDecoder("utf-8", { ignoreBOM: true });
  #started = performance.now();
  /** @type {number[]} the rest of the tokens that close the reasoning */
  #forced = [];
  /** @type {Map<number, number>} how often each token was generated */
  #counts = new Map();

  /**
   * @param {Tokenizer} tokenizer
   * @param {Manifest} manifest
   * @param {ChatRequest} request
   * @param {Prompt} prompt
   * @param {(event: Step) => unknown} send
   */
  constructor(tokenizer, { chat: settings, context }, { tools, options }, prompt, send) {
    const { limits } = settings;
    this.#tokenizer = tokenizer;
    this.#prompt = prompt;
    this.#options = options;
    this.#sampling = samplingFor(settings, options, prompt.picture_starts.length > 0);
    this.#random = options.seed === undefined ? Math.random : seeded(options.seed);
    this.#maxTokens = Math.min(options.max_tokens ?? Infinity, context - prompt.ids.length);
    this.#stops = new StopStrings(options.stop ?? []);
    this.#closing = tokenizer.encode(`\n</think>${settings.template?.gap_after_thought ?? "\n\n"}`);
    this.#reasoningLeft = thinkBudget(options.think_budget, this.#maxTokens, limits.think_budget);
    this.#reasoningLoops = new RepetitionDetector(tokenizer, prompt.ids, limits.reasoning_loop_tokens);
    this.#answerLoops = new RepetitionDetector(tokenizer, prompt.ids, limits.answer_loop_tokens);

    const callStart = tokenizer.added.get("<tool_call>");
    this.#banned = options.ignore_eos ? [...tokenizer.endIds] : [];
    if (tools.length && options.tool_choice === "none" && callStart !== undefined) this.#banned.push(callStart);

    const signatures = signaturesOf(options.tool_choice === "none" ? [] : tools);
    const start = prompt.thinking && !prompt.opens_thought ? "thought" : "either";
    this.#parser = new ReplyParser(signatures, prompt.raw ? "raw" : start, send);
    this.reply = this.#parser.reply;
    this.reply.usage.prompt_tokens = prompt.ids.length;
  }

  /**
   * The next token if it is forced, and otherwise how to draw it.
   * @returns {number | Choice}
   */
  steer() {
    const mustClose = this.#reasoningLeft <= 0 || this.#inLoop;
    if (mustClose && this.#parser.inReasoning && !this.#forced.length) {
      this.reply.thinking_cut = this.#reasoningLeft <= 0 ? "budget" : "repetition";
      this.#forced = [...this.#closing];
    }
    const isCopying = this.#parser.inCall && this.#options.presence_penalty === undefined;
    return (
      this.#forced[0] ?? {
        ...this.#sampling,
        uniform: this.#random(),
        counts: isCopying ? undefined : this.#counts,
        banned: this.#banned,
      }
    );
  }

  /**
   * Takes the token that was chosen, and returns the reason if that ends the reply.
   * @param {number} token
   */
  take(token) {
    this.#count(token);
    if (this.#tokenizer.endIds.includes(token)) return "stop";
    const { usage } = this.reply;
    const isFirst = usage.completion_tokens === 1;
    const opensThought = isFirst && this.#prompt.opens_thought && token === this.#tokenizer.added.get("<think>");
    const inReasoning = this.#parser.inReasoning || opensThought;
    if (this.#forced.length) {
      this.#forced.shift();
    } else if (inReasoning && this.#options.think_budget !== -1) {
      this.#reasoningLeft -= 1;
      this.#inLoop = this.#reasoningLoops.add(token);
    }

    const text = this.#utf8.decode(this.#tokenizer.shownBytesOf(token), { stream: true });
    const isAnswer = !inReasoning && !this.#parser.inCall && !this.#isGap(text);
    if (inReasoning) usage.reasoning_tokens += 1;
    this.#parser.feed(isAnswer ? this.#stops.feed(text) : this.#stops.release() + text);
    if (this.#stops.found !== null) return "stop";
    const guards = this.#options.loop_guard !== false && !this.#options.ignore_eos;
    if (guards && !inReasoning && this.#answerLoops.add(token)) this.reply.answer_cut = "repetition";
    return this.reply.answer_cut || usage.completion_tokens >= this.#maxTokens ? "length" : null;
  }

  /**
   * Ends the reply. A character that was cut in half is left out.
   * @param {ReplyData["finish_reason"]} reason
   */
  finish(reason) {
    this.reply.stop = this.#stops.found;
    this.#parser.feed(this.#stops.release());
    this.#parser.finish(reason);
    return this.reply;
  }

  /** @param {number} token */
  #count(token) {
    const { usage } = this.reply;
    const elapsed = (performance.now() - this.#started) / 1000;
    if (!usage.completion_tokens) usage.prompt_seconds = elapsed;
    usage.completion_tokens += 1;
    usage.completion_seconds = elapsed - usage.prompt_seconds;
    this.#counts.set(token, (this.#counts.get(token) ?? 0) + 1);
  }

  /**
   * Whether this is white space between the reasoning and the answer.
   * @param {string} text
   */
  #isGap(text) {
    const answerHasBegun = this.reply.content || this.reply.tool_calls.length || this.#stops.held;
    return this.reply.usage.reasoning_tokens > 0 && !answerHasBegun && /^\s+$/.test(text);
  }
}
