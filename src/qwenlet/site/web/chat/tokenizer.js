// Byte-level BPE on the tables that site/chat_settings.py writes. They are searched where they lie: as objects and
// maps, which is how tokenizer libraries hold them, Qwen's vocabulary takes over 100 MB of a phone's memory.

/** @import { TokenizerRules } from "./types.js" */

// Unicode's noncharacters. Inside the name of an added token, QUOTE keeps the name from being recognised.
const ESCAPE = "\ufdd0";
export const QUOTE = `${ESCAPE}\ufdd1`;
const OWN_ESCAPE = `${ESCAPE}\ufdd2`;

const MERGE_SIZE = 4; // numbers: left, right, rank and result
const LONGEST_WORD_BYTES = 2048; // merging takes quadratic time, so a longer word is cut

const utf8 = new TextEncoder();

/** The names of some added tokens. */
class Names {
  /** @param {string[]} names */
  constructor(names) {
    this.names = names.filter(Boolean).sort((a, b) => b.length - a.length);
    const escaped = this.names.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    this.pattern = new RegExp(escaped.join("|") || "(?!)", "gu");
  }

  /**
   * Marks each name, and the start of one at the text's end, which what is written next could complete.
   * @param {string} given
   */
  quote(given) {
    const text = given.replace(/\p{Surrogate}/gu, "\ufffd").replaceAll(ESCAPE, OWN_ESCAPE);
    const starts = new Set(Array.from(text.matchAll(this.pattern), (match) => match.index));
    const trimmed = text.trimEnd();
    for (let start = Math.max(trimmed.length - (this.names[0]?.length ?? 0), 0); start < trimmed.length; start++) {
      if (this.names.some((name) => name.startsWith(trimmed.slice(start)))) starts.add(start);
    }
    const cuts = [...starts].sort((a, b) => a - b).map((start) => start + widthAt(text, start));
    return [0, ...cuts].map((start, index) => text.slice(start, cuts[index])).join(QUOTE);
  }
}

/**
 * How many code units the character at an index takes.
 * @param {string} text
 * @param {number} index
 */
function widthAt(text, index) {
  return (text.codePointAt(index) ?? 0) > 0xffff ? 2 : 1;
}

/**
 * A text as the matches of a pattern, and what lies between them.
 * @param {string} text
 * @param {RegExp} pattern
 */
function isolated(text, pattern) {
  const pieces = [];
  let done = 0;
  for (const match of text.matchAll(pattern)) {
    pieces.push(text.slice(done, match.index), match[0]);
    done = match.index + match[0].length;
  }
  pieces.push(text.slice(done));
  return pieces;
}

export class Tokenizer {
  #starts;
  #merges;
  #bytes;
  #nfc;
  #patterns;
  #addedNames;
  #controlNames;
  /** @type {Map<string, number>} the tokens that a word can start out as, by their bytes */
  #unmerged = new Map();

  /**
   * @param {TokenizerRules} rules
   * @param {ArrayBuffer} tables
   */
  constructor(rules, tables) {
    const [numTokens = 0, numMerges = 0] = new Uint32Array(tables, 0, 2);
    this.#starts = new Uint32Array(tables, 8, numTokens + 1);
    this.#merges = new Uint32Array(tables, 8 + this.#starts.byteLength, numMerges * MERGE_SIZE);
    this.#bytes = new Uint8Array(tables, this.#merges.byteOffset + this.#merges.byteLength);
    this.#nfc = rules.nfc;
    this.#patterns = rules.patterns.map((pattern) => new RegExp(pattern, "gu"));
    this.added = new Map(Object.entries(rules.added));
    this.controlIds = new Set(rules.control_ids);
    this.endIds = rules.end_ids.filter((token) => token >= 0 && token < numTokens);
    this.#addedNames = new Names([...this.added.keys()]);
    this.#controlNames = new Names([...this.added].filter(([, id]) => this.controlIds.has(id)).map(([name]) => name));
    const addedIds = new Set(this.added.values());
    for (let token = 0; token < numTokens; token++) {
      const size = (this.#starts[token + 1] ?? 0) - (this.#starts[token] ?? 0);
      if ((size === 1 || rules.whole_words) && !addedIds.has(token)) {
        this.#unmerged.set(String.fromCharCode(...this.bytesOf(token)), token);
      }
    }
  }

  /**
   * Marks the control tokens in a text, or with `markup` all added tokens, to be encoded as plain text.
   * @param {string} text
   */
  quote(text, markup = false) {
    return (markup ? this.#addedNames : this.#controlNames).quote(text);
  }

  /**
   * Tokenizes a text, in which the name of an added token is that token unless it is quoted.
   * @param {string} text
   */
  encode(text) {
    return isolated(text, this.#addedNames.pattern).flatMap((piece) => this.added.get(piece) ?? this.#plain(piece));
  }

  /**
   * The bytes that a token stands for, which may be part of a character.
   * @param {number} token
   */
  bytesOf(token) {
    return this.#bytes.subarray(this.#starts[token] ?? 0, this.#starts[token + 1] ?? 0);
  }

  /**
   * What a token adds to a reply's text, which for a control token is nothing.
   * @param {number} token
   */
  shownBytesOf(token) {
    return this.controlIds.has(token) ? new Uint8Array() : this.bytesOf(token);
  }

  /** @param {string} quoted */
  #plain(quoted) {
    const text = quoted.replaceAll(QUOTE, "").replaceAll(OWN_ESCAPE, ESCAPE);
    let words = [this.#nfc ? text.normalize("NFC") : text];
    for (const pattern of this.#patterns) words = words.flatMap((word) => isolated(word, pattern).filter(Boolean));
    const ids = [];
    for (const word of words) {
      const bytes = utf8.encode(word);
      for (let start = 0; start < bytes.length; start += LONGEST_WORD_BYTES) {
        ids.push(...this.#word(String.fromCharCode(...bytes.subarray(start, start + LONGEST_WORD_BYTES))));
      }
    }
    return ids;
  }

  /**
   * Applies the merge of the lowest rank, again and again.
   * @param {string} word with a character for each byte
   */
  #word(word) {
    const whole = this.#unmerged.get(word);
    if (whole !== undefined) return [whole];
    const ids = [...word].flatMap((byte) => this.#unmerged.get(byte) ?? []);
    const merges = ids.map((id, at) => this.#merge(id, ids[at + 1])); // of each token with the next
    while (true) {
      let at = 0;
      merges.forEach((merge, index) => {
        if (merge && merge.rank < (merges[at]?.rank ?? Infinity)) at = index;
      });
      const result = merges[at]?.result;
      if (result === undefined) return ids;
      ids.splice(at, 2, result);
      merges.splice(at, 2, this.#merge(result, ids[at + 1]));
      if (at > 0) merges[at - 1] = this.#merge(ids[at - 1], result);
    }
  }

  /**
   * Finds the merge of two tokens, by bisection.
   * @param {number | undefined} left
   * @param {number | undefined} right
   */
  #merge(left, right) {
    if (left === undefined || right === undefined) return null;
    const table = this.#merges;
    let low = 0;
    let high = table.length / MERGE_SIZE;
    while (low < high) {
      const middle = (low + high) >> 1;
      const at = middle * MERGE_SIZE;
      const order = (table[at] ?? 0) - left || (table[at + 1] ?? 0) - right;
      if (order === 0) return { rank: table[at + 2] ?? 0, result: table[at + 3] ?? 0 };
      if (order < 0) low = middle + 1;
      else high = middle;
    }
    return null;
  }
}
