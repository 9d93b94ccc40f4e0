"""Chooses how many drafts to try, from what they have been costing and how often they have been right.

A draft is accepted only if it is the very token that sampling picks, so the output's distribution is unchanged.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from qwenlet.core.batch import MAX_DRAFTS, Span
from qwenlet.core.tensors import Bytes
from qwenlet.engine.drafters import DraftVocabulary, Guess, look_up
from qwenlet.engine.replies import ReplyHistory
from qwenlet.engine.request import Job
from qwenlet.model.decoder import Decoder

MTP = "mtp"  # a kind of guess
PROBE_STEPS = 32  # between a plain step to time while drafting, or a draft to judge while not
MARGIN = 1.03  # the least expected speed-up worth having


@dataclass
class Acceptance:
    """The chance that a draft is right when those before it were, over the last few dozen."""

    right: float = 1.0
    tried: float = 2.0

    @property
    def chance(self) -> float:
        return self.right / self.tried

    def record(self, was_right: bool) -> None:
        """Adds a draft, and fades the earlier ones."""
        self.right = 0.97 * self.right + was_right
        self.tried = 0.97 * self.tried + 1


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

    guesses: list[list[Guess]]  # of each source. Even those that get no place in the batch are judged, for free
    tokens: list[int] = field(default_factory=list)  # those that do


def best_depth(chances: Sequence[float], cost: float) -> tuple[float, int]:
    """The best expected speed-up, and the number of drafts that gives it.

    Each chance is that of a draft being right when those before it were.
    """
    best_gain = MARGIN
    best = 0
    expected_tokens = 1.0
    all_right = 1.0
    for depth, chance in enumerate(chances, 1):
        all_right *= chance
        expected_tokens += all_right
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
        self.replies = ReplyHistory()
        self.vocabulary: DraftVocabulary | None = None  # only with an MTP head
        if decoder.config.has_mtp:
            self.vocabulary = DraftVocabulary(len(decoder.draft_tokens), decoder.config.vocab_size, scripts)
        self._decoder = decoder
        self._acceptance: dict[Hashable, Acceptance] = defaultdict(Acceptance)  # by kind of guess
        self._costs: dict[int, Costs] = {}  # by the number of streams
        self._steps_without_mtp = 0

    def propose(self, jobs: Sequence[Job], reserve: Callable[[Job, int], int]) -> dict[Job, Drafts]:
        """Drafts for each job from the best source, or for none if it is time for a plain step.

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
            drafts = proposals[job] = Drafts(self._guesses(job))
            gain, tokens = self._best_of(drafts.guesses, costs.checking)
            # The MTP head goes on from the model's last output, which forced tokens have left behind.
            may_use_mtp = mtp_depth and job.num_remaining == 1
            if tokens and (gain >= mtp_gain or not may_use_mtp):
                drafts.tokens = tokens[: reserve(job, len(tokens))]
            elif may_use_mtp and reserve(job, mtp_depth) == mtp_depth:
                for_mtp.append(job)
        if for_mtp:
            for job, tokens in zip(for_mtp, self._draft_with_mtp(for_mtp, mtp_depth, costs)):
                proposals[job].guesses.append([Guess(token, MTP) for token in tokens])
                proposals[job].tokens = tokens
        return proposals

    def record_step(self, spans: Sequence[Span], seconds: float) -> None:
        """Learns from the time of a step in which every job was decoding. A forced token costs what a draft does."""
        costs = self._costs[len(spans)]
        more_tokens = sum(len(span.tokens) - 1 for span in spans) / len(spans)
        if any(span.num_drafts for span in spans):
            costs.steps_drafted += 1
            extra_share = seconds / costs.plain_seconds - 1
            costs.checking = _moved(costs.checking, extra_share / more_tokens)
        else:
            costs.steps_drafted = 0
            seconds /= 1 + costs.checking * more_tokens
            earlier_seconds = min(costs.plain_seconds or seconds, 1.5 * seconds)
            costs.plain_seconds = (earlier_seconds + seconds) / 2
            costs.checking *= 0.995  # so that a bad spell does not rule drafts out for good

    def record_outcome(self, drafts: Drafts, num_checked: int, chosen: Sequence[int]) -> None:
        """Learns from the tokens that were chosen in a step that checked this many of the drafts."""
        for guesses in drafts.guesses:
            for guess, token in zip(guesses, chosen):
                self._acceptance[guess.kind].record(guess.token == token)
                if guess.token != token:
                    break
        self.num_drafted += num_checked
        self.num_accepted += sum(draft == token for draft, token in zip(drafts.tokens[:num_checked], chosen))

    def _guesses(self, job: Job) -> list[list[Guess]]:
        """What each source that costs nothing has to offer."""
        likely = [Guess(token, ("listener", token)) for token in job.request.listener.likely_tokens()[:MAX_DRAFTS]]
        return [guesses for guesses in (likely, look_up(job.tokens), self.replies.look_up(job)) if guesses]

    def _plan_mtp(self, costs: Costs) -> tuple[float, int]:
        """The speed-up to expect from the MTP head, and its number of drafts. An unused head is tried now and then."""
        if not self.vocabulary:
            return MARGIN, 0
        gain, depth = self._best([MTP] * MAX_DRAFTS, costs.checking + costs.drafting)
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

    def _best_of(self, sources: Sequence[Sequence[Guess]], cost: float) -> tuple[float, list[int]]:
        """The best speed-up to expect from the guesses of one source, and the drafts that give it."""
        best: tuple[float, list[int]] = 0.0, []
        for guesses in sources:
            gain, depth = self._best([guess.kind for guess in guesses], cost)
            if depth and gain > best[0]:
                best = gain, [guess.token for guess in guesses[:depth]]
        return best

    def _best(self, kinds: Sequence[Hashable], cost: float) -> tuple[float, int]:
        return best_depth([self._acceptance[kind].chance for kind in kinds], cost)
