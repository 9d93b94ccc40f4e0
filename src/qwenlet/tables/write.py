"""Writes flat records as JSON Lines, CSV, TSV, Excel or Parquet."""

import csv
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.tables.results import inert
from qwenlet.tables.rows import as_text

ENDINGS = (".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")
EXCEL_MAX_ROWS = 1_048_575  # under the header
EXCEL_MAX_CHARACTERS = 32_767  # in a cell
EXCEL_LARGEST_EXACT = 10**15
EXCEL_COLUMN_WIDTH = 20
PARQUET_BATCH_ROWS = 4096

Columns = dict[str, set[type]]  # each with the types of its values


def check_output(path: Path, num_rows: int = 0) -> None:
    """Raises unless this many records can be written under this name."""
    if path.suffix.lower() not in ENDINGS or path.is_dir():
        raise RequestError(f"The output must be a file that ends in {', '.join(ENDINGS)}. Change -o {path}.")
    if path.suffix.lower() == ".xlsx" and num_rows > EXCEL_MAX_ROWS:
        raise RequestError(f"A sheet holds {EXCEL_MAX_ROWS:,} rows, and there are {num_rows:,}. Write CSV or Parquet.")


def write_records(path: Path, records: Callable[[], Iterator[Json]]) -> None:
    """Writes the format of the path's ending. Tables take two passes: the first finds the columns and their types."""
    ending = path.suffix.lower()
    if ending == ".jsonl":
        with path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(valid_text(json.dumps(record, ensure_ascii=False)) + "\n" for record in records())
        return
    columns = _columns(records())
    if ending == ".parquet":
        _write_parquet(path, columns, records())
    elif ending == ".xlsx":
        _write_excel(path, columns, records())
    else:
        _write_delimited(path, columns, records(), "\t" if ending == ".tsv" else ",")


def _columns(records: Iterable[Json]) -> Columns:
    """A column that only later records have goes after the one that it follows there."""
    names: list[str] = []
    types: Columns = {}
    for record in records:
        previous = None
        for name, value in record.items():
            if name not in types:
                names.insert(0 if previous is None else names.index(previous) + 1, name)
                types[name] = set()
            if value is not None:
                types[name].add(_type_of(value))
            previous = name
    return {name: types[name] for name in names}


def _type_of(value: Any) -> type:
    if isinstance(value, float):
        return float
    if isinstance(value, int) and abs(value) >= 1 << 63:
        return str
    return type(value)


def _text(value: Any) -> str:
    return valid_text(as_text(value))


def _write_delimited(path: Path, columns: Columns, records: Iterator[Json], separator: str) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(valid_text(inert(name)) for name in columns)
        for record in records:
            writer.writerow(valid_text(inert(record.get(name))) for name in columns)


def _write_excel(path: Path, columns: Columns, records: Iterator[Json]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.utils import get_column_letter

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"
    for number in range(1, len(columns) + 1):
        sheet.column_dimensions[get_column_letter(number)].width = EXCEL_COLUMN_WIDTH
    num_changed = 0

    def cell(value: Any) -> Any:
        nonlocal num_changed
        if value is None or (isinstance(value, int | float) and abs(value) < EXCEL_LARGEST_EXACT):
            return value
        text = _text(value)
        fitting = ILLEGAL_CHARACTERS_RE.sub("\ufffd", text).replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")
        made = WriteOnlyCell(sheet, fitting[:EXCEL_MAX_CHARACTERS])
        made.data_type = "s"  # never a formula or an error
        num_changed += made.value != text
        return made

    usual_folder = tempfile.tempdir
    tempfile.tempdir = str(path.parent)  # openpyxl now opens a file for the rows, which a kill must not leave elsewhere
    try:
        sheet.append([cell(name) for name in columns])
    finally:
        tempfile.tempdir = usual_folder
    for record in records:
        sheet.append([cell(record.get(name)) for name in columns])
    book.save(path)
    if num_changed:
        notice(
            f"{num_changed} cells were cut at Excel's {EXCEL_MAX_CHARACTERS:,} characters, "
            "or had control characters replaced. CSV keeps them whole."
        )


def _write_parquet(path: Path, columns: Columns, records: Iterator[Json]) -> None:
    import pyarrow.parquet

    casts = {name: _cast_for(types) for name, types in columns.items()}
    arrow_types = {bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64(), _text: pyarrow.string()}
    schema = pyarrow.schema([(valid_text(name), arrow_types[cast]) for name, cast in casts.items()])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(records, PARQUET_BATCH_ROWS)):
            arrays = []
            for name, cast in casts.items():
                values = (record.get(name) for record in batch)
                arrays.append([None if value is None else cast(value) for value in values])
            writer.write_table(pyarrow.table(arrays, schema))


def _cast_for(types: set[type]) -> Any:
    """Returns the function that brings a column's values to one type."""
    if types in ({bool}, {int}):
        return next(iter(types))
    if types and types <= {int, float}:
        return float
    return _text
