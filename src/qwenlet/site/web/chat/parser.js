// Splits generated text into reasoning, content and tool calls as it streams. It follows chat/parser.py.

/** @import { ReplyData, Step } from "../types.js" */
import { CallParser, FUNCTION, GAP, jsonCall, NAME, readJsonBody, unquoted } from "./calls.js";
import { AT_END, END, Pattern, Scanner } from "./scanner.js";
import { Signature } from "./signatures.js";

/** @param {string} tag */
function anyStartOf(tag) {
  return Array.from(tag, (_, index) => tag.slice(0, index + 1)).join("|");
}

const CALL_OPENINGS = [
  `<tool_call>${GAP}${FUNCTION}(?<name>${NAME})>`,
  `^${FUNCTION}(?<bareName>${NAME})>`,
  `<tool_call>${GAP}(?=(?<json>\\{))`,
];
// The start of a call, with which the text ends.
const BROKEN_OPENINGS = [
  `(?:<tool_call>${GAP}|^)(?:${FUNCTION}[^<>\\n\\ud800]{0,256}|${anyStartOf("<function")})`,
  `<tool_call>${GAP}`,
  `^(?:${anyStartOf("<tool_call")})`,
];
const THOUGHT_OPENING = new Pattern(`${GAP}<think>`);
const THOUGHT_END = new Pattern("</think>", AT_END);
const THOUGHT_END_OR_CALL = new Pattern(...CALL_OPENINGS, "</think>", AT_END);
const CLOSED_AGAIN = new Pattern(`${GAP}</think>`); // as SmolLM3 writes after a tool's result
const TEXT_END = new Pattern(AT_END);
const TEXT_END_OR_CALL = new Pattern(...CALL_OPENINGS, `(?<broken>${BROKEN_OPENINGS.join("|")})?${AT_END}`);
const CLOSING_TAG = new Pattern(`${GAP}(?:</tool_call>|</function>|</parameter>)`);
const BROKEN_CLOSING = new Pattern(`${GAP}(?:${anyStartOf("</tool_call")})${AT_END}`);

/** @returns {ReplyData} */
export function emptyReply() {
  return {
    content: "",
    reasoning: "",
    tool_calls: [],
    finish_reason: "stop",
    usage: {
      prompt_tokens: 0,
      completion_tokens: 0,
      cached_tokens: 0,
      reasoning_tokens: 0,
      prompt_seconds: 0,
      completion_seconds: 0,
    },
    stop: null,
    thinking_cut: null,
    answer_cut: null,
    notices: [],
  };
}

/**
 * Returns a function that passes text on without the line breaks before it or the white space after it.
 * @param {(text: string) => void} emit
 */
function trimming(emit) {
  let held = "";
  let started = false;
  return (/** @type {string} */ piece) => {
    const text = held + piece;
    const body = text.trimEnd();
    if (body) {
      emit(started ? body : body.replace(/^\s*\n/, ""));
      started = true;
    }
    held = text.slice(body.length);
  };
}

/** Builds a reply from pieces of text. The result does not depend on where they are cut. */
export class ReplyParser {
  reply = emptyReply();
  inReasoning = false;
  inCall = false;
  #signatures;
  #send;
  #steps;
  #scanner = new Scanner();
  #cutShort = false;
  #heldThought = ""; // reasoning from a call onwards, until it is known whether the call is meant
  #thought = trimming((text) => this.#add("reasoning", text));
  #answer = trimming((text) => this.#add("content", text));

  /**
   * @param {Map<string, Signature>} signatures with none, no markup is a call
   * @param {"thought" | "either" | "answer" | "raw"} start what the text begins with; raw text has no markup at all
   * @param {(event: Step) => unknown} send
   */
  constructor(signatures, start, send) {
    this.#signatures = signatures;
    this.#send = send;
    this.inReasoning = start === "thought";
    this.#steps = start === "raw" ? this.#plainText() : this.#parse(start !== "answer");
  }

  /** @param {string} text */
  feed(text) {
    this.#scanner.feed(text);
    this.#steps.next();
  }

