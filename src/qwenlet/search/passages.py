"""Splits a page into passages that fit the embedding model, at the most natural breaks."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

PASSAGE_TOKENS = 200
PASSAGE_CHARACTERS = 2000  # some tokenizers make one token of any run of spaces, or of any unknown word
OVERLAP_TOKENS = 16  # repeated after a cut within a sentence
WINDOW_CHARACTERS = 40_000  # tokenized at a time, so that a long text takes no more memory

# Best first: before a heading, between paragraphs, between a table's rows, after a sentence, and after a line.
BREAKS = [
    re.compile(pattern) for pattern in (r"\n(?=#{1,6} )", r"\n\s*\n", r"\n(?=\|)", r"[.!?।؟][\"'”)]?\s|[。!?]", r"\n")
]
_SPACE = re.compile(r"\s")
_TABLE = re.compile(r"^(\|.*\n\|[ :|-]+\n)(?:\|.*\n?)*+", re.MULTILINE)

TokenStarts = Callable[[str], list[int]]


class Splitter:
    def __init__(self, token_starts: TokenStarts, room: int) -> None:
        """`room` is the most tokens that the model takes. A third is kept for a table's head and for rounding."""
        self._token_starts = token_starts
        self._size = max(min(PASSAGE_TOKENS, room * 2 // 3), 1)
        self._head_size = min(self._size // 2, room // 4)

    def split(self, text: str) -> Iterator[str]:
        """Yields passages that cover the text. One that begins within a table gets the table's head before it."""
        tables = _TABLE.finditer(text)
        table = next(tables, None)
        for start, end in self._ranges(text):
            while table and table.end() <= start:
                table = next(tables, None)
            passage = text[start:end].strip()
            if table and table.end(1) <= start and len(self._token_starts(table[1])) <= self._head_size:
                yield table[1] + passage
            elif passage:
                yield passage

    def _ranges(self, text: str) -> Iterator[tuple[int, int]]:
        start = 0
        while start < len(text):
            window_end = start + WINDOW_CHARACTERS
            starts = [start + offset for offset in self._token_starts(text[start:window_end])]
            while start < min(len(text), window_end - 2 * PASSAGE_CHARACTERS):
                end, following = self._cut(text, start, starts)
                yield start, end
                start = following

    def _cut(self, text: str, start: int, starts: list[int]) -> tuple[int, int]:
        """Returns where the passage that begins at `start` ends, and where the next one begins."""
        limit = min(len(text), start + PASSAGE_CHARACTERS)
        past = bisect_left(starts, start) + self._size
        if past < len(starts):
            limit = min(limit, max(starts[past], start + 1))
        if limit == len(text):
            return limit, limit
        earliest = start + (limit - start) // 3
        for pattern in BREAKS:
            if ends := [match.end() for match in pattern.finditer(text, earliest, limit)]:
                return ends[-1], ends[-1]
        spaces = [match.end() for match in _SPACE.finditer(text, earliest, limit)]
        end = spaces[-1] if spaces else limit
        overlap = starts[max(bisect_left(starts, end) - OVERLAP_TOKENS, 0)] if starts else end
        if not earliest < overlap < end:
            return end, end
        return end, next((space for space in spaces if space >= overlap), overlap)
