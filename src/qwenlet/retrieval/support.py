"""Finds the sentences and rows of some passages that an answer rests on."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath

from qwenlet.core.json import Json
from qwenlet.quotes import QuotedText, is_negated
from qwenlet.retrieval.index import Hit
from qwenlet.retrieval.passages import DELIMITED
from qwenlet.retrieval.ranking import STEM_LETTERS, term_weight, terms_of

LEAST_COVERED = 0.6  # of the words that an answer adds to its question
LEAST_ADDED = 0.15  # of those words, for one more quote
LEAST_RESTATED = 0.7  # of a question's words, in an answer that has no others
QUESTION_WEIGHT = 0.5  # of a word of the question, beside one of the answer
CONFIRMING = {"yes", "no", "not", "it", "they", "is", "are", "was", "were", "does", "do", "the", "a"}

# A full stop after an initial, as in "J. Smith", or before a small letter, ends no sentence. Nor does a wrapped line.
_SENTENCE_END = re.compile(
    r"(?<!\b[A-Z])(?<!\b[DMS][rst])(?<!\bMrs)[.!?।؟][\"'”)]?\s+(?![a-z\s])|[。！？]|\n(?=\s*\n|\s*(?:[-*+|]|\d+[.)]) )"
    r"|(?<=\|)\n"
)
_ASKS_FOR_A_FACT = re.compile(r"^(\w+ )?(who|whom|whose|what|when|where|which|why|how)\b", re.IGNORECASE)
_RULE = re.compile(r"[\s|:-]*")
_NUMBER = re.compile(r"\d+(?:[.,'’]\d+)*")
_LIST_MARK = re.compile(r"^\s*\d+[.)] ", re.MULTILINE)

_UNITS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEENS = ("ten", "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_WORD_VALUES = dict(zip((*_UNITS, *_TEENS, *_TENS), (*range(1, 20), *range(20, 100, 10))))
_UNDER_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[- ](?:{'|'.join(_UNITS)}))?|{'|'.join(_TEENS + _UNITS)})\b"
_UNDER_1000 = rf"{_UNDER_100}(?: hundred\b(?:(?: and)? {_UNDER_100})?)?"
_SPELLED_NUMBER = re.compile(rf"\b{_UNDER_1000}(?: thousand\b(?:(?: and)? {_UNDER_1000})?)?")


@dataclass(frozen=True)
class Quote:
    """Whole sentences or rows of a passage, in the document's own characters."""

    source: Hit
    start: int  # in the passage's text
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def file(self) -> str:
        return self.source.file

    @property
    def page(self) -> int | None:
        return self.source.page

    def as_json(self) -> Json:
        return {"text": self.text, "file": self.file, "page": self.page}


def has_rows(passage: Hit) -> bool:
    """Whether a passage holds rows of a table."""
    return _is_delimited(passage) or any(line.startswith("|") for line in passage.text.split("\n"))


def _is_delimited(passage: Hit) -> bool:
    return PurePosixPath(passage.attachment or passage.name).suffix.lower() in DELIMITED


def sentences_of(passage: Hit) -> Iterator[Quote]:
    """Yields each sentence or row of a passage."""
    text = passage.text
    ends = re.finditer("\n", text) if _is_delimited(passage) else _SENTENCE_END.finditer(text)
    for start, end in pairwise([0, *(match.end() for match in ends), len(text)]):
        part = text[start:end]
        if not _RULE.fullmatch(part):
            yield Quote(passage, end - len(part.lstrip()), start + len(part.rstrip()))


def in_context(quote: Quote) -> str:
    """A quote so that it can be read alone: after its headings, and with a column's name before each cell of a row."""
    before = quote.source.text[: quote.start].splitlines()
    names: list[str] = []
    cells: list[str] = []
    if _is_delimited(quote.source) and before:
        delimiter = max(",;\t", key=before[0].count)
        names, cells = (
            next(csv.reader(row.splitlines(), delimiter=delimiter)) for row in (before[0] or " ", quote.text)
        )
    elif quote.text.startswith("|"):
        heads = [head for head, line in pairwise(before) if "---" in line and _RULE.fullmatch(line)]
        names, cells = (re.split(r"(?<!\\)\|", row) for row in (heads[-1] if heads else "", quote.text))
    text = quote.text
    if names and len(names) == len(cells):
        text = ", ".join(f"{name.strip()}: {cell.strip()}" for name, cell in zip(names, cells) if cell.strip())
    headings = " > ".join(quote.source.headings)
    return f"{headings}\n{text}" if headings else text