  /** @param {ReplyData["finish_reason"]} reason */
  finish(reason) {
    this.#cutShort = reason !== "stop";
    this.feed(END);
    this.reply.finish_reason = this.reply.tool_calls.length && reason === "stop" ? "tool_calls" : reason;
  }

  *#plainText() {
    yield* this.#scanner.until(TEXT_END, (text) => this.#add("content", text));
  }

  /** @param {boolean} mayOpenThought */
  *#parse(mayOpenThought) {
    if (mayOpenThought && (yield* this.#scanner.skip(THOUGHT_OPENING))) this.inReasoning = true;
    if (this.inReasoning) {
      yield* this.#reasoning();
      this.inReasoning = false;
      yield* this.#scanner.skip(CLOSED_AGAIN);
    }
    yield* this.#answerAndCalls();
    this.#releaseThought(!this.#cutShort);
  }

  *#reasoning() {
    const pattern = this.#signatures.size ? THOUGHT_END_OR_CALL : THOUGHT_END;
    const match = yield* this.#scanner.until(pattern, this.#thought, this.#isMarkup);
    if (match[0] === "</think>" || match.groups?.end) return;
    this.#heldThought = match[0];
    yield* this.#scanner.until(THOUGHT_END, (text) => {
      this.#heldThought += text;
    });
  }

  *#answerAndCalls() {
    const pattern = this.#signatures.size ? TEXT_END_OR_CALL : TEXT_END;
    while (true) {
      const match = yield* this.#scanner.until(pattern, this.#answer, this.#isMarkup);
      const { name, bareName, json, end } = match.groups ?? {};
      if (end) return;
      this.inCall = true;
      yield* json ? this.#callInJson(match[0]) : this.#callInTags(unquoted(name ?? bareName ?? ""));
      this.inCall = false;
    }
  }

  /**
   * Prose that only mentions a tag is no call, whole or broken.
   * @param {RegExpExecArray} match
   */
  #isMarkup = (match) => {
    const { bareName, broken } = match.groups ?? {};
    if (bareName) return this.#signatures.has(unquoted(bareName));
    if (broken && !this.#cutShort) return match.input[match.index - 1] === "\n" && broken.startsWith("<tool_call>");
    return true;
  };

  /** @param {string} name */
  *#callInTags(name) {
    const parser = this.#beginCall(name);
    if (yield* parser.readTags(this.#scanner, () => this.#cutShort)) yield* this.#endCall(parser);
  }

  /** @param {string} opening */
  *#callInJson(opening) {
    const { body, closing } = yield* readJsonBody(this.#scanner);
    const call = jsonCall(body);
    if (call && this.#signatures.has(call.name)) {
      const parser = this.#beginCall(call.name);
      parser.takeJson(call.values);
      yield* this.#endCall(parser);
    } else if (closing || !this.#cutShort) {
      this.#answer(opening + body + closing);
    }
  }

  /** @param {string} name */
  #beginCall(name) {
    this.#releaseThought();
    return new CallParser(name, this.#signatures.get(name) ?? new Signature({}), this.#send);
  }

  /** @param {CallParser} parser */
  *#endCall(parser) {
    this.reply.tool_calls.push(parser.call);
    while (yield* this.#scanner.skip(CLOSING_TAG));
    yield* this.#scanner.skip(BROKEN_CLOSING);
  }

  /** Passes on the reasoning that was held. A whole call in it counts if the turn has nothing else to show. */
  #releaseThought(callsCount = false) {
    const held = this.#heldThought;
    this.#heldThought = "";
    if (held && callsCount) {
      /** @type {Step[]} */
      const events = [];
      const inner = new ReplyParser(this.#signatures, "answer", (event) => events.push(event));
      inner.feed(held);
      inner.finish("length");
      const calls = inner.reply.tool_calls;
      if (calls.length) {
        this.#thought(`\n\n${inner.reply.content}`);
        for (const event of events) if ("call" in event && calls.includes(event.call)) this.#send(event);
        this.reply.tool_calls.push(...calls);
        return;
      }
    }
    this.#thought(held);
  }

  /**
   * @param {"reasoning" | "content"} kind
   * @param {string} text
   */
  #add(kind, text) {
    if (kind === "content") this.#releaseThought();
    this.reply[kind] += text;
    this.#send({ kind, text });
  }
}
