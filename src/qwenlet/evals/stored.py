"""Takes the answers to grade from a batch job's output, in place of generating them."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.evals.matching import parsed
from qwenlet.evals.tasks import LabelledTask
from qwenlet.jobs.answering.tasks import Answer, Task
from qwenlet.jobs.keys import task_key
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.prompts.labelled import read_labelled
from qwenlet.tables.read import TableSource
from qwenlet.tables.results import ANSWER_COLUMN, TOKEN_COLUMNS
from qwenlet.tables.rows import Row, as_text

NOT_FOUND = "No row there asks the same. Give the --prompt and the files that batch was given."


def is_file_of_answers(name: str) -> bool:
    """Whether `--answers` names a file, as opposed to a column of the tasks."""
    return Path(name).is_file()


def stored_answers(name: str, tasks: Sequence[LabelledTask], given: RowFormat) -> list[Answer]:
    """Returns each task's answer: from its own row, or from the row of a file that has the same messages."""
    if not is_file_of_answers(name):
        if not any(task.row.has(name) for task in tasks):
            columns = ", ".join(tasks[0].row.values)
            raise RequestError(f"--answers {name} is neither a file nor a column. The tasks have: {columns:.400}.")
        return [_answer_in(task.row, name) for task in tasks]
    rows = read_labelled(
        TableSource([Path(name)]), replace(given, expected=()), lambda row: row, skip_bad_rows=True, needs_answers=False
    )
    if not rows[0].row.has(ANSWER_COLUMN):
        raise RequestError(f"{name} has no column {ANSWER_COLUMN}. Give --answers an output of qwenlet batch.")
    by_messages = defaultdict[str, deque[Answer]](deque)
    for row in rows:
        by_messages[_key(Task.of(row.question, given.options))].append(_answer_in(row.row, ANSWER_COLUMN))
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
