"""Finds where a model's quote stands in a text, so that what is shown as a quote is the text's own."""

import re
import unicodedata

from propcache import cached_property
from rapidfuzz import fuzz

LEAST_SIMILARITY = 90  # of 100, for a quote with a slip in it
FEWEST_TO_SLIP = 10  # letters; in a shorter quote, any change makes another word
SPACED_WORD = re.compile(r"[^\W_\u0e00-\uffff]+")  # of the scripts that have spaces between words
NEGATIONS = {"no", "not", "never", "none", "nor", "cannot", "without", "nicht", "kein", "keine", "pas", "non"}
IGNORED = set("*_|#~`\\\"'“”„‘’«»")  # Markdown's marks and quotation marks, which a model drops or changes

Span = tuple[int, int]


class QuotedText:
    """A text in which quotes are looked up, whatever their letter case, spacing and Markdown."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _folded(self) -> tuple[str, list[int]]:
        return _fold(self.text)

    def find(self, quote: str) -> list[Span]:
        """Returns every span that is the quote, in whole words, or else the one that is it but for a slip.

        A slip is never in a number, and never drops or adds a negation.
        """
        text, origins = self._folded
        wanted, _ = _fold(quote.strip().rstrip(".,;:"))
        if not wanted:
            return []
        places = (match.start() for match in re.finditer(f"(?={re.escape(wanted)})", text))
        spans = [(origins[place], origins[place + len(wanted) - 1] + 1) for place in places]
        if whole := [span for span in spans if self._widened(span) == span]:
            return [self._with_ending(span, quote.strip()) for span in whole]
        if len(wanted) < FEWEST_TO_SLIP or len(wanted) > len(text):
            return []
        nearest = fuzz.partial_ratio_alignment(wanted, text, score_cutoff=LEAST_SIMILARITY)
        if not nearest:
            return []
        start, end = self._widened((origins[nearest.dest_start], origins[nearest.dest_end - 1] + 1))
        near = self.text[start:end]
        is_near = fuzz.ratio(wanted, _fold(near)[0]) >= LEAST_SIMILARITY and _facts(near) == _facts(quote)
        return [(start, end)] if is_near else []

    def _widened(self, span: Span) -> Span:
        """Returns a span that cuts no word and no number."""
        start, end = span
        while self._is_joined(start):
            start -= 1
        while self._is_joined(end):
            end += 1
        return start, end

    def _is_joined(self, place: int) -> bool:
        if not 0 < place < len(self.text):
            return False
        if SPACED_WORD.fullmatch(self.text, place - 1, place + 1):
            return True
        return any(re.fullmatch(r"\d[.,]\d", self.text[start : start + 3]) for start in (place - 1, max(place - 2, 0)))

    def _with_ending(self, span: Span, quote: str) -> Span:
        """Takes in the full stop that the quote ends with, if the text has it too."""
        start, end = span
        return start, end + (quote[-1] in ".,;:" and self.text[end : end + 1] == quote[-1])


def _fold(text: str) -> tuple[str, list[int]]:
    """Returns the characters that count, and the place of each in the text."""
    characters = []
    origins = []
    for place, character in enumerate(text):
        for folded in unicodedata.normalize("NFKD", character).casefold():
            if not (folded.isspace() or folded in IGNORED):
                characters.append("-" if unicodedata.category(folded) == "Pd" else folded)
                origins.append(place)
    return "".join(characters), origins


def is_negated(text: str) -> bool:
    """Whether a text has a word such as "not"."""
    return not NEGATIONS.isdisjoint(_facts(text))


def _facts(text: str) -> list[str]:
    """Returns the words that have a digit, and the negations."""
    words = re.findall(r"\w+", text.casefold().replace("n't", " not"))
    return [word for word in words if word in NEGATIONS or any(map(str.isdigit, word))]
