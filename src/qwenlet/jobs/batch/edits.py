"""Finds what a user changed in a batch job's output, by comparing it with what the job wrote."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.jobs.batch.records import OutputRow
from qwenlet.tables.resaved import Resaving, comparable
from qwenlet.tables.results import NUMBER_COLUMN, TOKEN_COLUMNS, without_apostrophes
from qwenlet.tables.rows import Row, Table, as_text

BOOKKEEPING = (NUMBER_COLUMN, "finish_reason", *TOKEN_COLUMNS)  # never taken for edits


@dataclass
class Edits:
    """The differences between an output file and the records that were written to it."""

    cells: dict[str, Json] = field(default_factory=dict)  # the user's values, by the row's key and the column
    deleted_rows: set[str] = field(default_factory=set)
    deleted_columns: set[str] = field(default_factory=set)
    added_rows: list[Json] = field(default_factory=list)
    origins: dict[str, OutputRow] = field(default_factory=dict)  # what was written, by its place in the file now

    def __len__(self) -> int:
        return len(self.cells) + len(self.deleted_rows) + len(self.deleted_columns) + len(self.added_rows)

    @property
    def are_only_cells(self) -> bool:
        """Whether no row was added, and no row or column deleted."""
        return len(self) == len(self.cells)

    def applied(self, row: OutputRow) -> Json | None:
        """Returns a record with its edits, or None if the user deleted it."""
        if row.key in self.deleted_rows:
            return None
        kept = {name: value for name, value in row.record.items() if name not in self.deleted_columns}
        return kept | self.cells.get(row.key, {})


def differing(cells: Json, record: Json) -> Json:
    """Returns the cells that a file would show otherwise than the record's."""
    return {name: cell for name, cell in cells.items() if comparable(cell) != comparable(record.get(name))}


def find_edits(table: Table, written: Sequence[OutputRow]) -> Edits:
    """Returns what was changed. A row is known by its input's cells if they are its own, and else by its number."""
    rows = _readable_rows(table)
    present = {name for row in rows for name in row.values}
    inputs = list(dict.fromkeys(name for entry in written for name in entry.inputs if name in present))
    if NUMBER_COLUMN not in present and not inputs:
        raise RequestError("it has neither the column row nor the input's columns")
    edits = Edits(origins=_origins(rows, written, inputs))
    edits.deleted_rows = {entry.key for entry in written} - {entry.key for entry in edits.origins.values()}
    edits.deleted_columns = {name for entry in written for name in entry.record if name.strip() not in present}
    edits.added_rows = [row.values for row in rows if row.place not in edits.origins]
    known = [(edits.origins[row.place], row) for row in rows if row.place in edits.origins]
    pairs = ((entry.record.get(name), cell) for entry, row in known for name, cell in row.values.items())
    resaving = Resaving.of(table.separator, pairs)
    for entry, row in known:
        if corrections := _corrections(entry, row, resaving):
            edits.cells[entry.key] = corrections
    return edits


def _readable_rows(table: Table) -> list[Row]:
    rows = []
    for row in table.rows():
        if row.error:
            raise RequestError(f"{row.place}: {row.error.rstrip('.')}")
        rows.append(Row(row.place, without_apostrophes(row.values) if table.separator else row.values))
    return rows


def _origins(rows: Sequence[Row], written: Sequence[OutputRow], inputs: Sequence[str]) -> dict[str, OutputRow]:
    """Pairs the file's rows, by their places, with the written ones. No two are the same written row."""
    by_number = {as_text(entry.record.get(NUMBER_COLUMN)): [entry] for entry in written}
    by_inputs = defaultdict(list)
    for entry in written:
        by_inputs[_texts(entry.record, inputs)].append(entry)
    guesses = [(row, by_inputs.get(_texts(row.values, inputs), [])) for row in rows]
    guesses += [(row, by_number.get(as_text(row.values.get(NUMBER_COLUMN)), [])) for row in rows]
    origins = {}
    claimed = set()
    for row, same in guesses:
        if len(same) == 1 and row.place not in origins and same[0].key not in claimed:
            origins[row.place] = same[0]
            claimed.add(same[0].key)
    return origins


def _texts(record: Json, columns: Iterable[str]) -> tuple[str, ...]:
    return tuple(comparable(record.get(name)) for name in columns)


def _corrections(entry: OutputRow, row: Row, resaving: Resaving) -> Json:
    """Returns the cells that differ from the model's. A spreadsheet may have saved an earlier correction again, too."""
    corrections = {}
    for name, cell in row.values.items():
        original = entry.record.get(name)
        value = resaving.restored(entry.corrections.get(name, original), cell)
        if name not in (*BOOKKEEPING, *entry.derived) and comparable(value) != comparable(original):
            corrections[name] = value
    return corrections
