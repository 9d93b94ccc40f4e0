"""Steers the engine's choice of each token: closes the reasoning in time, and holds the answer to its grammar."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.repetition import PromptText, RepetitionDetector
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.batch import TokenMask
from qwenlet.core.tensors import Bytes, Floats
from qwenlet.engine.request import Steering

if TYPE_CHECKING:
    from qwenlet.chat.grammar.matcher import Matcher  # llguidance is slow to import

CLOSING_TOKENS = 3
DEFAULT_BUDGET = 8192
LOOP_TOKENS = 128  # so that a row of zeros or a phrase said twice is not a loop


def unpacked(mask: TokenMask, num_tokens: int) -> Bytes:
    """A 1 for each token that the mask allows, and a 0 for the others."""
    return np.unpackbits(mask.view(np.uint8), count=num_tokens, bitorder="little")


def may_rule_out(tokenizer: Tokenizer, prepared: PreparedRequest) -> list[int] | None:
    """The tokens that a reply's steering may rule out besides its masks, or None if it needs all of its logits."""
    if prepared.options.logprobs is not None:
        return None
    return _leaving_ids(tokenizer) if prepared.format.constraint or prepared.options.ignore_eos else []


def _end_ids(tokenizer: Tokenizer) -> list[int]:
    return [token for token in tokenizer.end_ids if 0 <= token < tokenizer.num_tokens]


def _leaving_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokens that end a turn or begin a call."""
    return _end_ids(tokenizer) + [token for text, token in tokenizer.added.items() if text == "<tool_call>"]


class TokenSteering:
    """The steering of one reply."""

    def __init__(self, tokenizer: Tokenizer, prepared: PreparedRequest, prompt: PromptText) -> None:
        self.thinking_cut: str | None = None
        self._tokenizer = tokenizer
        self._options = prepared.options
        self._closing = prepared.prompt.thought_closing
        constraint = prepared.format.constraint
        self._constraint = constraint.copy() if constraint else None
        self._reasoning_left = _budget(self._options.think_budget, prepared.max_tokens)  # tokens
        self._loops = RepetitionDetector(prompt, LOOP_TOKENS)
        self._in_loop = False
        self._limits_reasoning = self._options.think_budget != -1
        self._forced: list[int] = []  # the rest of the tokens that open or close the reasoning
        if constraint and prepared.prompt.opens_thought:  # the grammar is the answer's, and would leave no way to think
            self._forced = tokenizer.encode("<think>")
        self._end_ids = _end_ids(tokenizer)
        self._leaving_ids = _leaving_ids(tokenizer)

    def forced_token(self, in_reasoning: bool) -> int | None:
        """The next token, if it does not depend on the logits."""
        if self._forced:
            return self._forced[0]
        grammar = self._grammar(in_reasoning)
        return grammar.forced_token() if grammar else None

    def likely_tokens(self, in_reasoning: bool) -> list[int]:
        """The tokens that the grammar suggests."""
        grammar = self._grammar(in_reasoning)
        return grammar.likely_tokens() if grammar else []

    def masks(self, drafts: Sequence[int], in_reasoning: bool) -> list[TokenMask | None]:
        """As `Listener.masks`. It does not foresee the end of the reasoning."""
        grammar = self._grammar(in_reasoning)
        return grammar.masks(drafts) if grammar else [None] * (len(drafts) + 1)

    def steer(self, logits: Floats, in_reasoning: bool, in_call: bool) -> Steering:
        """Says how to choose the next token, and may rule some out in `logits`."""
        if in_reasoning and not self._forced and self._must_close(logits):
            self._forced = self._tokenizer.encode(self._closing)
        if self._forced:
            return Steering(forced=self._forced[0])
        allowed = None
        if self._constraint and in_reasoning:
            logits[self._leaving_ids] = -np.inf
        elif self._constraint:
            allowed = self._constraint.allowed()
        if self._options.ignore_eos and self._can_go_on(allowed, len(logits)):
            logits[self._end_ids] = -np.inf
        copying = in_call and not self._options.is_given("presence_penalty")
        return Steering(allowed=allowed, penalize=not copying)

    def advance(self, token: int, in_reasoning: bool) -> None:
        """Takes the token that was chosen."""
        if self._forced:
            del self._forced[0]
        elif in_reasoning and self._limits_reasoning:
            self._reasoning_left -= 1
            self._in_loop = self._loops.add(token)
        elif not in_reasoning and self._constraint:
            self._constraint.advance(token)

    def _grammar(self, in_reasoning: bool) -> "Matcher | None":
        """The grammar, if the next token is held to one."""
        return None if in_reasoning or self._forced else self._constraint

    def _must_close(self, logits: Floats) -> bool:
        if self._limits_reasoning and (self._reasoning_left <= 0 or self._in_loop):
            self.thinking_cut = "budget" if self._reasoning_left <= 0 else "repetition"
            return True
        if not self._constraint:
            return False
        # The grammar starts with the answer, so the turn may neither end nor call a tool in its reasoning.
        wanted = int(logits.argmax())
        is_ignored = self._options.ignore_eos and wanted in self._end_ids
        return wanted in self._leaving_ids and not is_ignored

    def _can_go_on(self, allowed: TokenMask | None, num_tokens: int) -> bool:
        """Whether the grammar allows anything but the end."""
        if allowed is None:
            return True
        flags = unpacked(allowed, num_tokens)
        flags[self._end_ids] = 0
        return bool(flags.any())


def _budget(asked: int | None, max_tokens: int) -> int:
    """The most tokens of reasoning. Any budget leaves some room for the answer.

    By default that room is a quarter of `max_tokens`, or of a small one, half.
    """
    if asked is None:
        room = max(max_tokens // 4, min(max_tokens // 2, 256))
        asked = min(DEFAULT_BUDGET, max_tokens - room)
    least_room = min(max_tokens // 2, 64)
    return min(asked, max_tokens - least_room - CLOSING_TOKENS)
