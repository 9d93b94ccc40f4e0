"""Reads tasks with their right answers, for evaluating and for training."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import listed, notice
from qwenlet.jobs.batch.edits import Edits
from qwenlet.jobs.batch.writing import OutputFile
from qwenlet.jobs.journal import journal_path, open_journal
from qwenlet.jobs.prompts.chats import without_nulls
from qwenlet.jobs.prompts.expected import ANSWER_COLUMNS, AnswerColumns
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.prompts.questions import CHAT_COLUMNS, QuestionReader, likely_columns
from qwenlet.jobs.tasks import Task
from qwenlet.tables.read import TableSource
from qwenlet.tables.resaved import Resaving, comparable
from qwenlet.tables.results import (
    ANSWER_COLUMN,
    answered_fields,
    field_column,
    is_batch_output,
    is_marked,
    without_apostrophes,
)
from qwenlet.tables.rows import Row, Table, is_among
from qwenlet.tables.spelling import Spelling

MOST_LISTED_ROWS = 20


Item = TypeVar("Item")


@dataclass(frozen=True)
class LabelledRow:
    """A row's task, and what its columns say is right."""

    task: Task
    expected: Any  # None if it has no answer
    spelling: Spelling
    is_unchecked: bool = False  # that is only what a job answered: nobody has corrected the row, or marked it


def read_labelled(
    source: TableSource,
    given: RowFormat,
    make: Callable[[LabelledRow], Item],
    *,
    skip_bad_rows: bool = False,
    needs_answers: bool = True,
    also_used: Sequence[str] = (),
) -> list[Item]:
    """Returns what `make` gives for every row, or raises one error that lists the rows that it or the reader refuse."""
    tables = source.open([*likely_columns(given), *also_used])
    return labelled_rows(tables, given, make, skip_bad_rows, needs_answers, also_used)


def labelled_rows(
    tables: Sequence[Table],
    given: RowFormat,
    make: Callable[[LabelledRow], Item],
    skip_bad_rows: bool = False,
    needs_answers: bool = True,
    also_used: Sequence[str] = (),
) -> list[Item]:
    """The same for tables that are open."""
    good = []
    bad = []
    for table in tables:
        answered: dict[str, Json] = {}
        if is_batch_output(table):
            table, answered = _restored(table)
        reader = QuestionReader(table, given, holds_answers=True)
        columns = AnswerColumns(table, given, [*reader.columns, *also_used])
        if needs_answers:
            _check_answer_columns(reader, columns, also_used)
        else:
            reader.report_unused()
        names = columns.columns
        for row in table.rows():
            is_unchecked = _is_as_answered(row, answered.get(row.place, {}), names) and not is_marked(row)
            if len(tables) > 1:
                row = replace(row, place=f"{table.name}, {row.place}")
            try:
                task = reader.read(row)
                expected = columns.of(row) if needs_answers else None
                if table.null_padded and (task.tools or isinstance(expected, list)):
                    expected = without_nulls(expected)
                good.append(make(LabelledRow(task, expected, columns.spelling, is_unchecked)))
            except RequestError as error:
                bad.append(f"{row.place}: {error}")
    if bad:
        name = tables[0].name if len(tables) == 1 else "The input"
        lines = listed(bad, MOST_LISTED_ROWS, "\n  ")
        report = f"{name} has bad rows ({len(bad):,} of {len(bad) + len(good):,}):\n  {lines}"
        if not good:
            raise RequestError(report)
        if not skip_bad_rows:
            raise RequestError(f"{report}\nFix them, or add --skip-bad-rows.")
        notice("%s", report)
    return good


def _restored(table: Table) -> tuple[Table, dict[str, Json]]:
    """Returns a job's output without what a spreadsheet did to it, and by each row's place the model's own cells.

    The job's journal knows every cell. Without it, the column `answer` still has the fields.
    """
    edits = _journalled_edits(Path(table.name))
    rows = [replace(row, values=without_apostrophes(row.values)) for row in table.rows()]
    known = {}
    answered = {}
    for row in rows:
        if written := edits.origins.get(row.place):
            known[row.place] = written.record | edits.cells.get(written.key, {})
            answered[row.place] = {name: cell for name, cell in written.record.items() if name not in written.inputs}
        else:
            fields = {field_column(row, name): value for name, value in (answered_fields(row) or {}).items()}
            known[row.place] = answered[row.place] = fields
    pairs = ((value, row.get(name)) for row in rows for name, value in known[row.place].items())
    resaving = Resaving.of(table.separator, pairs)
    for row in rows if table.separator else ():
        for name in known[row.place].keys() & row.values:
            row.values[name] = comparable(resaving.restored(known[row.place][name], row.values[name]))
    return replace(table, rows=lambda: iter(rows)), answered


def _journalled_edits(output: Path) -> Edits:
    if journal_path(output).exists():
        with suppress(Error), open_journal(journal_path(output), dry_run=True) as journal:
            file = OutputFile(output, journal)
            return file.compared_with(file.version)
    return Edits()


def _is_as_answered(row: Row, answered: Json, columns: Sequence[str]) -> bool:
    model = Row("", answered)
    same = (model.has(name) and comparable(row.get(name)) == comparable(model.get(name)) for name in columns)
    return bool(columns) and all(same)


def _check_answer_columns(reader: QuestionReader, answers: AnswerColumns, also_used: Sequence[str]) -> None:
    table = reader.table
    is_chat = any(is_among(name, CHAT_COLUMNS) for name in reader.columns)
    if not (answers.found or is_chat):
        raise RequestError(
            f"No column of {table.name} is known to hold the right answers. {table.listing()} Name one with --expected."
        )
    used = [*answers.columns, *also_used]
    if is_batch_output(table) and not is_among(ANSWER_COLUMN, used) and any(map(answered_fields, table.sample)):
        notice("%s: the right answers are taken from %s, and not from answer.", table.name, ", ".join(used))
        used.append(ANSWER_COLUMN)
    reader.report_unused(used, ANSWER_COLUMNS)
