"""Decides which jobs hold memory, and how many tokens of each go into the next step."""

from qwenlet.cache.pool import OverBudget, Pool
from qwenlet.cache.prefix import Match, PrefixCache, common_length
from qwenlet.core.errors import ResourceError
from qwenlet.core.report import human_bytes
from qwenlet.engine.request import Job

CHUNK_TOKENS = 256  # of prompts in one step; more gains nothing
SHARED_CHUNK_TOKENS = 48  # while somebody is waiting for a next token, or may be about to
SCORED_CHUNK_TOKENS = 64  # each has a megabyte of logits
WORTH_A_SNAPSHOT = 32  # tokens; reading fewer again costs about what the extra step and copy would
WORTH_MOVING = 8  # tokens between a snapshot and a later branch, which every prompt that follows would read again


def fallback_marks(start: int, length: int) -> set[int]:
    """Places in a long prompt, ever sparser away from its end, where the question usually is.

    A prompt that differs only in its last n tokens then reads about 4n of them again at most.
    """
    return {length - back for back in (32 * 4**i for i in range(8)) if length - back - start >= 256}


class Scheduler:
    def __init__(self, pool: Pool, cache: PrefixCache, max_streams: int, chunk_tokens: int = CHUNK_TOKENS) -> None:
        self.waiting: list[Job] = []
        self.running: list[Job] = []  # oldest first
        self._pool, self._cache, self._max_streams, self._chunk_tokens = pool, cache, max_streams, chunk_tokens

    def admit(self) -> list[tuple[Job, Exception]]:
        """Starts waiting jobs in order, and returns those that can never fit."""
        busy = any(not job.request.idle for job in self.waiting + self.running)
        for job in [job for job in self.running if job.request.idle and busy]:
            self.preempt(job)
        failed: list[tuple[Job, Exception]] = []
        for job in [job for job in self.waiting if not (job.request.idle and busy)]:
            alone = job.suspect or any(other.suspect for other in self.running)
            if len(self.running) >= (1 if alone else self._max_streams):
                break
            if job.awaited and job.awaited[0] in self.running and job.awaited[0].num_read < job.awaited[1]:
                continue
            try:
                self._try_start(job)
            except OverBudget:
                if self.running:
                    break
                failed.append((job, self._too_long(job)))
        return failed

    def plan(self) -> list[tuple[Job, int]]:
        """Every generating job gets its token. Prompts share a chunk, the shortest first, and stop at their marks."""
        generating = [job for job in self.running if job.num_unread == 1 and not job.blocked]
        room = self._chunk_tokens
        if generating or any(job.request.idle for job in self.running):
            room = min(room, SHARED_CHUNK_TOKENS)
        plan = [(job, 1) for job in generating]
        for job in sorted(
            (job for job in self.running if job.num_unread > 1 and not job.blocked), key=lambda job: job.num_unread
        ):
            limits = [mark - job.num_read for mark in job.marks if mark > job.num_read]
            limits += [max(job.num_scored - job.num_read, 0) + SCORED_CHUNK_TOKENS] * job.request.score
            if count := min(room, job.num_unread, *limits):
                plan.append((job, count))
                room -= count
        return plan

    def make_room(self) -> list[tuple[Job, Exception]]:
        """Gives every job a place for its next token, preempting the youngest. Returns a job that cannot go on."""
        for job in list(self.running):
            while job.state and not self.reserve(job, 0):
                if len(self.running) == 1:
                    return [(job, self._too_long(job))]
                self.preempt(self.running[-1])
        return []

    def reserve(self, job: Job, num_drafts: int) -> bool:
        assert job.state
        try:
            self._pool.grow(job.state, len(job.tokens) + num_drafts)
        except OverBudget:
            return False
        return True

    def passed(self, job: Job) -> None:
        if job.state and job.num_read in job.marks:
            self._cache.store(job.ids(), job.state)

    def preempt(self, job: Job, keep: bool = True) -> None:
        self.remove(job, keep)
        self.waiting.insert(0, job)

    def remove(self, job: Job, keep: bool) -> None:
        (self.running if job.state else self.waiting).remove(job)
        state, job.state, job.awaited = job.state, None, None
        if state and keep and not job.request.score:
            self._cache.store(job.ids(), state, last_use=True)

    def _try_start(self, job: Job) -> None:
        ids, pool = job.ids(), self._pool
        caches = self._cache.enabled and not job.request.score
        match = self._cache.find(ids, job.request.marks) if caches else Match()
        if caches and self._follow(job, match):
            return
        # Evicting snapshots helps only if the running jobs leave enough.
        held = {id(page) for other in self.running if other.state for page in other.state.pages}
        held_bytes = len(held) * pool.page_bytes + len(self.running) * pool.state_bytes
        reused = sum(id(page) in held for page in match.state.pages) if match.state else 0
        if held_bytes + pool.bytes_for(len(ids)) - reused * pool.page_bytes > pool.budget_bytes:
            raise OverBudget
        try:
            state = pool.fork(match.state, match.length) if match.state else pool.new_sequence()
        except OverBudget:  # there is room for one state, but not for two
            state = None
        match.state = None
        state = state or pool.new_sequence()
        pool.grow(state, len(ids))

        job.state, job.awaited, job.marks = state, None, set()
        if caches and pool.state_bytes:
            job.marks = {*job.request.marks, *fallback_marks(state.length, len(ids))}
            beyond = match.shared - state.length >= (WORTH_MOVING if state.length else WORTH_A_SNAPSHOT)
            if beyond and all(abs(match.shared - mark) >= WORTH_A_SNAPSHOT for mark in job.request.marks):
                job.marks.add(match.shared)  # prompts have been seen to branch here
        if job.num_cached is None:
            job.num_cached = state.length
        self.waiting.remove(job)
        self.running.append(job)

    def _follow(self, job: Job, match: Match) -> bool:
        """Makes the job wait if a running one is about to read the start that they share."""
        ids = job.ids()
        for other in self.running:
            shared = min(common_length(other.ids(), ids), len(ids) - 1)
            if other.request.score or shared < match.length + WORTH_A_SNAPSHOT:
                continue
            match.shared = max(match.shared, shared)
            if shared > other.num_read:
                near = [mark for mark in other.marks if max(other.num_read, shared - WORTH_MOVING) < mark <= shared]
                mark = max(near, default=shared)
                other.marks.add(mark)
                job.awaited = other, mark
                return True
            if other.state and not self._pool.state_bytes:  # attention alone can be cut back to any length
                match.state, match.length = self._pool.freeze(other.state), shared
        return False

    def _too_long(self, job: Job) -> ResourceError:
        return ResourceError(
            f"{len(job.tokens):,} tokens need {human_bytes(self._pool.bytes_for(len(job.tokens)))} of cache, and "
            f"{human_bytes(self._pool.budget_bytes)} are allowed. Raise --cache-memory, use --kv-cache q8, or "
            "shorten the prompt."
        )
