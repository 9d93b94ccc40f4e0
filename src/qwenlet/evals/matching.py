"""Finds words, labels, letters, numbers and JSON in an answer's text."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from qwenlet.jobs.prompts.choices import letters_for, normal
from qwenlet.tables.rows import as_text
from qwenlet.tables.spelling import WrittenFloat, read_number

SPACED_LETTER = r"[^\W\u0e00-\uffff]"  # of the scripts that have spaces between words
NUMBER = re.compile(r"(?:(?<![\w.])-[$€£]?)?(?:\d+(?:[.,']\d+)*|\.\d+)(?:e[-+]?\d{1,3})?", re.ASCII)
SPACE_IN_A_NUMBER = re.compile(r"(?<=\d)[\u00a0\u202f\u2009](?=\d{3}(?!\d))")
ANSWER_MARK = re.compile(r"answer(?: is|\W*:)|\\boxed|####")
NEGATION = re.compile(
    r"(?:\b(?:not(?! only| just)|no|never|neither|nor|rather than|instead of)|n't)"
    r"(?: (?:a|an|the|any|about|really|in|of|to|for|related to|be))* [\"'*]*$"
)
NEGATION_CHARACTERS = 60  # before a phrase, in which a negation is looked for
MOST_JSON_STARTS = 50
JSON_SEARCH_CHARACTERS = 100_000
MOST_LABELS = 30
LONGEST_LABEL = 60  # characters
OTHER = "(other)"  # an answer that is no one label

Confusion = dict[str, dict[str, int]]  # how often each expected label got each answer


def parsed(value: Any) -> Any:
    """Returns the first JSON object or list in a text, which may have a fence or sentences around it."""
    if not isinstance(value, str):
        return value
    decoder = json.JSONDecoder(strict=False, parse_float=WrittenFloat)
    starts = [match.start() for match in re.finditer(r"[{\[]", value[:JSON_SEARCH_CHARACTERS])]
    for start in starts[:MOST_JSON_STARTS]:
        with suppress(ValueError, RecursionError):
            return decoder.raw_decode(value, start)[0]
    return None


def _pattern(phrase: str) -> str:
    """Matches a phrase as whole words, and not as a piece of a number."""
    before = rf"(?<!{SPACED_LETTER})(?<!\d[.,])" if re.match(SPACED_LETTER, phrase) else ""
    after = rf"(?!{SPACED_LETTER})(?![.,]\d)" if re.match(SPACED_LETTER, phrase[-1:]) else ""
    return before + re.escape(phrase) + after


def affirmed(text: str, phrases: Sequence[str]) -> list[str]:
    """Returns the phrases that a text has other than after "not" and its like. A longer one hides those inside it."""
    by_normal = {normal(phrase): phrase for phrase in phrases if normal(phrase)}
    if not by_normal:
        return []
    text = normal(text)
    longest_first = sorted(by_normal, key=len, reverse=True)
    found = []
    for match in re.finditer("|".join(map(_pattern, longest_first)), text):
        if not NEGATION.search(text, max(match.start() - NEGATION_CHARACTERS, 0), match.start()):
            found.append(by_normal[match[0]])
    return list(dict.fromkeys(found))


def chosen_letter(text: str, choices: Sequence[str]) -> str | None:
    """Returns the letter of the choice that an answer picks, if it picks one."""
    letters = letters_for(choices)
    texts = list(map(normal, choices))
    plain = re.sub(r"[*`$]|\\text", "", text).strip()
    if normal(text) in texts:
        return letters[texts.index(normal(text))]
    if re.fullmatch(rf"\W*[{letters}]\W*", plain, re.IGNORECASE):
        return re.sub(r"\W", "", plain).upper()
    letter = rf"([{letters}])\b(?<![AI](?= [a-z]))"  # not the words A and I
    for pattern in (rf"(?i:answer|boxed)(?i: is| would be)?(?i: option)?\W*{letter}", rf"^\(?{letter}[).:\n]"):
        if found := re.findall(pattern, plain):
            return str(found[-1])
    named = {letters[texts.index(choice)] for choice in affirmed(text, texts)}
    for candidates in (set(re.findall(rf"\b{letter}", plain)), named):
        if len(candidates) == 1:
            return str(candidates.pop())
    return None


def answered_number(text: str, decimal_mark: str | None) -> Decimal | None:
    """Returns the number that a whole text is. `1,234` has decimals only if the table's numbers do so."""
    marks = ",." if decimal_mark == "," and "," in text else ".,"
    readings = (read_number(text, mark) for mark in marks)
    return next((number for number in readings if number is not None), None)


def numbers_in(text: str, decimal_mark: str | None) -> Iterator[Decimal]:
    """Yields the numbers in a text."""
    text = unicodedata.normalize("NFKC", SPACE_IN_A_NUMBER.sub("", text)).replace("−", "-").lower()
    for spelled in NUMBER.findall(text):
        whole = answered_number(spelled, decimal_mark)
        pieces = [whole] if whole is not None else [read_number(piece, ".") for piece in spelled.split(",")]
        yield from (number for number in pieces if number is not None)


def final_number(text: str, decimal_mark: str | None) -> Decimal | None:
    """Returns the first number after "answer" or in a box, or else the last."""
    whole = None if text.lstrip().startswith("(") else answered_number(text.strip(' \n"*'), decimal_mark)
    if whole is not None:
        return whole
    _, *after_marks = ANSWER_MARK.split(text.lower())
    marked = list(numbers_in(after_marks[-1], decimal_mark)) if after_marks else []
    if marked:
        return marked[0]
    numbers = list(numbers_in(text, decimal_mark))
    return numbers[-1] if numbers else None


def distinct_labels(values: Iterable[Any]) -> list[str]:
    """Returns the different values, if they are few and short, and otherwise none."""
    labels: dict[str, str] = {}
    for value in values:
        text = as_text(value)
        labels.setdefault(normal(text), text)
        if isinstance(value, dict | list | float) or text.startswith(("{", "[")):
            return []
        if len(text) > LONGEST_LABEL or len(labels) > MOST_LABELS:
            return []
    return sorted(labels.values())


def picked_label(text: str, labels: Sequence[str]) -> str:
    """Returns the one label that an answer is or names."""
    same = [label for label in labels if normal(label) == normal(text)]
    named = same or affirmed(text, labels)
    return named[0] if len(named) == 1 else OTHER


def confusion_matrix(pairs: Sequence[tuple[str, str]], labels: Sequence[str]) -> Confusion:
    """Counts pairs of an expected label and a picked one."""
    columns = [*labels, OTHER] if any(picked == OTHER for _, picked in pairs) else labels
    matrix = {label: dict.fromkeys(columns, 0) for label in labels}
    for expected, picked in pairs:
        if expected in matrix:
            matrix[expected][picked] += 1
    return matrix
