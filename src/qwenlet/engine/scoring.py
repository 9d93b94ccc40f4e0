"""Runs given tokens through the engine for their logits."""

import queue
from collections.abc import Callable, Sequence

import numpy as np

from qwenlet.core.errors import Error
from qwenlet.core.tensors import Floats
from qwenlet.engine.loop import Engine
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.request import Listener, Request

Consumer = Callable[[int, Floats], object]


class _Scores(Listener):
    def __init__(self, consume: Consumer, first: int) -> None:
        self._consume, self._next = consume, first
        self.outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def on_logits(self, logits: Floats) -> None:
        self._consume(self._next, logits)
        self._next += len(logits)

    def on_finish(self, reason: str, error: Exception | None) -> None:
        self.outcome.put(Error("The model was closed.") if reason == "cancelled" else error)


def score(
    engine: Engine, ids: Sequence[int], consume: Consumer, first: int = 0, pictures: PromptPictures | None = None
) -> None:
    """Calls `consume(index, logits)` in order with the rows for ids[first:], a few at a time, valid during the call."""
    scores = _Scores(consume, first)
    engine.submit(request := Request(ids, scores, score=True, score_from=first, pictures=pictures))
    try:
        if error := scores.outcome.get():
            raise error
    finally:
        request.cancelled = True


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
