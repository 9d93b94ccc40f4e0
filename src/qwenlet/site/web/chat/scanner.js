// Reads text that comes in pieces, for parsers that are written as generators and pause when they need more.
// Text that could still become a match is held back, so the result does not depend on how the input is split.

export const END = "\ud800"; // appended when the text is over; no valid text has it
export const AT_END = "(?=(?<end>\\ud800))";

// The parts of a pattern: the opening of a group, a count or another operator, or else one character to match.
const PART = /\(\?(?:[:=]|<\w+>)|\{\d+,\d+\}|[()|?^]|(?<character>\[[^\]]+\]|\\u\w{4}|\\.|.)/g;

/** A regular expression that can also tell where a match may be beginning. `^` is the start of a line. */
export class Pattern {
  /** @param {string[]} alternatives */
  constructor(...alternatives) {
    const source = alternatives.join("|");
    /** @param {(character: string) => string} rewrite */
    const compiled = (rewrite) => {
      const rewritten = source.replace(PART, (part, character) => {
        if (part === "^") return "(?<=\\n)";
        return character ? rewrite(character) : part;
      });
      return new RegExp(rewritten, "gu");
    };
    this.whole = compiled((character) => character);
    this.begun = compiled((character) => `(?:${character}|$)`); // the text's end stands in for whatever is missing
  }
}

export class Scanner {
  #text = "\n"; // one character stays behind, for `^` to see
  #at = 1;

  /** @param {string} text */
  feed(text) {
    this.#text = this.#text.slice(this.#at - 1) + text;
    this.#at = 1;
  }

  /**
   * Gives `take` the text before the next match that counts, and passes the match. Every pattern must match at END.
   * @param {Pattern} pattern
   * @param {(text: string) => unknown} take
   * @param {(match: RegExpExecArray) => boolean} counts
   * @returns {Generator<void, RegExpExecArray>}
   */
  *until(pattern, take, counts = () => true) {
    while (true) {
      const match = this.#search(pattern.whole);
      this.#pass((match ?? this.#search(pattern.begun))?.index ?? this.#text.length, take);
      if (!match) {
        yield;
      } else if (counts(match)) {
        this.#at += match[0].length;
        return match;
      } else {
        this.#pass(this.#at + 1, take);
      }
    }
  }

  /**
   * Passes over a match if one comes next.
   * @param {Pattern} pattern
   * @returns {Generator<void, boolean>}
   */
  *skip(pattern) {
    while (true) {
      const match = this.#search(pattern.whole);
      if (match?.index === this.#at) {
        this.#at += match[0].length;
        return true;
      }
      if (this.#search(pattern.begun)?.index !== this.#at) return false;
      yield;
    }
  }

  /** @param {RegExp} expression */
  #search(expression) {
    expression.lastIndex = this.#at;
    return expression.exec(this.#text);
  }

  /**
   * @param {number} end
   * @param {(text: string) => unknown} take
   */
  #pass(end, take) {
    if (end <= this.#at) return;
    take(this.#text.slice(this.#at, end));
    this.#at = end;
  }
}
