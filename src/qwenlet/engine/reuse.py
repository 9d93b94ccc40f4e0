"""Finds what a job can start from, and chooses where it takes snapshots for later prompts."""

from collections.abc import Sequence

from qwenlet.cache.pool import Pool
from qwenlet.cache.prefix import Match, common_length
from qwenlet.core.tensors import Ints
from qwenlet.engine.request import Awaited, Job

WORTH_A_SNAPSHOT = 32  # tokens; prefilling fewer again costs about what the extra step and copy would
WORTH_MOVING = 8  # tokens between a snapshot and a later branch, which every prompt that follows would prefill again
FALLBACK_DISTANCES = [32 * 4**power for power in range(8)]
SHORTEST_FALLBACK = 256
MOST_AWAITED = 8  # snapshots that one job waits for, since each may find no room


def fallback_marks(start: int, length: int) -> set[int]:
    """Places in a long prompt, ever sparser away from its end, where the question usually is.

    A prompt that differs only in its last n tokens then prefills about 4n of them again at most.
    """
    marks = {length - distance for distance in FALLBACK_DISTANCES}
    return {mark for mark in marks if mark - start >= SHORTEST_FALLBACK}


def snapshot_marks(job: Job, shared: int) -> set[int]:
    """The marks of a job that has just started, and that has `shared` tokens in common with an earlier prompt."""
    start = job.num_computed
    marks = {*job.request.marks, *fallback_marks(start, len(job.tokens))}
    least_gain = WORTH_MOVING if start else WORTH_A_SNAPSHOT
    is_near_a_mark = any(abs(shared - mark) < WORTH_A_SNAPSHOT for mark in job.request.marks)
    if shared - start >= least_gain and not is_near_a_mark:
        marks.add(shared)  # prompts have been seen to branch here
    return marks


def follow(job: Job, ids: Ints, match: Match, running: Sequence[Job], pool: Pool) -> bool:
    """Makes a job wait if a running one is about to prefill the prefix that they share, and says whether it did.

    Otherwise it adds to the match what the running jobs offer.
    """
    for other in running:
        shared = min(common_length(other.ids(), ids), len(ids) - 1)
        if other.request.score or shared < match.length + WORTH_A_SNAPSHOT:
            continue
        match.shared = max(match.shared, shared)
        if shared <= other.num_computed:
            if other.state and not pool.state_bytes:  # attention alone can be cut back to any length
                match.state = pool.freeze(other.state)
                match.length = shared
        elif job.num_awaited < MOST_AWAITED:
            earliest = max(other.num_computed, shared - WORTH_MOVING)
            mark = max((mark for mark in other.marks if earliest < mark <= shared), default=shared)
            other.marks.add(mark)
            job.awaited = Awaited(other, mark)
            job.num_awaited += 1
            return True
    return False
