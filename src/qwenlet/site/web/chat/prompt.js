// Messages to token ids, with the places where a later prompt is likely to branch off. It follows chat/prompt.py.

/** @import { Json, JsonObject } from "../types.js" */
/** @import { Tokenizer } from "./tokenizer.js" */
/** @import { ChatRequest, CheckedMessage, Prompt, Settings, Tool, Turn } from "./types.js" */
import { refusal, tooLong } from "../errors.js";
import { formatOf, lastQuery, REPLY_HEADER } from "./format.js";
import { isObject } from "./json.js";
import { thinks } from "./request.js";

const PICTURE_PAD = "<|image_pad|>";
const PLACEHOLDER = `<|vision_start|>${PICTURE_PAD}<|vision_end|>`;
const SHORTEST_MARK = 32;
const MOST_CHARS_PER_TOKEN = 16; // over a whole prompt; prose has about 4

export class PromptBuilder {
  #tokenizer;
  #settings;
  #context;
  #format;

  /**
   * @param {Tokenizer} tokenizer
   * @param {Settings} settings
   * @param {number} context
   */
  constructor(tokenizer, settings, context) {
    this.#tokenizer = tokenizer;
    this.#settings = settings;
    this.#context = context;
    this.#format = formatOf(settings);
  }

  /**
   * The prompt for the next reply. Throws if it leaves the reply no room.
   * @param {ChatRequest} request
   * @param {number[]} pictureTokens how many each picture takes
   */
  build({ messages, tools, options }, pictureTokens) {
    const last = messages.at(-1);
    const continues = options.continue_reply && messages.length > 1 && last?.role === "assistant" && !last.calls.length;
    const think = !continues && thinks(this.#settings, options);
    const prompt = this.#nextReply(continues ? messages.slice(0, -1) : messages, tools, think, pictureTokens);
    if (continues) {
      prompt.ids = prompt.ids.concat(this.#encode(this.#tokenizer.quote(last.content)));
      prompt.raw = !tools.length;
    }
    if (!prompt.ids.length) throw refusal("The prompt is empty. Give it some text.");
    if (prompt.ids.length >= this.#context) throw tooLong(prompt.ids.length.toLocaleString("en"), this.#context);
    return prompt;
  }

  /**
   * @param {CheckedMessage[]} messages
   * @param {Tool[]} tools
   * @param {boolean} think
   * @param {number[]} pictureTokens
   * @returns {Prompt}
   */
  #nextReply(messages, tools, think, pictureTokens) {
    const { template, can_think: canThink, is_base: isBase } = this.#settings;
    const turns = messages.map((message) => this.#quotedMessage(message));
    const text = this.#format(turns, /** @type {Tool[]} */ (this.#quotedData(tools)), think);
    const { ids, starts } = this.#withPictures(this.#encode(text), pictureTokens);
    const prompt = { ids, picture_starts: starts, raw: isBase, thinking: false, opens_thought: false };
    if (isBase) return { ...prompt, marks: [] };

    const numReplies = messages.slice(lastQuery(messages) + 1).filter(({ role }) => role === "assistant").length;
    const marks = this.#marks(ids, numReplies);
    if (starts.length) marks.add((starts.at(-1) ?? 0) + (pictureTokens.at(-1) ?? 0) + 1); // for other questions on them
    if (text.trimEnd().endsWith("think>")) {
      prompt.thinking = text.trimEnd().endsWith("<think>");
    } else if (canThink && template?.leaves_thought_to_reply[think ? 1 : 0]) {
      prompt.thinking = true;
      prompt.opens_thought = true;
    }
    return { ...prompt, marks: [...marks].sort((a, b) => a - b) };
  }

  /** @param {string} text */
  #encode(text) {
    const least = Math.floor(text.length / MOST_CHARS_PER_TOKEN);
    if (least > this.#context) throw tooLong(`over ${least.toLocaleString("en")}`, this.#context);
    return this.#tokenizer.encode(text);
  }

  /**
   * Repeats each placeholder for as many tokens as its picture takes.
   * @param {number[]} tokens
   * @param {number[]} pictureTokens
   */
  #withPictures(tokens, pictureTokens) {
    /** @type {number[]} */
    const starts = [];
    if (!pictureTokens.length) return { ids: tokens, starts };
    const pad = this.#tokenizer.added.get(PICTURE_PAD);
    const ids = [];
    for (const token of tokens) {
      const count = token === pad ? (pictureTokens[starts.length] ?? 0) : 1;
      if (token === pad) starts.push(ids.length);
      for (let copy = 0; copy < count; copy++) ids.push(token);
    }
    if (starts.length !== pictureTokens.length) throw refusal("The model's chat format has no place for pictures.");
    return { ids, starts };
  }

  /**
   * The lengths at which a later prompt is likely to leave this one.
   * @param {number[]} ids
   * @param {number} repliesSinceQuery
   */
  #marks(ids, repliesSinceQuery) {
    const header = this.#tokenizer.encode(REPLY_HEADER);
    const turnStart = this.#tokenizer.added.get("<|im_start|>");
    const starts = ids.flatMap((token, index) => (token === turnStart ? [index] : []));
    const replyStarts = starts.filter((start) => header.every((token, index) => ids[start + index] === token));
    // Earlier replies lose their think blocks, so the next prompt leaves this one just after a reply's header:
    // the last one while a tool loop goes on, and the first since the query once the loop is over.
    const branching = [replyStarts.at(-1), replyStarts[Math.max(replyStarts.length - 1 - repliesSinceQuery, 0)]];
    const marks = new Set(branching.filter((start) => start !== undefined).map((start) => start + header.length));
    const [, second = 0] = starts;
    if (second >= SHORTEST_MARK && !replyStarts.includes(second)) marks.add(second); // chats share the system text
    return marks;
  }

  /**
   * A message whose text is quoted, and whose pictures are each one placeholder.
   * @param {CheckedMessage} message
   * @returns {Turn}
   */
  #quotedMessage({ role, parts, reasoning, calls }) {
    const tokenizer = this.#tokenizer;
    const texts = [""]; // between the pictures
    for (const part of parts) texts.push(typeof part === "string" ? texts.pop() + part : "");
    return {
      role,
      content: texts.map((text) => tokenizer.quote(text, role === "tool")).join(PLACEHOLDER),
      reasoning: reasoning && tokenizer.quote(reasoning),
      // A call's name and keys are written inside tags, where not even a tag such as `</tool_call>` belongs.
      calls: calls.map((call) => ({
        name: tokenizer.quote(call.name, true),
        arguments: this.#quotedMembers(call.arguments, true),
      })),
    };
  }

  /**
   * @param {Json} data
   * @returns {Json}
   */
  #quotedData(data) {
    if (typeof data === "string") return this.#tokenizer.quote(data);
    if (Array.isArray(data)) return data.map((item) => this.#quotedData(item));
    return isObject(data) ? this.#quotedMembers(data, false) : data;
  }

  /**
   * @param {JsonObject} object
   * @param {boolean} inTags
   */
  #quotedMembers(object, inTags) {
    const entries = Object.entries(object);
    return Object.fromEntries(
      entries.map(([key, item]) => [this.#tokenizer.quote(key, inTags), this.#quotedData(item)]),
    );
  }
}
