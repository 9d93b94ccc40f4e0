"""Reads questions with their right answers, for evaluating and for training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.jobs.prompts.chats import without_nulls
from qwenlet.jobs.prompts.expected import ANSWER_COLUMNS, Expectations
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.prompts.questions import CHAT_COLUMNS, Question, QuestionReader, likely_columns
from qwenlet.tables.read import TableSource
from qwenlet.tables.results import ANSWER_COLUMN, answered_fields, is_batch_output
from qwenlet.tables.rows import Row, Table, is_among
from qwenlet.tables.spelling import Spelling

MOST_LISTED_ROWS = 20

Item = TypeVar("Item")


@dataclass(frozen=True)
class LabelledRow:
    """A row, what it asks, and what its columns say is right."""

    place: str  # with the table's name, if there are several
    row: Row
    question: Question
    expected: Any  # None if it has no answer
    spelling: Spelling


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
    good = []
    bad = []
    for table in tables:
        reader = QuestionReader(table, given, holds_answers=True)
        expectations = Expectations(table, given, [*reader.columns, *also_used])
        if needs_answers:
            _check_answer_columns(reader, expectations, also_used)
        else:
            reader.report_unused()
        for row in map(reader.cleaned, table.rows()):
            place = f"{table.name}, {row.place}" if len(tables) > 1 else row.place
            try:
                question = reader.read(row)
                expected = expectations.of(row) if needs_answers else None
                if table.null_padded and (question.tools or isinstance(expected, list)):
                    expected = without_nulls(expected)
                good.append(make(LabelledRow(place, row, question, expected, expectations.spelling)))
            except RequestError as error:
                bad.append(f"{place}: {error}")
    if bad:
        report = _report(tables, bad, len(good))
        if not good:
            raise RequestError(report)
        if not skip_bad_rows:
            raise RequestError(f"{report}\nFix them, or add --skip-bad-rows.")
        notice("%s", report)
    return good


def _check_answer_columns(reader: QuestionReader, expectations: Expectations, also_used: Sequence[str]) -> None:
    table = reader.table
    is_chat = any(is_among(name, CHAT_COLUMNS) for name in reader.columns)
    if not (expectations.found or is_chat):
        raise RequestError(
            f"No column of {table.name} is known to hold the right answers. {table.listing()} Name one with --expected."
        )
    used = [*expectations.columns, *also_used]
    if is_batch_output(table) and not is_among(ANSWER_COLUMN, used) and any(map(answered_fields, table.sample)):
        notice("%s: the right answers are taken from %s, and not from answer.", table.name, ", ".join(used))
        used.append(ANSWER_COLUMN)
    reader.report_unused(used, ANSWER_COLUMNS)


def _report(tables: Sequence[Table], bad: Sequence[str], num_good: int) -> str:
    name = tables[0].name if len(tables) == 1 else "The input"
    return "\n  ".join([f"{name} has bad rows ({len(bad):,} of {len(bad) + num_good:,}):", *_listed(bad)])


def _listed(bad: Sequence[str]) -> Iterator[str]:
    yield from bad[:MOST_LISTED_ROWS]
    if len(bad) > MOST_LISTED_ROWS:
        yield f"and {len(bad) - MOST_LISTED_ROWS:,} more"
