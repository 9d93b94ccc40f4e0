"""Sequences and spans. A batch is a list of spans, whether it prefills, decodes or verifies drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qwenlet.core.tensors import Bytes, Floats, Ints

PAGE_TOKENS = 256
MAX_DRAFTS = 7

TokenMask = NDArray[np.uint32]  # bit i % 32 of word i // 32 allows token i


class Memory(Protocol):
    """A backend's buffer, zeroed at first. It is freed with its last reference."""

    def bytes(self) -> Bytes:
        """Returns the content. It may be a copy, so changes count only through `Backend.fill`."""


@dataclass(eq=False)
class SequenceState:
    """What the model has kept of a sequence's first `length` tokens."""

    length: int = 0
    pages: list[Memory] = field(default_factory=list)  # the KV cache; only ever written at or past `length`
    recurrent: Memory | None = None  # every DeltaNet layer's state and draft log
    num_pending: int = 0  # accepted drafts that are in the log and not yet in the state
    hidden: Floats | None = None  # the model's output for the last token, for the MTP head
    position_shift: int = 0  # a text token's position less its index, which pictures make negative


@dataclass(frozen=True)
class Shortlist:
    """The logits of a row that must be exact: the `count` best, and any of the `uncounted` tokens that beat those."""

    count: int  # 0 asks for all
    uncounted: Ints  # in rising order. Their logits may be lowered before a token is chosen

    def numbers(self, allowed: TokenMask | None = None) -> list[int]:
        """The form in which a program takes it. With a mask, only the allowed tokens matter."""
        words = [] if allowed is None else allowed.view(np.int32).tolist()
        return [self.count, len(self.uncounted), len(words), *self.uncounted.tolist(), *words]


@dataclass
class Span:
    """Tokens that continue a sequence. Its pages must already have room for them."""

    state: SequenceState
    tokens: Sequence[int]
    num_drafts: int = 0  # the last tokens, which `commit` may leave out
    num_logits: int = 0  # the last tokens, whose logits are wanted
    positions: Ints | None = None  # [tokens, 3]: time, row and column, where they are not those of plain text
    embeddings: Sequence[tuple[int, Floats]] = ()  # to use from these offsets on, in place of the tokens' own
    prefill: bool = False  # its arithmetic may round further, for speed. In a batch such spans come last
    shortlist: Shortlist | None = None  # for each row of its logits; without one, all are exact
    masks: Sequence[TokenMask | None] = ()  # one for each row of its logits, or none. What they forbid is never read


def pages_for(num_tokens: int) -> int:
    """How many pages of the KV cache hold this many tokens."""
    return -(-num_tokens // PAGE_TOKENS)
