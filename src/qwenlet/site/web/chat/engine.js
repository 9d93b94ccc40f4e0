// Answers one request at a time, from its pictures and its prompt to the last token.

/** @import { Machine } from "../machine/machine.js" */
/** @import { Feeding } from "../machine/types.js" */
/** @import { ReplyData, Step } from "../types.js" */
/** @import { SeenPicture } from "./pictures.js" */
/** @import { Tokenizer } from "./tokenizer.js" */
/** @import { ChatRequest, Manifest, Prompt } from "./types.js" */
import { nextTask } from "../machine/machine.js";
import { Generation } from "./generation.js";
import { PictureReader } from "./pictures.js";
import { PromptBuilder } from "./prompt.js";
import { Sequence } from "./sequence.js";

const CHUNK_TOKENS = 128; // of a prompt, between two looks at whether it is cancelled

export class Engine {
  #manifest;
  #tokenizer;
  #prompter;
  #sequence;
  #pictures;

  /**
   * @param {Manifest} manifest
   * @param {Tokenizer} tokenizer
   * @param {Machine} machine
   */
  constructor(manifest, tokenizer, machine) {
    this.machine = machine;
    this.#manifest = manifest;
    this.#tokenizer = tokenizer;
    this.#prompter = new PromptBuilder(tokenizer, manifest.chat, manifest.context);
    this.#pictures = new PictureReader(manifest);
    this.#sequence = new Sequence(machine);
  }

  /**
   * @param {ChatRequest} request
   * @param {(event: Step) => unknown} send
   * @param {AbortSignal} signal
   * @returns {Promise<ReplyData>}
   */
  async answer(request, send, signal) {
    const { pictures, notices } = await this.#pictures.read(request);
    const sizes = pictures.map(({ numTokens }) => numTokens);
    const prompt = this.#prompter.build(request, sizes);
    const generation = new Generation(this.#tokenizer, this.#manifest, request, prompt, send);
    const { usage } = generation.reply;
    generation.reply.notices = notices;

    const ids = [...prompt.ids];
    const placed = pictures.map((seen, index) => ({ seen, start: prompt.picture_starts[index] ?? 0 }));
    for (const { seen, start } of placed) ids.fill(seen.id, start, start + seen.numTokens);
    this.#sequence.rewindFor(ids);
    usage.cached_tokens = this.#sequence.length;
    const report = () => send({ kind: "progress", num_read: Math.min(this.#sequence.length, ids.length), usage });

    try {
      report();
      const how = await this.#prefill(prompt, ids, placed, signal, report);
      let token = this.#choose(ids.slice(this.#sequence.length), generation, how);
      report();
      while (true) {
        const reason = generation.take(token);
        if (reason) return generation.finish(reason);
        await nextTask();
        signal.throwIfAborted();
        token = this.#choose([token], generation, {});
      }
    } catch (error) {
      if (error !== signal.reason) throw error;
      return generation.finish("cancelled");
    }
  }

  /**
   * Reads some tokens, and returns the next.
   * @param {number[]} tokens
   * @param {Generation} generation
   * @param {Feeding} how
   */
  #choose(tokens, generation, how) {
    const choice = generation.steer();
    if (typeof choice !== "number") return this.#sequence.next(tokens, choice, how);
    this.#sequence.feed(tokens, how);
    return choice;
  }

  /**
   * Reads the prompt but for its last chunk, with a snapshot at each mark. Returns how that chunk is to be read.
   * @param {Prompt} prompt
   * @param {number[]} ids
   * @param {{ seen: SeenPicture, start: number }[]} placed
   * @param {AbortSignal} signal
   * @param {() => unknown} report
   */
  async #prefill(prompt, ids, placed, signal, report) {
    const sequence = this.#sequence;
    const { limits } = this.#manifest.chat;
    // The same prompt again must read a token, to draw the next. One without marks may be continued or repeated.
    const marks = (prompt.marks.length ? prompt.marks : [ids.length]).map((mark) => Math.min(mark, ids.length - 1));
    const tailStart = marks.findLast((mark) => ids.length - mark <= limits.longest_tail) ?? ids.length;
    const prefillEnd = ids.length < limits.shortest_prefill ? 0 : tailStart;
    while (true) {
      const first = sequence.length;
      if (first > 0 && marks.includes(first)) sequence.save(marks);
      const end = Math.min(first + CHUNK_TOKENS, marks.find((mark) => mark > first) ?? ids.length);
      const pictures = [];
      for (const { seen, start } of placed) {
        if (start >= end || start + seen.numTokens <= first) continue;
        seen.encoded ??= await this.machine.encode(seen.pixels, signal);
        pictures.push({ start, picture: seen.encoded });
      }
      await nextTask();
      signal.throwIfAborted();
      const how = { prefill: first < prefillEnd, pictures };
      if (end === ids.length) return how;
      sequence.feed(ids.slice(first, end), how);
      report();
    }
  }
}
