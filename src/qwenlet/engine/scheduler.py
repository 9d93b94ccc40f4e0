"""Decides which jobs run, and so hold a stream and memory."""

import bisect
import itertools
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

from qwenlet.cache.pool import OverBudget, Pool
from qwenlet.cache.prefix import Match, PrefixCache
from qwenlet.core.batch import PAGE_TOKENS
from qwenlet.core.errors import ContextError, ResourceError
from qwenlet.core.report import human_bytes
from qwenlet.core.tensors import Ints
from qwenlet.engine.chunks import CHUNK_TOKENS, Plan, plan_step
from qwenlet.engine.fairness import giving_way, in_turn
from qwenlet.engine.request import Job
from qwenlet.engine.reuse import follow, snapshot_marks

MOST_IDLE = 4  # jobs; older ones are dropped
MOST_PASSED = 4  # jobs that lack memory, before those behind them are not tried either
RETRY_STEPS = 16  # between two looks at the queue, unless a job comes, goes or takes a snapshot

_tickets = itertools.count()  # one series, so that jobs of different models can be compared

Failures = list[tuple[Job, Exception]]


class CacheTooSmall(ContextError, ResourceError):
    """A prompt would not fit the cache budget even alone. `limit` is the number of tokens that do."""

    def __init__(self, num_tokens: int, pool: Pool) -> None:
        super().__init__(num_tokens, pool.most_tokens)
        self.args = (
            f"{num_tokens:,} tokens need {human_bytes(pool.bytes_for(num_tokens))} of cache, and "
            f"{human_bytes(pool.budget_bytes)} are allowed. Raise --cache-memory, use --kv-cache q8, or shorten the "
            "prompt.",
        )


class Attempt(Enum):
    """How an attempt to start a job ended."""

    STARTED = auto()
    SKIPPED = auto()  # it waits for another job's snapshot, or is no longer needed
    NO_STREAM = auto()
    NO_MEMORY = auto()


