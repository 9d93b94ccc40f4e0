// JSON as the models know it from their training: written by Python, and read with some lenience.

/** @import { Json, JsonObject } from "../types.js" */

export const MAX_NESTING = 64;
export const JSON_STRING = /"(?:[^"\\]|\\.)*"/gs;

const PYTHON_STRING = /'(?:[^'\\]|\\.)*'/gs;
const UNPRINTABLE = /(?![ \ufdd0-\ufdd2])[\\\p{Other}\p{Separator}]/gu; // but for the tokenizer's marks of quoting
/** @type {Record<string, string>} */
const PYTHON_WORDS = { True: "true", False: "false", None: "null" };

/**
 * @param {unknown} value
 * @returns {value is JsonObject}
 */
export function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/**
 * Whether a value is nested so little that walking it cannot overflow the stack.
 * @param {unknown} value
 * @returns {boolean}
 */
export function isShallow(value, depth = MAX_NESTING) {
  if (typeof value !== "object" || value === null) return true;
  return depth > 0 && Object.values(value).every((item) => isShallow(item, depth - 1));
}

/**
 * @param {Json} value
 * @param {(value: null | boolean | number | string) => string} scalar
 * @returns {string}
 */
function spaced(value, scalar) {
  if (Array.isArray(value)) return `[${value.map((item) => spaced(item, scalar)).join(", ")}]`;
  if (!isObject(value)) return scalar(value);
  const members = Object.entries(value).map(([key, item]) => `${scalar(key)}: ${spaced(item, scalar)}`);
  return `{${members.join(", ")}}`;
}

/**
 * As Python's `json.dumps`.
 * @param {Json} value
 */
export function dumps(value) {
  return spaced(value, JSON.stringify);
}

/**
 * As Python's `str`.
 * @param {Json} value
 */
export function str(value) {
  return typeof value === "string" ? value : spaced(value, repr);
}

/** @param {null | boolean | number | string} value */
function repr(value) {
  if (typeof value !== "string") {
    return Object.keys(PYTHON_WORDS).find((word) => PYTHON_WORDS[word] === String(value)) ?? String(value);
  }
  const quote = value.includes("'") && !value.includes('"') ? '"' : "'";
  return quote + value.replace(UNPRINTABLE, pythonEscape).replaceAll(quote, `\\${quote}`) + quote;
}

/** @param {string} character */
function pythonEscape(character) {
  if ("\\\n\r\t".includes(character)) return JSON.stringify(character).slice(1, -1);
  const digits = (character.codePointAt(0) ?? 0).toString(16);
  if (digits.length <= 2) return `\\x${digits.padStart(2, "0")}`;
  return digits.length <= 4 ? `\\u${digits.padStart(4, "0")}` : `\\U${digits.padStart(8, "0")}`;
}

/**
 * The value that a text spells in JSON, or undefined. Strings may hold line breaks. A whole number that JavaScript
 * would round becomes a string of its digits.
 * @param {string} text
 * @returns {Json | undefined}
 */
export function parsed(text) {
  const exact = text.replace(new RegExp(`${JSON_STRING.source}|-?\\d[\\d.eE+-]*`, "gs"), (token) => {
    if (token[0] === '"') return token.replace(/\p{Control}/gu, (control) => JSON.stringify(control).slice(1, -1));
    return /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${token}"` : token;
  });
  try {
    const value = JSON.parse(exact, (_, item) => {
      if (typeof item === "number" && !Number.isFinite(item)) throw new RangeError("JSON has no infinity.");
      return item;
    });
    return isShallow(value) ? value : undefined;
  } catch {
    return undefined;
  }
}

/**
 * The list or the object that a text spells in Python, or undefined.
 * @param {string} text
 */
export function parsedPython(text) {
  const tokens = new RegExp(`${JSON_STRING.source}|${PYTHON_STRING.source}|True|False|None|,\\s*(?=[\\]}])`, "gs");
  const json = text.replace(tokens, (token) => {
    if (token[0] === ",") return "";
    const inside = token.slice(1, -1).replace(/\\.|"/gs, (mark) => ({ "\\'": "'", '"': '\\"' })[mark] ?? mark);
    return PYTHON_WORDS[token] ?? `"${inside}"`;
  });
  return /^[[{]/.test(text) ? parsed(json) : undefined;
}

/**
 * The object that a text begins with, or null.
 * @param {string} text
 */
export function leadingObject(text) {
  let depth = 0;
  for (const match of text.matchAll(new RegExp(`${JSON_STRING.source}|[{}]`, "gs"))) {
    if (match[0] === "{") depth += 1;
    if (match[0] === "}") depth -= 1;
    if (depth > 0) continue;
    const value = parsed(text.slice(0, match.index + 1).trim());
    return isObject(value) ? value : null;
  }
  return null;
}
