"""Finds the names of added tokens, such as `<|im_end|>`, in text, and marks those that must stay text."""

import re
from collections.abc import Iterable, Iterator

# A lone surrogate, which no valid text has. Inside a token's name it keeps the name from being recognised.
QUOTE = "\ud800"
SURROGATES = re.compile("[\ud800-\udfff]")
WINDOW_CHARS = 1 << 16  # for one call of a regular expression, which holds the GIL


def valid_text(text: str) -> str:
    """Replaces lone surrogates, which JSON and Python allow and UTF-8 does not, by U+FFFD."""
    if text.isascii():
        return text
    windows = (text[start : start + WINDOW_CHARS] for start in range(0, len(text), WINDOW_CHARS))
    return "".join(SURROGATES.sub("\ufffd", window) for window in windows)


class AddedTokens:
    """The names of some added tokens."""

    def __init__(self, names: Iterable[str]) -> None:
        longest_first = sorted(filter(None, names), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._longest = max(map(len, longest_first), default=0)
        self._first_chars = {name[0] for name in longest_first}
        self._beginnings = {name[:length] for name in longest_first for length in range(1, len(name))}

    def find(self, text: str) -> Iterator[re.Match[str]]:
        """Yields each name in a text, in order."""
        position = 0
        while position < len(text):
            window_end = position + WINDOW_CHARS
            match = self._pattern.search(text, position, window_end + self._longest)
            if match and match.start() < window_end:
                yield match
                position = match.end()
            else:
                position = window_end

    def quote(self, text: str) -> str:
        """Marks each name in a text, so that `find` passes over it.

        The beginning of a name at the text's end is marked too, since whatever is written next could complete it.
        """
        text = valid_text(text)
        starts = [match.start() for match in self.find(text)]
        pieces = []
        done = 0
        for start in sorted({*starts, *self._unfinished(text)}):
            pieces.append(text[done : start + 1])
            done = start + 1
        pieces.append(text[done:])
        return QUOTE.join(pieces)

    def _unfinished(self, text: str) -> list[int]:
        """Where a name begins that the text's end cuts short. Chat formats strip trailing white space."""
        trimmed = text.rstrip()
        first = max(len(trimmed) - self._longest, 0)
        ending = trimmed[first:]
        if self._first_chars.isdisjoint(ending):
            return []
        return [first + offset for offset in range(len(ending)) if ending[offset:] in self._beginnings]
