"""Chooses how many drafts to try, from what they have been costing and how often they have been right.

A draft is accepted only if it is the very token that sampling picks, so the output's distribution is unchanged.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from qwenlet.core.batch import MAX_DRAFTS
from qwenlet.core.tensors import Bytes
from qwenlet.engine.drafters import DraftVocabulary, look_up
from qwenlet.engine.request import Job
from qwenlet.model.decoder import Decoder

MTP = 0  # a source of drafts; the others are lookups, named by the length that matched
PROBE_STEPS = 32  # between a plain step to time while drafting, or a draft to judge while not
MARGIN = 1.03  # the least expected speed-up worth having


@dataclass
class Acceptance:
    """The chance that a draft is right when those before it were, over the last few dozen."""

    right: float = 1.0
    tried: float = 2.0

    def record(self, num_right: int, num_tried: int) -> None:
        """Adds a step's drafts, and fades the earlier ones."""
        kept = 0.97**num_tried
        self.right = self.right * kept + num_right
        self.tried = self.tried * kept + num_tried


@dataclass
class Costs:
    """What drafts cost at one number of streams, as shares of a plain step for one draft in every stream."""

    checking: float
    drafting: float = 0.12  # with the MTP head; a lookup is free
    plain_seconds: float = 0.0  # of a step with no drafts
    steps_drafted: int = PROBE_STEPS  # in a row; a plain step comes first


@dataclass
class Drafts:
    """The guesses for one job in one step."""

    source: int
    tokens: list[int] = field(default_factory=list)
    unchecked: int | None = None  # a lookup that is not worth a place in the batch, but can be judged for free


def best_depth(acceptance: float, cost: float, most: int) -> tuple[float, int]:
    """The best expected speed-up, and the number of drafts that gives it."""
    best_gain = MARGIN
    best = 0
    expected_tokens = 1.0
    for depth in range(1, most + 1):
        expected_tokens += acceptance**depth
        gain = expected_tokens / (1 + depth * cost)
        if gain >= best_gain:
            best_gain = gain
            best = depth
    return best_gain, best


def _moved(average: float, sample: float) -> float:
    """Moves a running average towards a sample, but not far: the system may have interrupted that step."""
    return max(0.005, 0.85 * average + 0.15 * min(sample, 2 * average + 0.1))


class Speculator:
    """Proposes drafts for decode steps, and learns from their timing and their outcomes."""

    def __init__(self, decoder: Decoder, scripts: Callable[[], Bytes]) -> None:
        self.num_drafted = 0
        self.num_accepted = 0
        self.vocabulary: DraftVocabulary | None = None  # only with an MTP head
        if decoder.config.has_mtp:
            self.vocabulary = DraftVocabulary(len(decoder.draft_tokens), decoder.config.vocab_size, scripts)
        self._decoder = decoder
        self._acceptance: dict[int, Acceptance] = defaultdict(Acceptance)  # by source
        self._costs: dict[int, Costs] = {}  # by the number of streams
        self._steps_without_mtp = 0

    def propose(self, jobs: Sequence[Job], reserve: Callable[[Job, int], int]) -> dict[Job, Drafts]:
        """Drafts for each job from the better source, or for none if it is time for a plain step.

        `reserve(job, depth)` makes room for up to that many drafts, and says how many.
        """
        if len(jobs) not in self._costs:
            self._costs[len(jobs)] = Costs(checking=min(0.1 * len(jobs), 0.8))
        costs = self._costs[len(jobs)]
        if costs.steps_drafted >= PROBE_STEPS:
            return {}
        mtp_gain, mtp_depth = self._plan_mtp(costs)
        proposals = {}
        for_mtp = []
        for job in jobs:
            source, following = look_up(job.tokens)
            if following:
                proposals[job] = Drafts(source, unchecked=following[0])
                gain, depth = self._best(source, costs.checking)
                if depth and gain >= mtp_gain:
                    proposals[job].tokens = following[: reserve(job, depth)]
                    continue
            if mtp_depth and reserve(job, mtp_depth) == mtp_depth:
                for_mtp.append(job)
        if for_mtp:
            for job, tokens in zip(for_mtp, self._draft_with_mtp(for_mtp, mtp_depth, costs)):
                proposals[job] = Drafts(MTP, tokens)
        return proposals

    def record_step(self, num_streams: int, num_drafts: int, seconds: float) -> None:
        """Learns from the time of a step in which every job was decoding."""
        costs = self._costs[num_streams]
        if num_drafts:
            costs.steps_drafted += 1
            extra_share = seconds / costs.plain_seconds - 1
            costs.checking = _moved(costs.checking, extra_share * num_streams / num_drafts)
        else:
            costs.steps_drafted = 0
            earlier_seconds = min(costs.plain_seconds or seconds, 1.5 * seconds)
            costs.plain_seconds = (earlier_seconds + seconds) / 2
            costs.checking *= 0.995  # so that a bad spell does not rule drafts out for good

    def record_outcome(self, drafts: Drafts, generated: Sequence[int]) -> None:
        """Learns from the tokens that a step generated in place of these drafts."""
        guesses = drafts.tokens
        if not guesses and drafts.unchecked is not None:
            guesses = [drafts.unchecked]
        outcomes = [guess == token for guess, token in zip(guesses, generated)]
        if outcomes:
            self._acceptance[drafts.source].record(sum(outcomes), len(outcomes))
        if drafts.tokens:
            self.num_drafted += len(drafts.tokens)
            self.num_accepted += sum(outcomes)

    def _plan_mtp(self, costs: Costs) -> tuple[float, int]:
        """The speed-up to expect from the MTP head, and its number of drafts. An unused head is tried now and then."""
        if not self.vocabulary:
            return MARGIN, 0
        gain, depth = self._best(MTP, costs.checking + costs.drafting)
        self._steps_without_mtp += 1
        if depth or self._steps_without_mtp == PROBE_STEPS:
            self._steps_without_mtp = 0
            return gain, max(depth, 1)
        return gain, 0

    def _draft_with_mtp(self, jobs: Sequence[Job], depth: int, costs: Costs) -> list[list[int]]:
        assert self.vocabulary
        chosen = self.vocabulary.update()
        if chosen is not None:
            self._decoder.choose_draft_tokens(chosen)
        start = time.perf_counter()
        states = [job.state for job in jobs if job.state]
        guesses = self._decoder.draft(states, [job.tokens[-1] for job in jobs], depth)
        if costs.plain_seconds:
            seconds_each = (time.perf_counter() - start) / depth
            costs.drafting = _moved(costs.drafting, seconds_each / costs.plain_seconds)
        return guesses

    def _best(self, source: int, cost: float) -> tuple[float, int]:
        acceptance = self._acceptance[source]
        return best_depth(acceptance.right / acceptance.tried, cost, MAX_DRAFTS)
