"""A dry run: what the first tasks would ask, how many tokens all would take, and for how long."""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import Error
from qwenlet.jobs.answering.local import LocalAnswerer, SharedPrefix, exchange_for, instructed
from qwenlet.jobs.tasks import Answer, Task, answer_all

NUM_SHOWN = 5
NUM_TIMED = 8
TIMED_TOKENS = 128  # of each reply that is timed
MOST_LISTED_ERRORS = 20


@dataclass
class DryRunReport:
    """What a command would do. The fields are the keys of `--dry-run --json`."""

    model: str = ""
    rows: int = 0  # that are still to do
    kept: int = 0
    failed: int = 0
    errors: list[str] = field(default_factory=list)  # the first of them
    prompts: list[str] = field(default_factory=list)  # the first, as the model gets them
    answers: list[str] = field(default_factory=list)  # to those, where they are known
    prompt_tokens: int | None = 0  # None for an endpoint, whose tokenizer is not known
    completion_tokens: int | None = None  # to learn, in training
    seconds: float | None = None
    at_least: bool = False  # the timed replies were cut short

    def add_error(self, error: str) -> None:
        """Counts a row that would fail."""
        self.failed += 1
        if len(self.errors) < MOST_LISTED_ERRORS:
            self.errors.append(error)


def readable(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Returns a prompt's text, with each picture's tokens counted in place of being spelled."""
    text = tokenizer.decode(list(ids))
    return re.sub(r"(<\|(image|video)_pad\|>)+", lambda run: f"[{run[0].count('<')} {run[2]} tokens]", text)


def preview_tasks(local: LocalAnswerer, tasks: Iterable[Task], preview: DryRunReport) -> None:
    """Adds tasks to a preview. It tokenizes all, and times the model on the first few."""
    shared = SharedPrefix()
    timed: list[Task] = []
    num_tokens = 0
    num_uncached = 0
    num_uncached_timed = 0
    for task in tasks:
        try:
            ids = _prompt_ids(local, task)
        except Error as error:
            preview.add_error(f"{task.row.place}: {error}")
            continue
        preview.rows += 1
        num_tokens += len(ids)
        num_uncached += len(ids) - shared.add(ids)
        if len(preview.prompts) < NUM_SHOWN:
            preview.prompts.append(readable(local.model.tokenizer, ids))
        if len(timed) < NUM_TIMED:
            timed.append(task)
            num_uncached_timed = num_uncached
    preview.prompt_tokens = num_tokens
    if not timed:
        preview.seconds = 0.0
        return
    prefill_seconds, _ = _timed(local, timed, 1)
    decode_seconds, answers = _timed(local, timed, TIMED_TOKENS)
    num_again = sum(answer.prompt_tokens - answer.cached_tokens for answer in answers)  # what the cache did not keep
    token_seconds = prefill_seconds / max(num_uncached_timed, 1)
    decode_seconds = max(decode_seconds - token_seconds * num_again, 0)
    preview.seconds = token_seconds * num_uncached + decode_seconds / len(timed) * preview.rows
    preview.at_least = any(answer.completion_tokens >= TIMED_TOKENS for answer in answers)


def _prompt_ids(local: LocalAnswerer, task: Task) -> list[int]:
    if task.request:
        with exchange_for(task.request, "", local.model, task.options) as exchange:
            return exchange.prepare()[0].prompt.ids
    options = task.options
    if options.choices is not None:
        options = options.model_copy(update={"think": False})
    return local.model.prepare_chat(instructed(local.model, task.prompt), options).prompt.ids


def _timed(local: LocalAnswerer, tasks: Sequence[Task], max_tokens: int) -> tuple[float, list[Answer]]:
    start = time.perf_counter()
    shortened = [_shortened(task, max_tokens) for task in tasks]
    answers = [answer for _, answer in answer_all(local, shortened)]
    return time.perf_counter() - start, answers


def _shortened(task: Task, max_tokens: int) -> Task:
    options = task.options.model_copy(update={"max_tokens": min(task.options.max_tokens or max_tokens, max_tokens)})
    if not task.request:
        return Task(task.messages, options)
    body = dict(task.request.body)
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        if isinstance(body.get(name), int):
            body[name] = min(body[name], max_tokens)
    return Task([], options, replace(task.request, body=body))