def quotes_with_its_words(answer: str, question: str, passages: Sequence[Hit]) -> list[Quote]:
    """Returns the few sentences that have the words which an answer adds to its question, or none if too few are there.

    Of two that have the same, the one with more of the question's words is taken, and then the earlier one.
    """
    asked = _stems(question)
    missing = asked if _only_confirms(answer, question) else _added_terms(answer, question)
    total = _weight(missing)
    texts = {quote: in_context(quote) for passage in passages for quote in sentences_of(passage)}
    terms = {quote: _stems(text) | _spelled_numbers(text) for quote, text in texts.items()}
    quotes: list[Quote] = []
    while True:
        gains = {quote: _weight(own & missing) for quote, own in terms.items()}
        useful = [
            quote for quote, gain in gains.items() if gain > LEAST_ADDED * total or _has_digit(terms[quote] & missing)
        ]
        if not useful:
            return quotes if _weight(missing) <= (1 - LEAST_COVERED) * total else []
        best = max(useful, key=lambda quote: gains[quote] + QUESTION_WEIGHT * _weight(terms[quote] & asked))
        quotes.append(best)
        missing = missing - terms[best]


def is_plain_reading(answer: str, question: str, quotes: Sequence[Quote]) -> bool:
    """Whether quotes that have an answer's words say the same, as far as their negations tell."""
    are_negated = any(is_negated(quote.text) for quote in quotes)
    if _only_confirms(answer, question):
        return is_negated(answer) == are_negated
    return are_negated or is_negated(question) or not is_negated(answer)


def only_restates(answer: str, question: str) -> bool:
    """Whether an answer gives back the words of an English question that asks for a fact, and offers no choice."""
    if not _ASKS_FOR_A_FACT.match(question.strip()) or re.search(r"\b(or|between|of the two)\b", question):
        return False
    asked = _stems(question) - CONFIRMING
    return _only_confirms(answer, question) and _weight(_stems(answer) & asked) >= LEAST_RESTATED * _weight(asked)


def _added_terms(answer: str, question: str) -> set[str]:
    """A word that only begins like one of the question's is new too, unless the answer restates the question."""
    own = _stems(_LIST_MARK.sub("", answer)) - CONFIRMING
    words, asked = (set(re.findall(r"\w+", text.casefold())) for text in (answer, question))
    return own - _stems(question) or (own if words.isdisjoint(asked) else set())


def _only_confirms(answer: str, question: str) -> bool:
    """Whether an answer is made of its question's words, with yes or no, so that the question is what needs a quote."""
    return not _added_terms(answer, question)


def _stems(text: str) -> set[str]:
    """A text's terms, with a long word by its beginning alone, since an answer may inflect it."""
    return {term[:STEM_LETTERS] if term.isalpha() else term for term in terms_of(text)}


def _weight(terms: set[str]) -> float:
    return sum(map(term_weight, sorted(terms)))


def _has_digit(terms: set[str]) -> bool:
    return any(map(str.isdigit, "".join(terms)))


def quotes_in_copy(copied: str, passages: Sequence[Hit]) -> list[Quote]:
    """Returns the sentences that a model has copied, in whole or in part. What no passage has is dropped."""
    texts = [QuotedText(passage.text) for passage in passages]
    quotes: list[Quote] = []
    for line in copied.splitlines():
        # A model often introduces a quote, in which case it sets it in quotation marks.
        for part in [line, *re.findall(r'["“„«]([^"“”«»]+)["“”»]', line)]:
            wanted = re.sub(r"^\s*(?:\[\d+\]|[->\s])*", "", part)
            found = [(passage, span) for passage, text in zip(passages, texts) for span in text.find(wanted)]
            if found:
                passage, (start, end) = found[0]
                quotes += [quote for quote in sentences_of(passage) if quote.start < end and start < quote.end]
                break
    return list(dict.fromkeys(quotes))


def numbers_in(text: str) -> list[str]:
    """The numbers that a text writes in digits, but for those that count the items of a list."""
    return _NUMBER.findall(_LIST_MARK.sub("", text))


def numbers_not_in(text: str, numbers: Sequence[str]) -> list[str]:
    """Those of the numbers that a text does not have, however it groups, pads or spells them."""
    known = {_plain(form) for number in _NUMBER.findall(text) for form in (number, *_listed(number))}
    known |= _spelled_numbers(text)
    return [number for number in numbers if _plain(number) not in known]


def _spelled_numbers(text: str) -> set[str]:
    """In digits, the numbers under a million that a text writes in English words, as contracts do."""
    numbers = set()
    for spelled in _SPELLED_NUMBER.findall(" ".join(text.lower().split())):
        value = 0
        for word in re.split("[- ]", spelled):
            if word == "thousand":
                value *= 1000
            elif word == "hundred":
                value = value // 1000 * 1000 + value % 1000 * 100
            else:
                value += _WORD_VALUES.get(word, 0)
        numbers.add(str(value))
    return numbers


def _plain(number: str) -> str:
    ungrouped = re.sub(r"[.,'’](?=\d{3}(?!\d))", "", number)
    return re.sub(r"^0+(?=\d)|\.0+$", "", ungrouped.replace(",", "."))


def _listed(number: str) -> list[str]:
    """The parts of what may be a date, such as 01.03.2025."""
    parts = number.split(".")
    return parts if len(parts) == 3 else []
