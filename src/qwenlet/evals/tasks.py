"""Labelled tasks from the user's tables, and the answers that a batch job has given to them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.evals.graders import AnswerKey, check_key, suited_grader
from qwenlet.evals.matching import affirmed, distinct_labels, parsed
from qwenlet.evals.values import ValueComparison
from qwenlet.extract.checked import read_checked
from qwenlet.extract.results import Form
from qwenlet.jobs.keys import task_key
from qwenlet.jobs.labelled import LabelledRow, read_labelled
from qwenlet.jobs.prompts.choices import CHOICE_COLUMNS, normal, read_choices
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.tasks import Answer, Task
from qwenlet.tables.read import TableSource
from qwenlet.tables.results import ANSWER_COLUMN, TOKEN_COLUMNS, is_marked
from qwenlet.tables.rows import Row, as_text

NOT_FOUND = "No row there asks the same. Give the --prompt and the files that batch was given."


@dataclass(frozen=True)
class LabelledTask:
    """A task with what it expects."""

    task: Task
    key: AnswerKey
    is_unchecked: bool = False  # what it expects is only a job's answer

    @property
    def place(self) -> str:
        """Where it stands in the tables."""
        return self.task.row.place


@dataclass(frozen=True)
class Grading:
    """What the flags say about grading."""

    grader: str | None = None  # by default each task gets the one that suits it
    tolerance: float | None = None


def read_tasks(
    source: TableSource,
    given: RowFormat,
    grading: Grading,
    skip_bad_rows: bool = False,
    also_used: Sequence[str] = (),
    form: Form | None = None,
) -> list[LabelledTask]:
    """Returns a task for each row, or raises one error that lists the bad rows. With a form, the checked ones."""
    make = partial(_labelled, given=given, grading=grading)
    if form:
        return read_checked(source, form, make, skip_bad_rows, given.needs_question)
    tasks = read_labelled(source, given, make, skip_bad_rows=skip_bad_rows, also_used=[*also_used, *CHOICE_COLUMNS])
    labels = _labels(tasks, given)
    return [replace(task, key=replace(task.key, labels=labels)) for task in tasks]


def _labelled(read: LabelledRow, given: RowFormat, grading: Grading) -> LabelledTask:
    task = read.task
    choices = task.choices
    if given.prompt is not None:  # the prompt lists them in its own way, if at all
        with suppress(RequestError):
            choices = read_choices(task.row)
    expected = read.expected
    if expected is None and task.replies:
        expected = _said(task.replies[0])
    comparison = ValueComparison(grading.tolerance, read.spelling)
    grader = as_text(task.row.get("grader")).lower() or grading.grader
    if not grader and given.options.choices is not None:
        grader = "exact"
    grader = grader or suited_grader(expected, len(choices) > 1, bool(task.tools), comparison)
    key = AnswerKey(grader, expected, choices, comparison=comparison)
    check_key(key)
    if given.options.choices is not None and isinstance(expected, str) and not expected.startswith("["):
        _require_label(expected, given.options.choices)
    return LabelledTask(task, key, read.is_unchecked)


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


def checked_tasks(tasks: list[LabelledTask], is_self_graded: bool) -> list[LabelledTask]:
    """Returns the tasks whose right answers somebody stands behind. A job's answers are no measure of themselves."""
    checked = [task for task in tasks if not task.is_unchecked]
    if not checked and is_self_graded:
        raise RequestError(
            "Nobody has checked these answers, so they would be graded against themselves. Correct the wrong ones, "
            "mark the right ones in a column named checked, or name a column of right answers with --expected."
        )
    if not checked:
        notice("Nobody has checked these answers, so this measures only how far a model agrees with that job.")
    elif len(checked) < len(tasks) and any(is_marked(task.task.row) for task in tasks):
        notice("Only the %d of %d rows that are corrected or marked as checked are graded.", len(checked), len(tasks))
        return checked
    return tasks


def is_file_of_answers(name: str) -> bool:
    """Whether `--answers` names a file, as opposed to a column of the tasks."""
    return Path(name).is_file()


def stored_answers(name: str, tasks: Sequence[LabelledTask], given: RowFormat) -> list[Answer]:
    """Returns each task's answer: from its own row, or from the row of a file that has the same messages."""
    if not is_file_of_answers(name):
        if not any(task.task.row.has(name) for task in tasks):
            columns = ", ".join(tasks[0].task.row.values)
            raise RequestError(f"--answers {name} is neither a file nor a column. The tasks have: {columns:.400}.")
        return [_answer_in(task.task.row, name) for task in tasks]
    rows = read_labelled(
        TableSource([Path(name)]), replace(given, expected=()), lambda row: row, skip_bad_rows=True, needs_answers=False
    )
    if not rows[0].task.row.has(ANSWER_COLUMN):
        raise RequestError(f"{name} has no column {ANSWER_COLUMN}. Give --answers an output of qwenlet batch.")
    by_messages = defaultdict[str, deque[Answer]](deque)
    for row in rows:
        by_messages[_key(row.task)].append(_answer_in(row.task.row, ANSWER_COLUMN))
    answers = []
    for task in tasks:
        same = by_messages[_key(task.task)]
        answers.append(same.popleft() if same else Answer(error=NOT_FOUND))
    return answers


def _key(task: Task) -> str:
    return task_key(Task(task.messages))


def _answer_in(row: Row, column: str) -> Answer:
    """Returns a cell as an answer, with what `batch` wrote beside it."""
    answer = Answer(as_text(row.get(column)))
    if column != ANSWER_COLUMN:
        return answer
    counts = {name: int(text) for name in TOKEN_COLUMNS if (text := as_text(row.get(name))).isdecimal()}
    calls = parsed(row.get("tool_calls"))
    return replace(
        answer,
        tool_calls=[call for call in calls if isinstance(call, dict) and "name" in call] if calls else [],
        finish_reason=as_text(row.get("finish_reason")) or None,
        error=as_text(row.get("error")) or None,
        **counts,  # type: ignore[arg-type]
    )
