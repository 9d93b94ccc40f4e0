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
MARGIN = 1.03  # the least expected gain worth having


@dataclass
class Acceptance:
    """The chance that a draft is right when those before it were, over the last few dozen."""

    right: float = 1.0
    tried: float = 2.0

    def record(self, num_right: int, num_tried: int) -> None:
        kept = 0.97**num_tried
        self.right, self.tried = self.right * kept + num_right, self.tried * kept + num_tried


@dataclass
class Costs:
    """For one number of streams. The costs are shares of a plain step, per draft of every stream."""

    checking: float
    drafting: float = 0.12
    plain_seconds: float = 0.0
    steps_drafted: int = PROBE_STEPS  # in a row; a plain step comes first


@dataclass
class Drafts:
    source: int
    tokens: list[int] = field(default_factory=list)
    unchecked: int | None = None  # a lookup that is not worth a place in the batch, but can be judged for free


def best_depth(acceptance: float, cost: float, most: int) -> tuple[float, int]:
    """The best expected speed-up, and the depth that gives it."""
    best, expected = (MARGIN, 0), 1.0
    for depth in range(1, most + 1):
        expected += acceptance**depth
        best = max(best, (expected / (1 + depth * cost), depth))
    return best


def _moved(average: float, sample: float) -> float:
    """One step that the system interrupted must not move a cost far."""
    return max(0.005, 0.85 * average + 0.15 * min(sample, 2 * average + 0.1))


class Speculator:
    def __init__(self, decoder: Decoder, scripts: Callable[[], Bytes]) -> None:
        self.num_drafted = self.num_accepted = 0
        self._decoder = decoder
        self.vocabulary = (
            DraftVocabulary(len(decoder.draft_tokens), decoder.config.vocab_size, scripts)
            if decoder.config.has_mtp
            else None
        )
        self._acceptance: dict[int, Acceptance] = defaultdict(Acceptance)
        self._costs: dict[int, Costs] = {}
        self._steps_without_mtp = 0

    def propose(self, jobs: Sequence[Job], room: Callable[[Job, int], int]) -> dict[Job, Drafts]:
        """`room(job, depth)` reserves space for up to that many drafts, and says how many."""
        costs = self._costs.setdefault(len(jobs), Costs(checking=min(0.1 * len(jobs), 0.8)))
        if costs.steps_drafted >= PROBE_STEPS:
            return {}
        mtp_gain, mtp_depth = MARGIN, 0
        if self.vocabulary:
            mtp_gain, mtp_depth = self._best(MTP, costs.checking + costs.drafting)
            self._steps_without_mtp = 0 if mtp_depth else (self._steps_without_mtp + 1) % PROBE_STEPS
            mtp_depth = mtp_depth or int(self._steps_without_mtp == 0)
        proposals, for_mtp = {}, []
        for job in jobs:
            source, following = look_up(job.tokens)
            gain, depth = self._best(source, costs.checking) if following else (0.0, 0)
            proposals[job] = Drafts(source, unchecked=following[0] if following else None)
            if depth and gain >= mtp_gain:
                proposals[job].tokens = following[: room(job, depth)]
            elif mtp_depth and room(job, mtp_depth) == mtp_depth:
                for_mtp.append(job)
        if for_mtp and self.vocabulary:
            if (chosen := self.vocabulary.update()) is not None:
                self._decoder.choose_draft_tokens(chosen)
            start, states = time.perf_counter(), [job.state for job in for_mtp if job.state]
            guesses = self._decoder.draft(states, [job.tokens[-1] for job in for_mtp], mtp_depth)
            for job, tokens in zip(for_mtp, guesses):
                proposals[job] = Drafts(MTP, tokens)
            if costs.plain_seconds:
                costs.drafting = _moved(costs.drafting, (time.perf_counter() - start) / mtp_depth / costs.plain_seconds)
        return proposals

    def record_step(self, num_streams: int, num_drafts: int, seconds: float) -> None:
        """For a step in which every job was generating."""
        costs = self._costs[num_streams]
        if num_drafts:
            costs.steps_drafted += 1
            costs.checking = _moved(costs.checking, (seconds / costs.plain_seconds - 1) * num_streams / num_drafts)
        else:
            costs.steps_drafted = 0
            costs.plain_seconds = (min(costs.plain_seconds or seconds, 1.5 * seconds) + seconds) / 2
            costs.checking *= 0.995  # so that a bad spell does not rule drafts out for good

    def record_outcome(self, drafts: Drafts, generated: Sequence[int]) -> None:
        guesses = drafts.tokens or ([] if drafts.unchecked is None else [drafts.unchecked])
        if outcomes := [guess == token for guess, token in zip(guesses, generated)]:
            self._acceptance[drafts.source].record(sum(outcomes), len(outcomes))
        self.num_drafted += len(drafts.tokens)
        self.num_accepted += sum(outcomes) if drafts.tokens else 0

    def _best(self, source: int, cost: float) -> tuple[float, int]:
        acceptance = self._acceptance[source]
        return best_depth(acceptance.right / acceptance.tried, cost, MAX_DRAFTS)
