"""Reads a row's right answer from one column or from several, with the types that the schema gives them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from propcache import cached_property

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json, type_of
from qwenlet.jobs.prompts.choices import normal
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.schema.shapes import Field
from qwenlet.tables.results import ANSWER_COLUMN, INPUT_PREFIX, answered_fields, field_column, is_batch_output
from qwenlet.tables.rows import Row, Table, as_text, column_key, is_among, is_filled
from qwenlet.tables.spelling import TRUTHS, Spelling, WrittenFloat

EXPECTED_COLUMN = "expected"
ANSWER_COLUMNS = (EXPECTED_COLUMN, "answer", "response", "completion", "output", "assistant", "label", "target")
SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|#{4,})")


class AnswerColumns:
    """Finds the right answers in one table."""

    def __init__(self, table: Table, given: RowFormat, taken: Sequence[str]) -> None:
        """`taken` are the columns that the prompt uses, which are never guessed to hold the answer."""
        table.require(given.expected)
        self._table = table
        self._given = given
        self._properties = given.answer.members
        self._is_output = is_batch_output(table)
        guesses = [name for name in ANSWER_COLUMNS if not is_among(name, taken)]
        if self._is_output and ANSWER_COLUMN in guesses:  # an empty one is a failed row, not a cue to look further
            guesses = [EXPECTED_COLUMN, ANSWER_COLUMN]
        self._candidates = list(given.expected) or guesses
        self._fields = self._field_columns(taken)

    @property
    def columns(self) -> list[str]:
        """The columns that hold the answers."""
        if self._fields:
            return list(self._fields.values())
        used = (row.first_filled(self._candidates) for row in self._table.sample)
        return list(dict.fromkeys(name for name in used if name)) or list(self._given.expected)

    @property
    def found(self) -> bool:
        """Whether the table has a column for the answers, be it empty."""
        return bool(self._fields) or any(map(self._table.has, self._candidates))

    @cached_property
    def spelling(self) -> Spelling:
        """How the answers' numbers and dates are written."""
        given = Spelling(self._given.decimal_mark, self._given.dates)
        learned = Spelling.of(self._cells(), self._table.separator)
        return given.over(learned).over(Spelling(None, self._given.date_order))

    def of(self, row: Row) -> Any:
        """Returns a row's right answer, or None if it has none."""
        if self._fields:
            return self._object(row)
        column = row.first_filled(self._candidates)
        if not column:
            return None
        return self._typed(row.get(column), self._given.answer)

    def _cells(self) -> Iterator[str]:
        columns = self.columns
        for row in self._table.rows():
            yield from (cell for cell in map(row.get, columns) if isinstance(cell, str))

    def _field_columns(self, taken: Sequence[str]) -> dict[str, str]:
        """Returns each field's column, if the answer is an object that is spread over columns."""
        table = self._table
        named = self._given.expected
        if len(named) > 1 or (named and self._holds_one_field(named[0])):
            return {self._field_name(column): column for column in named}
        if named:
            return {}
        if self._is_output and not table.has(EXPECTED_COLUMN):
            answered = [name for row in table.sample for name in answered_fields(row) or ()]
            columns = {name: field_column(table.sample[0], name) for name in self._properties or answered}
            return {name: column for name, column in columns.items() if table.has(column)}
        if any(map(table.has, self._candidates)):
            return {}
        return {name: name for name in self._properties if table.has(name) and not is_among(name, taken)}

    def _holds_one_field(self, column: str) -> bool:
        if self._field_name(column) not in self._properties:
            return False
        return not any(as_text(row.get(column)).startswith("{") for row in self._table.sample)

    def _field_name(self, column: str) -> str:
        """Returns the schema's spelling of a column's name."""
        bare = column.removeprefix(INPUT_PREFIX) if self._is_output else column
        known = {column_key(name): name for name in self._properties}
        return known.get(column_key(column)) or known.get(column_key(bare)) or bare

    def _object(self, row: Row) -> Json | None:
        if not row.first_filled(self._fields.values()):
            return None
        answered = (answered_fields(row) if self._is_output else None) or {}
        fields = {}
        for name, column in self._fields.items():
            cell = row.get(column)
            field = self._properties.get(name) or _field_like(answered.get(name))
            if is_filled(cell):
                fields[name] = self._typed(cell, field)
            elif "null" in field.types:
                fields[name] = None
            elif name in self._given.answer.required or name in answered:
                fields[name] = [] if "array" in field.types else ""
        return fields

    def _typed(self, cell: Any, field: Field) -> Any:
        """Returns a cell's text as the value that its schema asks for. Raises for a bad number or date."""
        if SPREADSHEET_ERROR.fullmatch(as_text(cell)):
            raise RequestError(f"Its answer, {cell!r:.80}, is a spreadsheet's error. Put the value in its place.")
        is_serial_date = field.is_date and isinstance(cell, int | float)
        if not (isinstance(cell, str) or is_serial_date) or cell in field.values or field == Field():
            return cell
        cell = as_text(cell)
        if same := [value for value in field.values if normal(value) == normal(cell)]:
            return same[0]
        if field.is_date and not cell.startswith(('"', "[")):
            date = self.spelling.date(cell)
            if not date:
                raise RequestError(f"Its answer, {cell!r:.80}, cannot be read as a date. Write it as in 2026-03-31.")
            return date.isoformat()
        if field.types & {"array", "object", "string"}:
            return _json_or_text(cell, field.types, is_whole=field is self._given.answer)
        if "boolean" in field.types and cell.lower() in TRUTHS:
            return TRUTHS[cell.lower()]
        if cell.startswith("[") or not field.types & {"number", "integer"}:
            return cell
        number = self.spelling.number(cell)
        if number is None:
            raise RequestError(f"Its answer, {cell!r:.80}, is not a number. Write it as in 1234.5.")
        written = f"{number:f}"
        if "." not in written or ("number" not in field.types and number == int(number)):
            return int(number)
        return WrittenFloat(written)


def _json_or_text(cell: str, types: frozenset[str], is_whole: bool) -> Any:
    """`is_whole` says that the cell is the whole answer, in which a string may have JSON's quotes."""
    with suppress(ValueError, RecursionError):
        value = json.loads(cell, parse_float=WrittenFloat)
        if type_of(value) in types and (isinstance(value, dict | list) or is_whole):
            return value
    return cell


def _field_like(value: Any) -> Field:
    """Returns a field for values like one that the model answered."""
    return Field() if value is None else Field(frozenset({type_of(value).replace("integer", "number")}))
