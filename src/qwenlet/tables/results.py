"""The columns of a batch job's output, and how such a table is read as input again."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from qwenlet.core.json import Json
from qwenlet.tables.rows import Row, Table, as_text, is_among
from qwenlet.tables.spelling import TRUTHS

NUMBER_COLUMN = "row"
ANSWER_COLUMN = "answer"
ATTACHMENT_COLUMN = "attachment"  # the one file of a mail or an archive that the row is about
CHECKED_COLUMN = "checked"
FOLDER_COLUMN = "files_folder"  # where the row's paths start from, seen from the output's own folder
TOKEN_COLUMNS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
INPUT_PREFIX = "input_"  # of an input's column whose name the output needs
FIELD_PREFIX = "answer_"  # likewise, of a schema's field

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def inert(value: Any) -> str:
    """Returns a cell's text, with an apostrophe in front if a spreadsheet would take it for a formula."""
    if isinstance(value, str) and FORMULA.match(value) and not NEGATIVE_NUMBER.fullmatch(value):
        return f"'{value}"
    return as_text(value)


def without_apostrophes(values: Json) -> Json:
    """Undoes `inert` in a row's names and cells."""
    return {_bare(name): _bare(value) for name, value in values.items()}


def _bare(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("'") and FORMULA.match(value, 1):
        return value[1:]
    return value


def is_batch_output(table: Table) -> bool:
    """Whether `batch` wrote a table. Its user may have deleted some of the columns."""
    marks = (NUMBER_COLUMN, FOLDER_COLUMN, "finish_reason", "cached_tokens", "error")
    return sum(map(table.has, marks)) >= 2 or (table.has(NUMBER_COLUMN) and table.has(ANSWER_COLUMN))


def input_column(row: Row, name: str) -> str:
    """Returns the column of a batch output that holds what its input had under this name."""
    if row.has(INPUT_PREFIX + name):
        return INPUT_PREFIX + name
    inputs_first = (column for column in row.values if column != NUMBER_COLUMN and is_among(column, [name]))
    return next(inputs_first, name)  # `Topic` may stand before the answer's `topic`


def field_column(row: Row, name: str) -> str:
    """Returns the column of a batch output that holds this field of the answer."""
    return FIELD_PREFIX + name if row.has(FIELD_PREFIX + name) else name


def answered_fields(row: Row) -> Json | None:
    """Returns the object that the model answered in a row of a batch output, if its fields are columns."""
    with suppress(ValueError, RecursionError):
        answer = json.loads(as_text(row.get(ANSWER_COLUMN)))
        if answer and isinstance(answer, dict) and all(is_among(field_column(row, n), row.values) for n in answer):
            return answer
    return None


def files_folder(table: Table, row: Row) -> Path:
    """Returns the folder that the paths in a row start from."""
    return table.folder / as_text(row.get(FOLDER_COLUMN))


def is_marked(row: Row) -> bool:
    """Whether a user has marked a row of a job's output as checked."""
    mark = as_text(row.get(CHECKED_COLUMN)).strip().lower()
    return bool(mark) and TRUTHS.get(mark, True)
