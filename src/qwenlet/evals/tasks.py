"""Labelled tasks from the user's tables."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.evals.graders import AnswerKey, check_key, expected_fields, suited_grader
from qwenlet.evals.labels import distinct_labels
from qwenlet.evals.matching import affirmed
from qwenlet.evals.values import ValueComparison
from qwenlet.jobs.answering.tasks import Task
from qwenlet.jobs.prompts.choices import CHOICE_COLUMNS, normal, read_choices
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.prompts.labelled import LabelledRow, read_labelled
from qwenlet.tables.read import TableSource
from qwenlet.tables.rows import Row, as_text


@dataclass(frozen=True)
class LabelledTask:
    """A task with what it expects."""

    place: str
    task: Task
    key: AnswerKey
    row: Row = field(default_factory=lambda: Row(""))


@dataclass(frozen=True)
class Grading:
    """What the flags say about grading."""

    grader: str | None = None  # by default each task gets the one that suits it
    tolerance: float | None = None


def read_tasks(
    source: TableSource, given: RowFormat, grading: Grading, skip_bad_rows: bool = False, also_used: Sequence[str] = ()
) -> list[LabelledTask]:
    """Returns a task for each row, or raises one error that lists the bad rows."""
    tasks = read_labelled(
        source,
        given,
        lambda row: _labelled(row, given, grading),
        skip_bad_rows=skip_bad_rows,
        also_used=[*also_used, *CHOICE_COLUMNS],
    )
    _report_ambiguous_dates(tasks)
    labels = _labels(tasks, given)
    return [replace(task, key=replace(task.key, labels=labels)) for task in tasks]


def _labelled(read: LabelledRow, given: RowFormat, grading: Grading) -> LabelledTask:
    question = read.question
    choices = question.choices
    if given.prompt is not None:  # the prompt lists them in its own way, if at all
        with suppress(RequestError):
            choices = read_choices(read.row)
    expected = read.expected
    if expected is None and question.replies:
        expected = _said(question.replies[0])
    comparison = ValueComparison(grading.tolerance, read.spelling)
    grader = as_text(read.row.get("grader")).lower() or grading.grader
    if not grader and given.options.choices is not None:
        grader = "exact"
    grader = grader or suited_grader(expected, len(choices) > 1, bool(question.tools), comparison)
    key = AnswerKey(grader, expected, choices, comparison=comparison)
    check_key(key)
    if given.options.choices is not None and isinstance(expected, str) and not expected.startswith("["):
        _require_label(expected, given.options.choices)
    return LabelledTask(read.place, Task.of(question, given.options), key, read.row)


def _said(reply: Json) -> Any:
    """Returns what the reply in a row's own chat gives: its calls, or else its text."""
    content = reply.get("content")
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return reply.get("tool_calls") or content


def _require_label(expected: str, labels: Sequence[str]) -> None:
    if normal(expected) not in map(normal, labels):
        raise RequestError(f"Its answer, {expected!r:.80}, is not among --choices. Add it there, or correct it.")


def _labels(tasks: Sequence[LabelledTask], given: RowFormat) -> list[str]:
    """Returns the labels that the tasks pick from, if they are listed, named in the prompt or mostly repeated."""
    if given.options.choices is not None:
        return list(given.options.choices)
    schema = given.options.answer_schema
    if isinstance(schema, dict) and "enum" in schema:
        return distinct_labels(schema["enum"])
    labels = distinct_labels(task.key.expected for task in tasks)
    named = affirmed(f"{given.system or ''}\n{given.prompt or ''}", labels)
    return labels if len(named) == len(labels) or 2 * len(labels) <= len(tasks) else []


def _report_ambiguous_dates(tasks: Sequence[LabelledTask]) -> None:
    for task in tasks:
        for value in (task.key.expected, *expected_fields(task.key).values()):
            try:
                task.key.comparison.spelling.date(as_text(value))
            except RequestError as error:
                notice("%s: %s Until then, such dates are compared as text.", task.place, error)
                return
