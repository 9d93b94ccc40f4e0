"""Decides how many tokens of each running job go into the next step."""

from collections.abc import Sequence

from qwenlet.engine.request import Job

CHUNK_TOKENS = 256  # of prefill in one step; more gains nothing
SHARED_CHUNK_TOKENS = 48  # while somebody is waiting for a next token, or may be about to
SCORED_CHUNK_TOKENS = 64  # each has a megabyte of logits

Plan = list[tuple[Job, int]]  # each job with its number of tokens


def plan_step(running: Sequence[Job], chunk_tokens: int) -> Plan:
    """Every decoding job gets its tokens, and the prompts share one chunk."""
    plan = []
    prefilling = []
    for job in running:
        if job.blocked:
            continue
        if job.is_decoding:
            plan.append((job, _tokens_wanted(job)))
        else:
            prefilling.append(job)
    if not prefilling:
        return plan
    if plan or any(job.request.idle for job in running):
        chunk_tokens = min(chunk_tokens, SHARED_CHUNK_TOKENS)
    return plan + _share_chunk(prefilling, chunk_tokens)


def _share_chunk(jobs: Sequence[Job], chunk_tokens: int) -> Plan:
    """The shortest prompts go first, but half of the chunk is kept for the one that has been passed over longest."""
    half = -(-chunk_tokens // 2)
    wanted = {job: _tokens_wanted(job) for job in jobs}
    counts = dict.fromkeys(jobs, 0)
    overdue = max(jobs, key=lambda job: job.steps_passed_over)
    if overdue.steps_passed_over:
        counts[overdue] = min(wanted[overdue], half)
    room = chunk_tokens - counts[overdue]
    for job in sorted(jobs, key=lambda job: job.num_remaining):
        more = min(wanted[job] - counts[job], room)
        counts[job] += more
        room -= more
        if counts[job] >= min(wanted[job], half):
            job.steps_passed_over = 0
        else:
            job.steps_passed_over += 1
    return [(job, count) for job, count in counts.items() if count]


def _tokens_wanted(job: Job) -> int:
    """The most that a job can take in one step. It stops at marks and at its `prefill_end`; logits take memory."""
    limits = [job.num_remaining]
    limits += [mark - job.num_computed for mark in (*job.marks, job.prefill_end) if mark > job.num_computed]
    if job.request.score:
        unscored = max(job.num_scored - job.num_computed, 0)
        limits.append(unscored + SCORED_CHUNK_TOKENS)
    return min(limits)
