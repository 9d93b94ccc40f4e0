"""Who goes next, and who has to give way. Together these rules bound the wait of every request."""

from collections import Counter
from collections.abc import Callable, Sequence

from qwenlet.engine.request import Job

TURN_STEPS = 512  # that a job runs before a waiting one may take its stream


def in_turn(waiting: Sequence[Job], running: Sequence[Job]) -> list[Job]:
    """The waiting jobs in the order to try them: by the streams that their group would then have, and by ticket."""
    streams = Counter(job.group for job in running)
    order = {}
    for job in sorted(waiting, key=lambda job: job.ticket):
        streams[job.group] += 1
        order[job] = streams[job.group]
    return sorted(order, key=order.__getitem__)


def giving_way(waiter: Job, running: Sequence[Job], short_of_memory: bool, resumes: Callable[[Job], bool]) -> list[Job]:
    """The running jobs that may be preempted for a waiting one, those with the weakest claim first.

    `running` is in the order of tickets. `resumes` says whether a job that is preempted can go on from a snapshot.
    """
    streams = Counter(job.group for job in running)
    waiter_streams = streams[waiter.group]
    yielding = []

    def give_way(job: Job) -> None:
        yielding.append(job)
        streams[job.group] -= 1

    if short_of_memory and not waiter_streams:  # later arrivals may pass it, as long as they do not delay it
        for job in reversed(running):
            if job.ticket > waiter.ticket:
                give_way(job)
    while streams and max(streams.values()) > waiter_streams + 1:  # groups get equal shares
        ((largest, _),) = streams.most_common(1)
        give_way(next(job for job in reversed(running) if job.group == largest and job not in yielding))
    for job in sorted(running, key=lambda job: -job.num_steps):
        keeps_progress = resumes(job) and not short_of_memory
        if job not in yielding and streams[job.group] > waiter_streams and _has_had_turn(job, keeps_progress):
            give_way(job)
    return yielding


def _has_had_turn(job: Job, keeps_progress: bool) -> bool:
    """A job that would have to prefill again gets a step more for each token of that, so that this costs little."""
    if keeps_progress:
        return job.num_steps >= TURN_STEPS
    return job.num_steps >= TURN_STEPS + job.length_at_start