class Scheduler:
    """Keeps the queue and the running jobs. fairness.py has its rules, and chunks.py fills each step.

    Streams are its own. Memory it may share with the schedulers of other models, under the same rules: a job then
    waits for their jobs, or preempts them. That is safe because only one engine on a backend runs a step at a time.
    """

    def __init__(self, pool: Pool, cache: PrefixCache, max_streams: int, chunk_tokens: int = CHUNK_TOKENS) -> None:
        self.waiting: list[Job] = []
        self.running: list[Job] = []  # by ticket, so the youngest is last
        self._pool = pool
        self._cache = cache
        self._max_streams = max_streams
        self._chunk_tokens = chunk_tokens
        self._neighbours: list[Scheduler] = []
        self._steps_until_retry = 0

    def share_memory_with(self, other: "Scheduler") -> None:
        """From now on, each of the two counts the other's memory against its budget."""
        for one, neighbour in ((self, other), (other, self)):
            one._neighbours.append(neighbour)
            one._pool.neighbours.append(neighbour._pool)

    def stop_sharing_memory(self) -> None:
        for other in self._neighbours:
            other._neighbours.remove(self)
            other._pool.neighbours.remove(self._pool)
        self._neighbours.clear()
        self._pool.neighbours.clear()

    def add(self, jobs: Sequence[Job]) -> Failures:
        """Puts jobs in the queue, and returns those that can never fit."""
        failures: Failures = []
        for job in jobs:
            job.ticket = next(_tickets)
            self.waiting.append(job)
            if len(job.request.prompt) > self._pool.most_tokens:
                failures.append((job, CacheTooSmall(len(job.request.prompt), self._pool)))
        idle = sorted((job for job in self.waiting + self.running if job.request.idle), key=lambda job: job.ticket)
        for job in idle[:-MOST_IDLE]:
            job.request.cancelled = True
        self._steps_until_retry = 0
        return failures

    def admit(self) -> Failures:
        """Starts the waiting jobs whose turn it is, and returns those that find no memory even alone."""
        if self._steps_until_retry:
            self._steps_until_retry -= 1
            return []
        wanted = [job for job in self.waiting if not job.request.idle]
        if wanted:
            for job in [job for job in self.running if job.request.idle]:
                self.preempt(job)
        elif all(job.request.idle for job in self.running):
            wanted = self.waiting
        failures: Failures = []
        num_passed = 0
        for job in in_turn(wanted, self.running):
            attempt = self._try_start(job)
            if attempt is Attempt.NO_MEMORY:
                num_passed += 1
                if not self._all_running():
                    failures.append((job, MemoryError()))
            if attempt is Attempt.NO_STREAM or num_passed == MOST_PASSED:
                break
        self._steps_until_retry = RETRY_STEPS if self._all_running() else 0
        return failures

    def plan(self) -> Plan:
        """The jobs of the next step, each with its number of tokens."""
        return plan_step(self.running, self._chunk_tokens)

    def make_room(self) -> Failures:
        """Gives every job a place for its next token, preempting the youngest. Returns a job that cannot go on."""
        for job in list(self.running):
            while job.state and not self.reserve(job, 0):
                running = self._all_running()
                if len(running) == 1:
                    return [(job, MemoryError())]
                self._owner(running[-1]).preempt(running[-1])
        return []

    def reserve(self, job: Job, num_drafts: int) -> bool:
        """Gives a running job the pages for its tokens and this many drafts, and says whether there was room."""
        assert job.state
        try:
            self._pool.grow(job.state, len(job.tokens) + num_drafts)
        except OverBudget:
            return False
        return True

    def record_step(self, job: Job) -> None:
        """Counts a step that a job was in, and takes a snapshot if that brought it to a mark."""
        state = job.state
        assert state
        if state.length > job.most_computed:
            job.num_steps += 1
        if state.length in job.marks:
            self._cache.store(job.ids(), state, job.continued, of_opening=state.length in job.opening_marks)
            self._steps_until_retry = 0

    def preempt(self, job: Job, keep: bool = True) -> None:
        """Returns a running job to its place in the queue. With `keep` its state becomes a snapshot."""
        job.most_computed = max(job.most_computed, job.num_computed)
        self.waiting.append(job)  # first, so that its engine never seems to have nothing to do
        self.remove(job, keep)

    def remove(self, job: Job, keep: bool) -> None:
        """Takes a job out, whether it runs or waits. With `keep` its state becomes a snapshot."""
        if not job.state:
            self.waiting.remove(job)
        else:
            self.running.remove(job)
            if keep and not job.request.score:
                self._cache.store(job.ids(), job.state, job.continued, last_use=True)
        job.state = None
        job.awaited = None
        job.embeddings = {}
        for scheduler in (self, *self._neighbours):
            scheduler._steps_until_retry = 0

    def _all_running(self) -> list[Job]:
        """The jobs that hold memory, of this model and its neighbours, by ticket."""
        jobs = [job for scheduler in (self, *self._neighbours) for job in scheduler.running]
        return sorted(jobs, key=lambda job: job.ticket)

    def _owner(self, running: Job) -> "Scheduler":
        return next(scheduler for scheduler in (self, *self._neighbours) if running in scheduler.running)

    def _caches(self, job: Job) -> bool:
        return self._cache.enabled and not job.request.score

    def _try_start(self, job: Job) -> Attempt:
        awaited = job.awaited
        if job.request.cancelled or (awaited and awaited.job.state and awaited.job.num_computed < awaited.mark):
            return Attempt.SKIPPED
        if not self._has_stream(job, self.running) and not giving_way(job, self.running, False, self._caches):
            return Attempt.NO_STREAM
        ids = job.ids()
        match = Match()
        if self._caches(job):
            match = self._cache.find(ids, job.request.marks)
            if job.request.idle and not job.request.max_tokens and match.shared == len(ids) - 1:
                job.request.cancelled = True  # the prompt that it prepares for has come already
                return Attempt.SKIPPED
            if follow(job, ids, match, self.running, self._pool):
                return Attempt.SKIPPED
        obstacle = self._clear_the_way(job, match)
        if obstacle:
            return obstacle
        try:
            self._start(job, ids, match)
        except OverBudget:
            return Attempt.NO_MEMORY
        return Attempt.STARTED

    def _clear_the_way(self, job: Job, match: Match) -> Attempt | None:
        """Preempts the jobs that must give way to this one, if that lets it start. If not, returns what it lacks."""
        staying = self._all_running()
        short_of_memory = not self._has_memory(job, match, staying)
        if short_of_memory and not job.request.idle:
            wanted = [other for other in staying if not other.request.idle]
            yielding = [other for other in staying if other.request.idle]
            yielding += giving_way(job, wanted, True, self._caches)
        else:
            yielding = giving_way(job, self.running, short_of_memory, self._caches)
        while not (self._has_stream(job, staying) and self._has_memory(job, match, staying)):
            if not yielding:
                return Attempt.NO_MEMORY if short_of_memory else Attempt.NO_STREAM
            staying.remove(yielding.pop(0))
        for other in [other for other in self._all_running() if other not in staying]:
            self._owner(other).preempt(other)
            other.suspect = False
            if other.ticket < job.ticket:  # it must not take the place back as the older of the two
                other.ticket = next(_tickets)
        return None

    def _has_stream(self, job: Job, running: Sequence[Job]) -> bool:
        own = [other for other in running if other in self.running]
        if job.suspect or any(other.suspect for other in own):
            return not own
        return len(own) < self._max_streams

    def _has_memory(self, job: Job, match: Match, running: Sequence[Job]) -> bool:
        """Whether the job fits beside these, once every snapshot is dropped, within the budget of each of them."""
        needed_bytes = self._pool.bytes_for(len(job.tokens))
        budget_bytes = self._pool.budget_bytes
        shared = match.state.pages[: match.length // PAGE_TOKENS] if match.state else []
        for scheduler in (self, *self._neighbours):
            pool = scheduler._pool
            states = [other.state for other in scheduler.running if other.state and other in running]
            pages = [id(page) for state in states for page in state.pages]
            num_pages = len(set(pages) - set(map(id, shared)))
            needed_bytes += num_pages * pool.page_bytes + len(pages) * pool.mirror_bytes
            needed_bytes += len(states) * pool.state_bytes
            if states:
                budget_bytes = min(budget_bytes, pool.budget_bytes)
        return needed_bytes <= budget_bytes

    def _start(self, job: Job, ids: Ints, match: Match) -> None:
        pool = self._pool
        is_first_start = job.num_cached is None
        if is_first_start and self._caches(job):
            job.continued = self._cache.record_start(ids, match)
        elif match.length == job.most_computed and match.length not in job.marks:
            self._cache.discard(match)
        state = None
        if match.state:
            with suppress(OverBudget):  # there may be room for one state, but not for two
                state = pool.fork(match.state, match.length)
            match.state = None  # so that the snapshot can be freed
        state = state or pool.new_sequence()
        pool.grow(state, len(ids))

        job.state = state
        job.awaited = None
        job.length_at_start = len(ids)
        job.num_steps = 0
        job.steps_passed_over = 0
        job.marks = snapshot_marks(job, match.shared) if self._caches(job) and pool.state_bytes else set()
        job.opening_marks = self._cache.opening_marks(job.request.opening, state.length) if self._caches(job) else set()
        job.marks |= job.opening_marks
        if is_first_start:
            job.num_cached = state.length
        self.waiting.remove(job)
        bisect.insort(self.running, job, key=lambda other: other.ticket)
        for other in self.waiting:  # its group has had a turn
            if other.group == job.group:
                other.ticket = next(_tickets)
