"""One job's part in a step: the span that goes into the model, and what is done with the output."""

from qwenlet.core.batch import Span
from qwenlet.core.tensors import Floats
from qwenlet.engine.request import Job


def span_for(job: Job, count: int, drafts: list[int]) -> Span:
    """The next `count` tokens of a running job, and then its drafts."""
    assert job.state
    request = job.request
    first = job.state.length
    last = first + count
    num_logits = 1 if last == len(job.tokens) and request.max_tokens else 0
    if request.score:
        num_logits = max(num_logits, min(count, last - job.num_scored))
    span = Span(job.state, [*job.tokens[first:last], *drafts], len(drafts), num_logits + len(drafts))
    span.prefill = job.in_prefill
    if span.num_logits and request.may_rule_out is not None and not request.score:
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


def generate(job: Job, logits: Floats, context: int) -> str | None:
    """Adds a token that is chosen from one row of logits. Returns the reason if that ends the job."""
    listener = job.request.listener
    token, allowed, penalize = listener.steer(logits)
    if token is None:
        token = job.sampler.choose(logits, allowed, penalize)
    job.sampler.record(token)
    job.tokens.append(token)
    if listener.on_token(token):
        return "stop"
    if job.num_generated >= job.request.max_tokens or len(job.tokens) >= context:
        return "length"
    return None
