"""Hands a prompt's logits to a function as the engine computes them."""

from collections.abc import Callable

from qwenlet.chat.generation import Sink
from qwenlet.chat.reply import Event, Reply
from qwenlet.core.tensors import Floats
from qwenlet.engine.request import Listener

# Takes the index of a token and the logits from that token on, [rows, vocabulary]. They are valid during the call.
LogitsConsumer = Callable[[int, Floats], object]


class Scoring(Listener):
    """Listens to a request that only scores its prompt."""

    def __init__(self, consume: LogitsConsumer, first: int, sink: Sink) -> None:
        self._consume = consume
        self._next = first
        self._sink = sink

    def on_logits(self, logits: Floats) -> None:
        self._consume(self._next, logits)
        self._next += len(logits)

    def on_finish(self, reason: str, error: Exception | None) -> None:
        self._sink(error or Event("done", reply=Reply(finish_reason=reason)))
