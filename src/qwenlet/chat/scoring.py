"""Listeners that score given tokens, where others generate new ones."""

from collections.abc import Callable, Sequence

from qwenlet.chat.generation import Sink
from qwenlet.chat.reply import Event, Reply
from qwenlet.core.tensors import Floats
from qwenlet.engine.request import Listener, Steering
from qwenlet.engine.sampling import log_softmax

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
        self._sink(error or _done(reason))


class ContinuationScoring(Listener):
    """Makes a request decode the given tokens, and adds up their log probabilities."""

    def __init__(self, tokens: Sequence[int], sink: Sink) -> None:
        self.logprob = 0.0
        self._tokens = iter(tokens)
        self._sink = sink

    def steer(self, logits: Floats) -> Steering:
        token = next(self._tokens)
        self.logprob += float(log_softmax(logits)[token])
        return Steering(forced=token)

    def on_finish(self, reason: str, error: Exception | None) -> None:
        self._sink(error or _done(reason))


def _done(reason: str) -> Event:
    return Event("done", reply=Reply(finish_reason=reason))
