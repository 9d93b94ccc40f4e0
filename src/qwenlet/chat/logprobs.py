"""The log probabilities of a reply's tokens."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from qwenlet.chat.reply import TokenChance
from qwenlet.core.tensors import Floats
from qwenlet.engine.sampling import log_softmax


def token_chance(logits: Floats, token: int, num_top: int) -> TokenChance:
    """A token's log probability, with the likeliest tokens at its place."""
    logprobs = log_softmax(logits)
    likeliest = np.argpartition(-logprobs, num_top)[:num_top].tolist() if num_top else []
    top = [(other, float(logprobs[other])) for other in likeliest if logprobs[other] > -np.inf]
    top.sort(key=lambda pair: -pair[1])
    return TokenChance(token, float(logprobs[token]), top)


@dataclass
class _Pending:
    chance: TokenChance
    num_bytes: int
    start: int  # of its text, in characters of all that was generated
    text: str  # the characters that it completed


class ChanceLog:
    """Holds each token's chance back until its text is shown, so that none of a stop string's is streamed."""

    def __init__(self, settled: list[TokenChance]) -> None:
        self._settled = settled
        self._num_sent = 0
        self._pending = deque[_Pending]()

    def add(self, chance: TokenChance, num_bytes: int, start: int, text: str) -> None:
        self._pending.append(_Pending(chance, num_bytes, start, text))

    def up_to(self, end: int) -> list[TokenChance]:
        """The chances not yet returned whose text is all among the first `end` characters."""
        while self._pending and self._pending[0].start + max(len(self._pending[0].text), 1) <= end:
            self._settled.append(self._pending.popleft().chance)
        return self._unsent()

    def rest(self, cut: int | None) -> list[TokenChance]:
        """The chances not yet returned, without those of the text from character `cut` on."""
        for pending in self._pending:
            if cut is not None and pending.start >= cut:
                break
            if cut is not None and (lost := pending.text[cut - pending.start :]):
                pending.chance.kept_bytes = pending.num_bytes - len(lost.encode())
            self._settled.append(pending.chance)
        return self._unsent()

    def _unsent(self) -> list[TokenChance]:
        unsent = self._settled[self._num_sent :]
        self._num_sent = len(self._settled)
        return unsent
