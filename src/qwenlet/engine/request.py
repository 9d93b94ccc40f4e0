"""What a caller asks of the engine, and what the engine keeps while it works on it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from propcache import cached_property

from qwenlet.core.batch import SequenceState, TokenMask
from qwenlet.core.tensors import Floats, Ints
from qwenlet.core.vision import Picture
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.sampling import Sampler, Sampling

SHORTEST_PREFILL = 64
LONGEST_TAIL = 8


class Steering(NamedTuple):
    """How a listener limits the choice of the next token."""

    forced: int | None = None  # the next token, whatever the model thinks
    allowed: TokenMask | None = None
    penalize: bool = True


class Listener:
    """Follows one request. It is called on the engine's thread, so it must not block.

    If it raises, only its own request fails.
    """

    def on_progress(self, num_read: int, num_cached: int) -> None:
        """Called after each chunk of the prefill, with the number of the prompt's tokens that are done."""

    def on_logits(self, logits: Floats) -> None:
        """If the request scores its prompt, gets the rows for the next few tokens, valid during the call."""

    def forced_token(self) -> int | None:
        """The next token, if the model has no say in it. It is then added with no logits, and no call of `steer`."""
        return None

    def likely_tokens(self) -> list[int]:
        """The listener's own guess at the next tokens, which may become drafts."""
        return []

    def masks(self, drafts: Sequence[int] = ()) -> list[TokenMask | None]:
        """The masks that `steer` will give: for the next token, and after each draft while they are worth checking.

        It must not raise. A mask that still holds when its turn comes is the very same object then.
        """
        return [None] * (len(drafts) + 1)

    def steer(self, logits: Floats) -> Steering:
        """Called before a token is chosen from these logits."""
        return Steering()

    def on_token(self, token: int) -> bool:
        """Gets each generated token, and returns True to stop."""
        return False

    def on_finish(self, reason: str, error: Exception | None) -> None:
        """Called exactly once. The reason is stop, length, cancelled or error."""


@dataclass(eq=False)
class Request:
    """A prompt to prefill, and how to go on from it."""

    prompt: Sequence[int]
    listener: Listener = field(default_factory=Listener)
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int = 0  # 0 only prefills
    marks: Sequence[int] = ()  # lengths at which a later prompt is likely to branch off
    opening: int = 0  # the first tokens, which hold none of the conversation
    keep_reply: bool = True  # whether a later prompt is likely to go on from the end of the reply
    pictures: PromptPictures | None = None
    score: bool = False  # prefills the whole prompt, cached or not, for its logits
    score_from: int = 0  # the first token whose logits are wanted
    # If the listener reads only the best logits: the tokens that it may rule out, besides those that its masks do.
    # With None, the logit of every allowed token is exact.
    may_rule_out: Sequence[int] | None = None
    idle: bool = False  # runs only while nothing else wants to, and may be dropped
    cancelled: bool = False  # set from any thread


class Awaited(NamedTuple):
    """A running job that is about to take the snapshot from which a waiting one will start."""

    job: "Job"
    mark: int


class Job:
    """A request inside the engine. Making one costs nothing, since that happens on the caller's thread."""

    def __init__(self, request: Request, group: int) -> None:
        self.request = request
        self.group = group  # jobs that were submitted together share their caller's part of the streams
        self.state: SequenceState | None = None  # while it is running
        self.num_scored = request.score_from
        self.num_forced = 0  # its last tokens, which came after the last that was chosen from logits
        self.suspect = False  # it was in a batch that failed, so it runs alone

        # The prefix cache
        self.marks: set[int] = set()  # the lengths at which it takes a snapshot
        self.opening_marks: set[int] = set()  # those of them that go to a disk that keeps only openings
        self.num_cached: int | None = None  # at its first start
        self.continued = 0  # the length of the earlier prompt that it goes on from
        self.awaited: Awaited | None = None
        self.num_awaited = 0

        # Fairness
        self.ticket = 0  # its place in the queue; lower is earlier
        self.length_at_start = 0
        self.most_computed = 0  # before it was last preempted
        self.num_steps = 0  # since its last start, that took it past `most_computed`
        self.steps_passed_over = 0  # in a row, for its prefill or its next picture

        # Pictures
        self.blocked = False  # until a picture is encoded
        self.embeddings: dict[Picture, Floats] = {}  # of the pictures in its next chunk

    @cached_property
    def tokens(self) -> "array[int]":
        """The prompt, and then the reply so far."""
        request = self.request
        if request.pictures:
            return array("i", request.pictures.distinguished(request.prompt).tobytes())
        return array("i", request.prompt)

    @cached_property
    def scope(self) -> bytes:
        """The same for jobs with the same opening."""
        return xxhash.xxh3_128_digest(self.tokens[: self.request.opening])

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.request.sampling)

    @property
    def num_computed(self) -> int:
        """The tokens that have been through the model."""
        return self.state.length if self.state else 0

    @property
    def num_remaining(self) -> int:
        """The tokens that have not."""
        return len(self.tokens) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        """Whether all that remains is one token, and any forced ones after it."""
        return self.num_remaining <= 1 + self.num_forced

    @cached_property
    def prefill_end(self) -> int:
        """The tokens before this take the arithmetic of prefill, and the rest that of decode.

        It follows from the request alone, so no batch changes a token's result. Prefill's gains nothing on a few
        tokens, such as those after a reply's header.
        """
        length = len(self.request.prompt)
        if length < SHORTEST_PREFILL:
            return 0
        return max((mark for mark in self.request.marks if 0 <= length - mark <= LONGEST_TAIL), default=length)

    @property
    def in_prefill(self) -> bool:
        """Whether its next token takes the arithmetic of prefill."""
        return self.num_computed < self.prefill_end

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def ids(self) -> Ints:
        """A copy of its tokens."""
        return np.array(self.tokens, np.int32)
