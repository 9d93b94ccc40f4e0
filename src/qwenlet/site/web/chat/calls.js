// Reads one tool call, in Qwen3.5's format or in the forms that the models slip into. It follows chat/call_parser.py.

/** @import { Json, JsonObject, Step, ToolCall } from "../types.js" */
/** @import { Scanner } from "./scanner.js" */
/** @import { Signature } from "./signatures.js" */
import { dumps, isObject, JSON_STRING, leadingObject } from "./json.js";
import { AT_END, Pattern } from "./scanner.js";

export const NAME = "[^<>\\n\\ud800]{1,256}";
export const GAP = "\\s{0,16}";
export const FUNCTION = "<function(?:=| name=)";
const PARAMETER = "<parameter(?:=| name=)";

const IN_CALL = new Pattern(`${PARAMETER}(?<key>${NAME})>`, "</function>", "</tool_call>", "(?=<tool_call>)", AT_END);
// A closing tag is markup only if markup follows it. Without one, the next tag at a line's start ends the value.
const VALUE_END = new Pattern(
  `\\n?</parameter>${GAP}(?=${PARAMETER}|</function>|</tool_call>|\\ud800)`,
  `\\n?(?=^</function>${GAP}(?:</tool_call>|\\ud800)|^${PARAMETER}(?<key>${NAME})>)`,
  AT_END,
);
const JSON_END = new Pattern("</tool_call>", "(?=<tool_call>)", AT_END);
const LINE_BREAK = new Pattern("\\n");

/**
 * Models sometimes quote a name as if it were an XML attribute.
 * @param {string} name
 */
export function unquoted(name) {
  return name.trim().replace(/^(["'])(.+)\1$/, "$2");
}

/** Reads a call from after its name, and sends its events. */
export class CallParser {
  #signature;
  #send;

  /**
   * @param {string} name
   * @param {Signature} signature
   * @param {(event: Step) => unknown} send
   */
  constructor(name, signature, send) {
    /** @type {ToolCall} */
    this.call = { id: `call_${crypto.randomUUID().replaceAll("-", "").slice(0, 24)}`, name, arguments: {} };
    this.#signature = signature;
    this.#send = send;
    send({ kind: "tool_call", call: this.call });
    this.#sendJson("{");
  }

  /**
   * Reads the parameters, and returns whether the call is whole: half a call must not be run.
   * @param {Scanner} scanner
   * @param {() => boolean} isCutShort
   * @returns {Generator<void, boolean>}
   */
  *readTags(scanner, isCutShort) {
    /** @type {string[]} */
    const between = [];
    let match = yield* scanner.until(IN_CALL, (text) => between.push(text));
    if (!match.groups?.key) this.#addAll(leadingObject(between.join("")) ?? {});
    while (match.groups?.key) {
      yield* this.#value(scanner, unquoted(match.groups.key), isCutShort);
      match = yield* scanner.until(IN_CALL, () => {});
    }
    if (match.groups?.end && isCutShort()) return false;
    this.#sendJson("}");
    return true;
  }

  /**
   * Takes all the arguments at once.
   * @param {JsonObject} values
   */
  takeJson(values) {
    this.#addAll(values);
    this.#sendJson("}");
  }

  /** @param {JsonObject} values */
  #addAll(values) {
    for (const [key, value] of Object.entries(values)) {
      const parameter = this.#signature.parameter(key);
      if (typeof value !== "string" || parameter.mayBeText) this.#add(key, value);
      else if (!parameter.isLeftOut(value)) this.#add(key, parameter.read(value));
    }
  }

  /**
   * @param {Scanner} scanner
   * @param {string} key
   * @param {() => boolean} isCutShort
   */
  *#value(scanner, key, isCutShort) {
    const parameter = this.#signature.parameter(key);
    let text = "";
    /** @param {string} piece */
    const take = (piece) => {
      text += piece;
      if (parameter.isText) this.#sendJson(dumps(piece).slice(1, -1));
    };
    /**
     * An opening tag ends the value only if it is that of a parameter that is still to come.
     * @param {RegExpExecArray} match
     */
    const isMarkup = (match) => {
      if (!match.groups?.key) return true;
      const following = unquoted(match.groups.key);
      return this.#signature.lists(following) && following !== key && !Object.hasOwn(this.call.arguments, following);
    };

    if (parameter.isText) this.#sendJson(`${this.#opening(key)}"`);
    yield* scanner.skip(LINE_BREAK);
    const match = yield* scanner.until(VALUE_END, take, isMarkup);
    if (match.groups?.end && isCutShort()) return;
    if (parameter.isText) this.#add(key, text, '"');
    else if (!parameter.isLeftOut(text)) this.#add(key, parameter.read(text));
  }

  /**
   * @param {string} key
   * @param {Json} value
   * @param {string} json what is still to be sent of it
   */
  #add(key, value, json = this.#opening(key) + dumps(value)) {
    this.call.arguments = { ...this.call.arguments, [key]: value }; // an assignment would obey the key `__proto__`
    this.#sendJson(json);
  }

  /** @param {string} key */
  #opening(key) {
    return `${Object.keys(this.call.arguments).length ? ", " : ""}${dumps(key)}: `;
  }

  /** @param {string} text */
  #sendJson(text) {
    this.#send({ kind: "arguments", call: this.call, text });
  }
}

/**
 * Reads what should be a call in JSON, as earlier Qwen releases wrote them. Returns it and its closing tag.
 * @param {Scanner} scanner
 */
export function* readJsonBody(scanner) {
  let body = "";
  /** @param {string} text */
  const take = (text) => {
    body += text;
  };
  /** @param {RegExpExecArray} match */
  const isOutsideStrings = (match) => Boolean(match.groups?.end) || !body.replace(JSON_STRING, "").includes('"');
  const [closing] = yield* scanner.until(JSON_END, take, isOutsideStrings);
  return { body, closing };
}

/**
 * The name and the arguments, if the text is a call.
 * @param {string} body
 */
export function jsonCall(body) {
  const { name, arguments: named, parameters, ...others } = leadingObject(body) ?? {};
  const given = named ?? parameters ?? others;
  const values = typeof given === "string" ? leadingObject(given) : given;
  return typeof name === "string" && isObject(values) ? { name, values } : null;
}
