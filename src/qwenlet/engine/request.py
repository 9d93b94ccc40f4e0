"""What a caller asks of the engine, and what the engine keeps while it works on it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qwenlet.core.batch import SequenceState
from qwenlet.core.ops import TokenMask
from qwenlet.core.tensors import Floats, Ints
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.sampling import Sampler, Sampling


class Steering(NamedTuple):
    forced: int | None = None  # the next token, whatever the model thinks
    allowed: TokenMask | None = None
    penalize: bool = True


class Listener:
    """Called on the engine's thread, so it must not block. If it raises, only its own request fails."""

    def on_progress(self, num_read: int, num_cached: int) -> None:
        """After each piece of the prompt."""

    def on_logits(self, logits: Floats) -> None:
        """If the request scores its prompt: the rows for the next few tokens, valid during the call."""

    def steer(self, logits: Floats) -> Steering:
        """Before each token is chosen from these logits."""
        return Steering()

    def on_token(self, token: int) -> bool:
        """Returns True to stop."""
        return False

    def on_finish(self, reason: str, error: Exception | None) -> None:
        """Exactly once. The reason is stop, length, cancelled or error."""


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    listener: Listener = field(default_factory=Listener)
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int = 0
    marks: Sequence[int] = ()  # lengths at which a later prompt is likely to branch off
    keep_reply: bool = True  # whether a later prompt is likely to go on from the end of the reply
    pictures: PromptPictures | None = None
    score: bool = False  # reads the whole prompt, cached or not, for its logits
    score_from: int = 0  # the first token whose logits are wanted
    idle: bool = False  # runs only while nothing else wants to
    cancelled: bool = False  # set from any thread


class Job:
    def __init__(self, request: Request, sampler: Sampler) -> None:
        self.request, self.sampler = request, sampler
        self.tokens = array(
            "i", request.pictures.distinguished(request.prompt).tobytes() if request.pictures else request.prompt
        )  # then the reply
        self.blocked = False  # until a picture is encoded
        self.state: SequenceState | None = None  # while it is running
        self.marks: set[int] = set()
        self.num_cached: int | None = None  # at its first start
        self.num_scored = request.score_from
        self.awaited: tuple[Job, int] | None = (
            None  # another job, and the mark of that job that this one will start from
        )
        self.suspect = False  # it was in a batch that failed, so it runs alone

    @property
    def num_read(self) -> int:
        return self.state.length if self.state else 0

    @property
    def num_unread(self) -> int:
        return len(self.tokens) - self.num_read

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def ids(self) -> Ints:
        return np.array(self.tokens, np.int32)
