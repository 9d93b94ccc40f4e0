"""Reads text that comes in pieces, for parsers that are written as generators and pause when they need more.

Text that could still become a match is held back, so the result does not depend on how the input is split.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

import regex

T = TypeVar("T")
Steps = Generator[None, None, T]

END = "\ud800"  # appended when the text is over; no valid text has it
AT_END = r"(?P<end>\ud800)"


@cache
def compiled(*alternatives: str) -> "regex.Pattern[str]":
    """Compiles a pattern when it is first needed, so that a request with no tools waits for none of theirs."""
    return regex.compile("|".join(alternatives), regex.MULTILINE)


class Scanner:
    """After a match, scanning goes on from the group `next` or `end` if it took part, and else from the match's end."""

    def __init__(self) -> None:
        self._text = "\n"  # one character stays behind, for `^` to see
        self._at = 1

    def feed(self, text: str) -> None:
        self._text = self._text[self._at - 1 :] + text
        self._at = 1

    @property
    def num_held(self) -> int:
        """How many characters have been fed and not yet passed."""
        return len(self._text.removesuffix(END)) - self._at

    def until(
        self,
        pattern: "regex.Pattern[str]",
        take: Callable[[str], object],
        counts: "Callable[[regex.Match[str]], bool]" = bool,
    ) -> "Steps[regex.Match[str]]":
        """Gives `take` the text before the next match that counts. Every pattern must match END."""
        while True:
            match = pattern.search(self._text, self._at, partial=True)
            self._pass(match.start() if match else len(self._text), take)
            if not match or match.partial:
                yield
            elif counts(match):
                self._step_over(match)
                return match
            else:
                self._pass(self._at + 1, take)

    def skip(self, pattern: "regex.Pattern[str]") -> Steps[bool]:
        """Passes over a match if one comes next."""
        match = pattern.match(self._text, self._at, partial=True)
        while match and match.partial:
            yield
            match = pattern.match(self._text, self._at, partial=True)
        if match:
            self._step_over(match)
        return bool(match)

    def _pass(self, end: int, take: Callable[[str], object]) -> None:
        if end > self._at:
            take(self._text[self._at : end])
            self._at = end

    def _step_over(self, match: "regex.Match[str]") -> None:
        groups = match.groupdict()
        self._at = next((match.start(name) for name in ("next", "end") if groups.get(name)), match.end())
