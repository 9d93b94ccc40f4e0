"""Reads a row's right answer from one column or from several, with the types that the schema gives them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.jobs.prompts.choices import normal
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.tables.results import ANSWER_COLUMN, INPUT_PREFIX, answered_fields, field_column, is_batch_output
from qwenlet.tables.rows import Row, Table, as_text, column_key, is_among, is_filled
from qwenlet.tables.spelling import TRUTHS, Spelling, WrittenFloat

EXPECTED_COLUMN = "expected"
ANSWER_COLUMNS = (EXPECTED_COLUMN, "answer", "response", "completion", "output", "assistant", "label", "target")
SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|#{4,})")
JSON_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


class AnswerColumns:
    """Finds the right answers in one table."""

    def __init__(self, table: Table, given: RowFormat, taken: Sequence[str]) -> None:
        """`taken` are the columns that the prompt uses, which are never guessed to hold the answer."""
        table.require(given.expected)
        self._table = table
        self._given = given
        self._schema = given.options.answer_schema if isinstance(given.options.answer_schema, dict) else {}
        self._properties = properties_of(self._schema)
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
        spelling = Spelling.of(self._cells(), self._table.separator)
        if self._given.decimal_mark:
            spelling = replace(spelling, decimal_mark=self._given.decimal_mark)
        if self._given.day_first is not None:
            spelling = replace(spelling, day_first=self._given.day_first)
        return spelling

    def of(self, row: Row) -> Any:
        """Returns a row's right answer, or None if it has none."""
        if self._fields:
            return self._object(row)
        column = row.first_filled(self._candidates)
        if not column:
            return None
        return self._typed(row.get(column), self._schema)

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
            schema = self._properties.get(name) or _schema_of(answered.get(name))
            if is_filled(cell):
                fields[name] = self._typed(cell, schema)
            elif "null" in self._types(schema) or not self._types(schema):
                fields[name] = None
            elif name in self._schema.get("required", ()) or name in answered:
                fields[name] = [] if "array" in self._types(schema) else ""
        return fields

    def _alternatives(self, schema: Any, depth: int = 8) -> Iterator[Json]:
        """Yields a schema, and those that it refers to or chooses from."""
        if not (isinstance(schema, dict) and depth):
            return
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            for alternative in schema.get(keyword, ()):
                yield from self._alternatives(alternative, depth - 1)
        if "$ref" in schema:
            yield from self._alternatives(_referred(self._schema, schema["$ref"]), depth - 1)

    def _types(self, schema: Any) -> set[str]:
        types: set[str] = set()
        for alternative in self._alternatives(schema):
            named = alternative.get("type", [])
            types.update([named] if isinstance(named, str) else named)
            types.update(JSON_TYPES.get(type(value), "string") for value in _allowed_values(alternative))
        return types

    def _typed(self, cell: Any, schema: Any) -> Any:
        """Returns a cell's text as the value that its schema asks for. Raises for a bad number or date."""
        types = self._types(schema)
        if SPREADSHEET_ERROR.fullmatch(as_text(cell)):
            raise RequestError(f"Its answer, {cell!r:.80}, is a spreadsheet's error. Put the value in its place.")
        is_date = any(alternative.get("format") == "date" for alternative in self._alternatives(schema))
        if not isinstance(cell, str) and not (is_date and isinstance(cell, int | float)):
            return cell
        cell = as_text(cell)
        for alternative in self._alternatives(schema):
            allowed = _allowed_values(alternative)
            if cell in allowed:
                return cell
            if same := [value for value in allowed if normal(value) == normal(cell)]:
                return same[0]
        if is_date and not cell.startswith(('"', "[")):
            date = self.spelling.date(cell)
            if not date:
                raise RequestError(f"Its answer, {cell!r:.80}, cannot be read as a date. Write it as in 2026-03-31.")
            return date.isoformat()
        if types & {"array", "object", "string"}:
            return _json_or_text(cell, types, is_whole=schema is self._schema)
        if "boolean" in types and cell.lower() in TRUTHS:
            return TRUTHS[cell.lower()]
        if not types & {"number", "integer"}:
            return cell
        number = self.spelling.number(cell)
        if number is None and not cell.startswith("["):
            raise RequestError(f"Its answer, {cell!r:.80}, is not a number. Write it as in 1234.5.")
        if number is None:
            return cell
        written = f"{number:f}"
        if "." not in written or ("number" not in types and number == int(number)):
            return int(number)
        return WrittenFloat(written)


def _json_or_text(cell: str, types: set[str], is_whole: bool) -> Any:
    """`is_whole` says that the cell is the whole answer, in which a string may have JSON's quotes."""
    with suppress(ValueError, RecursionError):
        value = json.loads(cell, parse_float=WrittenFloat)
        kind = JSON_TYPES.get(type(value))
        if kind in types and (kind in ("array", "object") or is_whole):
            return value
    return cell


def _allowed_values(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _schema_of(value: Any) -> Json:
    """Returns a schema for values like one that the model answered."""
    return {} if value is None else {"type": JSON_TYPES[type(value)]}


def _referred(root: Json, reference: Any) -> Any:
    found: Any = root
    for step in str(reference).split("/")[1:]:
        found = found.get(step) if isinstance(found, dict) else None
    return found


def properties_of(schema: Any) -> Json:
    """Returns the fields of an object's schema, or none for any other."""
    if not isinstance(schema, dict):
        return {}
    if "$ref" in schema and "properties" not in schema:
        schema = _referred(schema, schema["$ref"])
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}
