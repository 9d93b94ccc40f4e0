"""Finds stop strings in an answer that comes in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self.release() + text
        hits = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if hits:
            at, self.found = min(hits)
            return text[:at]
        at = min((_start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self.held = text[at:]
        return text[:at]

    def release(self) -> str:
        """Gives up the text that was held back."""
        held = self.held
        self.held = ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of the text begins that is a start of the stop string."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
