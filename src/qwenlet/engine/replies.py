"""Drafts from a model's earlier replies, which the rows of a job and the turns of an agent repeat.

Every place where the last few tokens occurred votes on the next, as in suffix decoding. The replies are few enough to
search as they are, so there is no tree.
"""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qwenlet.cache.snapshot import SHORTEST_LIFE_SECONDS
from qwenlet.core.batch import MAX_DRAFTS
from qwenlet.core.tensors import Ints
from qwenlet.engine.drafters import LOOKUP_LENGTHS, Guess, match_class
from qwenlet.engine.request import Job

MOST_TOKENS = 65536  # of all replies together, which bounds both the memory and the cost of a search
MOST_VOTERS = 16  # the latest places
CONFIDENCE_LEVELS = 4
END = -1  # after each reply. Like a picture's tokens, it is negative and never drafted


class _Kept(NamedTuple):
    scope: bytes
    num_tokens: int
    time: float


class ReplyHistory:
    """Keeps the latest replies, no longer than the prefix cache keeps any snapshot.

    A reply is drawn on only by requests with the same system text and tools.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self._texts: dict[bytes, Ints] = {}  # by scope: its replies one after another, the oldest first
        self._kept = deque[_Kept]()  # of every scope, in the same order

    def add(self, job: Job, now: float) -> None:
        """Keeps a job's reply, after the prompt's last token, and drops the oldest to make room."""
        if job.num_generated < min(LOOKUP_LENGTHS):
            return
        reply = job.tokens[len(job.request.prompt) - 1 :][1 - MOST_TOKENS :]
        reply.append(END)
        while self.num_tokens + len(reply) > MOST_TOKENS:
            self._drop_oldest()
        self._texts[job.scope] = np.concatenate((self._texts.get(job.scope, reply[:0]), reply), dtype=np.int32)
        self._kept.append(_Kept(job.scope, len(reply), now))
        self.num_tokens += len(reply)

    def tidy(self, now: float) -> None:
        """Drops the replies that have expired by this time."""
        while self._kept and now - self._kept[0].time > SHORTEST_LIFE_SECONDS:
            self._drop_oldest()

    def look_up(self, job: Job) -> list[Guess]:
        """The tokens that most often followed the job's last few.

        A job with a seed gets none. Drafts change the rounding, and its second run would have many more than its first.
        """
        text = self._texts.get(job.scope)
        if text is None or job.request.sampling.seed is not None:
            return []
        length, places = _longest_matches(text, job.tokens[-max(LOOKUP_LENGTHS) :].tolist())
        voters = [text[place : place + MAX_DRAFTS].tolist() for place in reversed(places[-MOST_VOTERS:])]
        guesses = []
        for ahead in range(MAX_DRAFTS if voters else 0):
            ((token, num_votes),) = Counter(voter[ahead] for voter in voters).most_common(1)  # the latest wins a tie
            if token < 0:
                break
            confidence = CONFIDENCE_LEVELS * num_votes // (len(voters) + 1)
            guesses.append(Guess(token, ("replies", match_class(length + ahead), confidence)))
            voters = [voter for voter in voters if voter[ahead] == token]
        return guesses

    def _drop_oldest(self) -> None:
        scope, num_tokens, _ = self._kept.popleft()
        self.num_tokens -= num_tokens
        rest = self._texts.pop(scope)[num_tokens:]
        if len(rest):
            self._texts[scope] = rest.copy()  # a view would keep the dropped tokens


def _longest_matches(text: Ints, ending: list[int]) -> tuple[int, NDArray[np.intp]]:
    """The longest of LOOKUP_LENGTHS at which the ending occurs in the text, and the place after each occurrence."""
    places = np.flatnonzero(text[:-1] == ending[-1]) + 1
    found = 0, places[:0]
    for length in range(2, len(ending) + 1):
        places = places[text[places - length] == ending[-length]]  # index -1 is an END, so no match wraps round
        if not len(places):
            break
        if length in LOOKUP_LENGTHS:
            found = length, places
    return found
