"""One job's part in a step: the span that goes into the model, and what is done with the output."""

from qwenlet.core.batch import Span
from qwenlet.core.tensors import Floats
from qwenlet.engine.request import Job

MOST_FORCED = 15  # tokens of one job in one step, so that a step of 16 streams is no larger than a chunk of prefill


def span_for(job: Job, count: int, drafts: list[int]) -> Span:
    """The next `count` tokens of a running job, and then those of its drafts that are worth checking."""
    assert job.state
    request = job.request
    first = job.state.length
    last = first + count
    num_logits = 1 if last == len(job.tokens) and request.max_tokens else 0
    masks = request.listener.masks(drafts) if num_logits else []
    if masks:
        drafts = drafts[: len(masks) - 1]
    if request.score:
        num_logits = max(num_logits, min(count, last - job.num_scored))
    span = Span(job.state, [*job.tokens[first:last], *drafts], len(drafts), num_logits + len(drafts))
    span.prefill = job.in_prefill
    if masks and not request.score:
        span.masks = masks
        if request.may_rule_out is not None:
            span.shortlist = job.sampler.shortlist([*request.may_rule_out, *drafts])
    if request.pictures:
        request.pictures.apply(span, job.embeddings)
    return span


def report_prefill(job: Job, span: Span, logits: Floats) -> None:
    """Tells the listener how far the span takes the prompt, and passes on the logits that it wants."""
    request = job.request
    end = span.state.length + len(span.tokens)
    num_prefilled = min(end - span.num_drafts, len(request.prompt))
    if request.score and num_prefilled > job.num_scored:  # a job that was preempted prefills some tokens twice
        first_row_token = end - span.num_logits
        request.listener.on_logits(logits[job.num_scored - first_row_token : num_prefilled - first_row_token])
        job.num_scored = num_prefilled
    request.listener.on_progress(num_prefilled, job.num_cached or 0)


def generate(job: Job, span: Span, logits: Floats, context: int) -> tuple[str | None, int]:
    """Adds a token that is chosen from the span's logits, another for each draft that is right, and any forced ones.

    Returns the reason if that ends the job, and the number of drafts that stay.
    """
    listener = job.request.listener
    drafts = span.tokens[len(span.tokens) - span.num_drafts :]
    rows = logits[-1 - span.num_drafts :]
    job.num_forced = 0
    reason = _choose(job, rows[0], context)
    num_accepted = 0
    for row, draft in enumerate(drafts, 1):
        if reason or job.tokens[-1] != draft:
            break
        if span.masks and listener.masks()[0] is not span.masks[row]:  # the row may lack logits that are now wanted
            break
        num_accepted += 1
        reason = _choose(job, rows[row], context)
    while not reason and (token := listener.forced_token()) is not None and job.num_forced < MOST_FORCED:
        job.num_forced += 1
        job.sampler.skip()
        reason = _add(job, token, context)
    return reason, num_accepted


def _choose(job: Job, logits: Floats, context: int) -> str | None:
    token, allowed, penalize = job.request.listener.steer(logits)
    if token is None:
        token = job.sampler.choose(logits, allowed, penalize)
    else:
        job.sampler.skip()
    return _add(job, token, context)


def _add(job: Job, token: int, context: int) -> str | None:
    """Adds a token to the reply. Returns the reason if that ends the job."""
    job.sampler.record(token)
    job.tokens.append(token)
    if job.request.listener.on_token(token):
        return "stop"
    if job.num_generated >= job.request.max_tokens or len(job.tokens) >= context:
        return "length"
    return None
