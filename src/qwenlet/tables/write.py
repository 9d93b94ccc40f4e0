"""Writes flat records as JSON Lines, CSV, TSV, Excel or Parquet."""

import csv
import datetime
import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.schema.shapes import Field
from qwenlet.tables.results import NUMBER_COLUMN, inert
from qwenlet.tables.rows import as_text

ENDINGS = (".jsonl", ".csv", ".tsv", ".xlsx", ".parquet")
EXCEL_MAX_ROWS = 1_048_575  # under the header
EXCEL_MAX_CHARACTERS = 32_767  # in a cell
EXCEL_LARGEST_EXACT = 10**15
EXCEL_COLUMN_WIDTH = 20
EXCEL_MAX_TITLE = 30
MAIN_SHEET = "Answers"
MARK_COLOUR = "FFEB9C"
PARQUET_BATCH_ROWS = 4096

Columns = dict[str, set[type]]  # each with the types of its values


@dataclass(frozen=True)
class SheetStyle:
    """What a workbook shows beside its cells' text."""

    fields: Field = field(default_factory=Field)  # whose dates are typed, and whose lists of objects get sheets
    link: Callable[[Json], str | None] = lambda _: None  # the path that a record's column `file` opens
    marked: Callable[[Json], set[str]] = lambda _: set()  # a record's cells to colour, such as `lines[2].amount`


PLAIN = SheetStyle()


def item_sheet_name(name: str) -> str:
    """Returns the sheet for a list of objects."""
    title = re.sub(r"[\\*?:/\[\]']", "_", name)[:EXCEL_MAX_TITLE]
    return f"{title}_" if title.lower() == MAIN_SHEET.lower() else title


def check_output(path: Path, num_rows: int = 0) -> None:
    """Raises unless this many records can be written under this name."""
    if path.suffix.lower() not in ENDINGS or path.is_dir():
        raise RequestError(f"The output must be a file that ends in {', '.join(ENDINGS)}. Change -o {path}.")
    if path.suffix.lower() == ".xlsx" and num_rows > EXCEL_MAX_ROWS:
        raise RequestError(f"A sheet holds {EXCEL_MAX_ROWS:,} rows, and there are {num_rows:,}. Write CSV or Parquet.")


def write_records(path: Path, records: Callable[[], Iterator[Json]], style: SheetStyle = PLAIN) -> None:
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
        _Workbook(path, style).write(columns, records())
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


class _Workbook:
    """Writes records to a sheet, and their lists of objects to others, whose column `row` says whose they are."""

    def __init__(self, path: Path, style: SheetStyle) -> None:
        import openpyxl

        self._openpyxl = openpyxl
        self._book = openpyxl.Workbook(write_only=True)
        self._path = path
        self._style = style
        self._num_changed = 0

    def write(self, columns: Columns, records: Iterator[Json]) -> None:
        fields = self._style.fields.members
        items = {name: own.item.members for name, own in fields.items() if own.item and own.item.members}
        names = [name for name in columns if name not in items]
        main = self._sheet(MAIN_SHEET, names)
        sheets = {name: self._sheet(item_sheet_name(name), [NUMBER_COLUMN, *items[name]]) for name in items}
        for record in records:
            marked = self._style.marked(record)
            cells = {name: self._cell(main, record.get(name), fields.get(name), name in marked) for name in names}
            if "file" in cells and (link := self._style.link(record)):
                cells["file"].hyperlink = quote(link, errors="replace")
                cells["file"].style = "Hyperlink"
            main.append(list(cells.values()))
            for name, sheet in sheets.items():
                for index, item in enumerate(record[name] if isinstance(record.get(name), list) else ()):
                    own = [
                        (item.get(key), inner, f"{name}[{index}].{key}" in marked) for key, inner in items[name].items()
                    ]
                    sheet.append([record.get(NUMBER_COLUMN), *(self._cell(sheet, *cell) for cell in own)])
        self._book.save(self._path)
        if self._num_changed:
            notice(
                "%d cells were cut at Excel's %s characters, or had control characters replaced. CSV keeps them whole.",
                *(self._num_changed, f"{EXCEL_MAX_CHARACTERS:,}"),
            )

    def _sheet(self, title: str, names: list[str]) -> Any:
        sheet = self._book.create_sheet(title)
        sheet.freeze_panes = "A2"
        for number in range(1, len(names) + 1):
            sheet.column_dimensions[self._openpyxl.utils.get_column_letter(number)].width = EXCEL_COLUMN_WIDTH
        usual_folder = tempfile.tempdir
        tempfile.tempdir = str(self._path.parent)  # openpyxl now opens a file for the rows, which a kill would leave
        try:
            sheet.append([self._cell(sheet, name) for name in names])
        finally:
            tempfile.tempdir = usual_folder
        return sheet

    def _cell(self, sheet: Any, value: Any, own: Field | None = None, is_marked: bool = False) -> Any:
        cells = self._openpyxl.cell
        with suppress(ValueError, TypeError):
            value = datetime.date.fromisoformat(value) if own and own.is_date and value >= "1900-03" else value
        is_exact = isinstance(value, int | float) and abs(value) < EXCEL_LARGEST_EXACT
        if value is None or is_exact or isinstance(value, datetime.date):
            cell = cells.WriteOnlyCell(sheet, float(value) if isinstance(value, float) else value)
        else:
            text = _text(value)
            fitting = re.sub("[\ufffe\uffff]", "\ufffd", cells.cell.ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
            cell = cells.WriteOnlyCell(sheet, fitting[:EXCEL_MAX_CHARACTERS])
            cell.data_type = "s"  # never a formula or an error
            self._num_changed += cell.value != text
        if is_marked:
            cell.fill = self._openpyxl.styles.PatternFill("solid", fgColor=MARK_COLOUR)
        return cell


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
