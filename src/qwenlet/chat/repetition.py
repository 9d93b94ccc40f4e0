"""Tells when generated text has fallen into a loop."""

import codecs
import re
from collections.abc import Sequence

import numpy as np

from qwenlet.checkpoint.tokenizer import Tokenizer

MAX_PERIOD = 256  # tokens
LEAST_REPEATS = 4
TOKENS_BETWEEN_LOOKS = 16
PROMPT_TOKENS_PER_STEP = 2048  # decoding a long prompt at once would hold up the engine's other streams
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # of UTF-8

# A copy may be laid out anew, so a passage is looked for by its letters and digits, or failing those by its marks.
IGNORED = (re.compile(r"[\W_]+"), re.compile(r"\s+"), re.compile("\r"))


class PromptText:
    """A prompt's text, to look repeated passages up in. It is decoded only when a loop is suspected."""

    def __init__(self, tokenizer: Tokenizer, ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._ids = ids
        self._num_decoded = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._versions = ["" for _ in IGNORED]

    def may_hold(self, passage: Sequence[int], times: int) -> bool:
        """Whether the prompt has these tokens' text so many times in a row. True until all of it is decoded."""
        self._decode_more()
        if not self.is_decoded:
            return True
        spelled = self._spelled(passage)
        torn = len(spelled) - len(spelled.lstrip(CONTINUATION_BYTES))  # the passage may begin inside a character
        text = (spelled[torn:] + spelled[:torn]).decode(errors="replace")
        for ignored, version in zip(IGNORED, self._versions):
            if bare := ignored.sub("", text):
                return bare * times in version
        return False

    def _spelled(self, tokens: Sequence[int]) -> bytes:
        tokenizer = self._tokenizer
        return b"".join(tokenizer.token_bytes(token) for token in tokens if token not in tokenizer.control_ids)

    def _decode_more(self) -> None:
        piece = self._ids[self._num_decoded : self._num_decoded + PROMPT_TOKENS_PER_STEP]
        self._num_decoded += len(piece)
        text = self._utf8.decode(self._spelled(piece))
        self._versions = [version + ignored.sub("", text) for ignored, version in zip(IGNORED, self._versions)]

    @property
    def is_decoded(self) -> bool:
        return self._num_decoded == len(self._ids)


class RepetitionDetector:
    """A loop is one passage, at least four times in a row and for at least `span` tokens beyond what is called for.

    The prompt calls for as many repeats as it holds itself, and a schema for `least_items`.
    """

    def __init__(self, prompt: PromptText, span: int, least_items: int = 0) -> None:
        self._prompt = prompt
        self._span = span
        self._least_items = least_items
        self._tokens: list[int] = []
        self._next_look = span

    def add(self, token: int) -> bool:
        """Takes the next token, and says whether the text is now in a loop."""
        self._tokens.append(token)
        if len(self._tokens) < self._next_look:
            return False
        self._next_look += TOKENS_BETWEEN_LOOKS
        period = self._period()
        if not period:
            return False
        surplus = max(self._span, LEAST_REPEATS * period)
        needing_a_reason = (self._run_length(period) - surplus) // period + 1
        if needing_a_reason <= self._least_items:
            return False
        is_copy = self._prompt.may_hold(self._tokens[-period:], needing_a_reason)
        if not self._prompt.is_decoded:
            self._next_look = len(self._tokens) + 1
        return not is_copy

    def _period(self) -> int | None:
        """The length of the shortest passage whose repeats are the last `span` tokens."""
        tokens = self._tokens
        for period in range(1, min(MAX_PERIOD, len(tokens) // LEAST_REPEATS) + 1):
            span = max(self._span, LEAST_REPEATS * period)
            if tokens[-1] == tokens[-1 - period] and tokens[period - span :] == tokens[-span:-period]:
                return period
        return None

    def _run_length(self, period: int) -> int:
        """How many of the last tokens repeat with this period."""
        tokens = np.array(self._tokens)
        breaks = np.flatnonzero(tokens[period:] != tokens[:-period])
        return len(tokens) - int(breaks[-1]) - 1 if len(breaks) else len(tokens)
