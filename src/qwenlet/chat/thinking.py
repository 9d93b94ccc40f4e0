"""Closes reasoning that would otherwise leave no answer."""

from qwenlet.chat.repetition import LoopWatch, PromptText

CLOSING = "\n</think>\n\n"
CLOSING_TOKENS = 3
DEFAULT_BUDGET = 8192
LOOP_TOKENS = 128  # so that a row of zeros or a phrase said twice is not a loop


def budget(asked: int | None, max_tokens: int) -> int:
    """The most tokens of reasoning. Any budget leaves some room for the answer.

    By default that room is a quarter of `max_tokens`, or of a small one, half.
    """
    if asked is None:
        room = max(max_tokens // 4, min(max_tokens // 2, 256))
        asked = min(DEFAULT_BUDGET, max_tokens - room)
    least_room = min(max_tokens // 2, 64)
    return min(asked, max_tokens - least_room - CLOSING_TOKENS)


class ThoughtWatch:
    """Follows the reasoning, token by token."""

    def __init__(self, max_tokens: int, prompt: PromptText) -> None:
        self._tokens_left = max_tokens
        self._loops = LoopWatch(prompt, LOOP_TOKENS)
        self._in_loop = False

    def add(self, token: int) -> None:
        self._tokens_left -= 1
        self._in_loop = self._loops.add(token)

    def verdict(self) -> str | None:
        """Why the reasoning must end now, if it must: budget or repetition."""
        if self._tokens_left <= 0:
            return "budget"
        return "repetition" if self._in_loop else None
