"""Finds what a user changed in a batch job's output, by comparing it with what the job wrote."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.tables.read import TableSource
from qwenlet.tables.results import NUMBER_COLUMN, TOKEN_COLUMNS, without_apostrophes
from qwenlet.tables.rows import Row, as_text, is_filled

BOOKKEEPING = (NUMBER_COLUMN, "finish_reason", *TOKEN_COLUMNS)  # never taken for edits


@dataclass(frozen=True)
class Written:
    """A record of the output, as the model's answer gave it."""

    key: str  # of the row's work
    record: Json
    inputs: list[str]  # the columns that came from the input


@dataclass
class Edits:
    """The differences between an output file and the records that were written to it."""

    cells: dict[str, Json] = field(default_factory=dict)  # the user's values, by the row's key and the column
    deleted_rows: set[str] = field(default_factory=set)
    deleted_columns: set[str] = field(default_factory=set)
    added_rows: list[Json] = field(default_factory=list)

    def applied(self, written: Written) -> Json | None:
        """Returns a record with its edits, or None if the user deleted it."""
        if written.key in self.deleted_rows:
            return None
        kept = {name: value for name, value in written.record.items() if name not in self.deleted_columns}
        return kept | self.cells.get(written.key, {})


def find_edits(path: Path, written: Sequence[Written]) -> Edits:
    """Returns what was changed. A row is known by its input's cells if they are its own, and else by its number."""
    rows = _read(path, written)
    present = {name for row in rows for name in row.values}
    edits = Edits(deleted_rows={entry.key for entry in written})
    edits.deleted_columns = {name for entry in written for name in entry.record if name.strip() not in present}
    inputs = list(dict.fromkeys(name for entry in written for name in entry.inputs if name in present))
    by_number = {as_text(entry.record.get(NUMBER_COLUMN)): entry for entry in written}
    by_inputs = defaultdict(list)
    for entry in written:
        by_inputs[_texts(entry.record, inputs)].append(entry)
    if NUMBER_COLUMN not in present and not inputs:
        raise RequestError("it has neither the column row nor the input's columns")
    unknown = []
    for row in rows:
        same = by_inputs.get(_texts(row.values, inputs), [])
        if not (len(same) == 1 and _claim(edits, same[0], row)):
            unknown.append(row)
    for row in unknown:
        numbered = by_number.get(as_text(row.values.get(NUMBER_COLUMN)))
        if not (numbered and _claim(edits, numbered, row)):
            edits.added_rows.append(row.values)
    return edits


def _claim(edits: Edits, entry: Written, row: Row) -> bool:
    """Takes a row of the file for a written record, unless another row is that record."""
    if entry.key not in edits.deleted_rows:
        return False
    edits.deleted_rows.remove(entry.key)
    changed = {}
    for name, cell in row.values.items():
        original = entry.record.get(name)
        value = _like(original, cell)
        if name not in BOOKKEEPING and _text(value) != _text(original):
            changed[name] = value
    if changed:
        edits.cells[entry.key] = changed
    return True


def _read(path: Path, written: Sequence[Written]) -> list[Row]:
    rows = []
    for table in TableSource([path]).open(list(written[0].record)):
        for row in table.rows():
            if row.error:
                raise RequestError(f"{row.place}: {row.error.rstrip('.')}")
            rows.append(Row(row.place, without_apostrophes(row.values) if table.separator else row.values))
    return rows


def _texts(record: Json, columns: Iterable[str]) -> tuple[str, ...]:
    return tuple(_text(record.get(name)) for name in columns)


def _text(value: Any) -> str:
    """Returns a cell as any format gives it back."""
    return as_text(value).replace("\r\n", "\n").replace("\r", "\n").strip()


def _like(original: Any, cell: Any) -> Any:
    """Returns a cell's text with the type that the cell was written with, if it still reads as that."""
    if not isinstance(cell, str) or isinstance(original, str):
        return cell
    if not is_filled(cell):
        return None
    if isinstance(original, bool):
        return {"true": True, "false": False}.get(cell.lower(), cell)
    if isinstance(original, int | float):
        with suppress(ValueError, OverflowError):
            number = float(cell)
            if number == original:
                return original
            if str(int(number)) == cell:
                return int(number)
            if str(number) == cell:
                return number
    return cell
