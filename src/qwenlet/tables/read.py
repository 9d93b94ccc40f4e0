"""Opens tables and folders as people save them. Nothing holds more than a few rows."""

import dataclasses
import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.report import listed, notice
from qwenlet.core.writer import fitting_name
from qwenlet.documents.folders import PROGRESS_ENDINGS
from qwenlet.documents.office_package import OfficePackage
from qwenlet.documents.seen.looks import RunMarker
from qwenlet.documents.text import encoding_of, read_file
from qwenlet.media.formats import GZIP, HEAD_BYTES, OLE, PARQUET, PDF, ZIP, media_type
from qwenlet.tables import objects
from qwenlet.tables.folders import folder_table, is_document, table_of_files
from qwenlet.tables.grids import (
    MAX_RECORD_CHARACTERS,
    SEPARATORS,
    Grid,
    Header,
    declared_separator,
    find_header,
    records,
    report_rows_above,
    rows_under,
)
from qwenlet.tables.rows import Row, Table, is_among

if TYPE_CHECKING:
    from qwenlet.documents.workbook import Sheet

MAX_LINE_CHARACTERS = 4 * MAX_RECORD_CHARACTERS  # a line of JSON may carry images
EVERY_SHEET = "all"
JSON_ENDINGS = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class TableSource:
    """The files and folders that a command takes its rows from."""

    paths: Sequence[Path]
    sheets: Sequence[str] = ()  # of workbooks; by default the one that fits best
    encoding: str | None = None  # of text files; by default it is detected

    def open(self, likely_columns: Collection[str], skip: Callable[[Path], bool] | None = None) -> list[Table]:
        """Returns a table for each folder, file or sheet, and one for all the documents that are named directly.

        A header is the first row with the most of the likely columns. `skip` leaves files of a folder out.
        """
        tables = []
        documents = []
        for path in self.paths:
            with _explained(path):
                if path.is_dir():
                    tables.append(_checked(folder_table(path, skip)))
                elif is_document(path, likely_columns):
                    documents.append(path)
                else:
                    tables += map(_checked, self._open_file(path, likely_columns))
        if documents:
            tables.append(table_of_files(documents))
        return tables

    def _open_file(self, path: Path, likely_columns: Collection[str]) -> list[Table]:
        if path.exists() and not path.is_file():
            raise RequestError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
        with path.open("rb") as file:
            kind = media_type(file.read(HEAD_BYTES))
            if kind == ZIP:
                return _workbook_tables(path, likely_columns, self.sheets)
            if self.sheets:
                notice("%s is no workbook, so --sheet does not apply to it.", path)
            if kind == PARQUET:
                return [Table(str(path), path.parent, lambda: objects.parquet_rows(path), null_padded=True)]
            if kind in (OLE, GZIP, PDF):
                raise RequestError(
                    f"{path} is an old or password-protected workbook, a compressed file or a PDF. "
                    "Save it as .xlsx or CSV, unpack it, or name its folder."
                )
            encoding = encoding_of(file, path, self.encoding)
        return [_text_table(path, encoding, likely_columns)]


@contextmanager
def _explained(name: object) -> Iterator[None]:
    """Turns whatever a file's parser raises into an error that names the file."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"it is damaged ({error!s:.200})"
        raise RequestError(f"Cannot read {name}: {reason}. Check the path, or save the file again.") from error


def _checked(unchecked: Table) -> Table:
    """Returns the table with its parser's errors explained, and raises if it has no readable row."""

    def rows() -> Iterator[Row]:
        with _explained(unchecked.name):
            yield from unchecked.rows()

    table = dataclasses.replace(unchecked, rows=rows)
    if table.sample:
        return table
    first = next(rows(), None)
    if first:
        raise RequestError(f"{table.name}, {first.place}: {first.error}")
    raise _no_rows(table.name)


def _no_rows(name: object) -> RequestError:
    return RequestError(f"{name} has no rows. Check the path.")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, errors="replace") as text:
        while line := text.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise RequestError(f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. Split it.")
            yield line.removeprefix("\ufeff").removesuffix("\x1a")  # files may have been joined, or come from DOS


def _text_table(path: Path, encoding: str, likely_columns: Collection[str]) -> Table:
    lines = functools.partial(_lines, path, encoding)
    first = next((line.strip() for line in lines() if line.strip()), "")
    if re.fullmatch(r"```\w*", first):
        raise RequestError(f"{path} starts with a Markdown fence. Delete the ``` lines at its start and its end.")
    is_json = re.match(r"\{|\[\s*(\{|$)", first) or path.suffix.lower() in JSON_ENDINGS
    if not is_json:
        return _delimited_table(path, lines, declared_separator(first), likely_columns)
    if first.startswith("[") or first == "{":
        return Table(str(path), path.parent, lambda: objects.json_values(read_file(path, encoding)))
    return Table(str(path), path.parent, lambda: objects.json_lines(lines()))


def _delimited_table(
    path: Path, lines: Callable[[], Iterator[str]], declared: str | None, likely_columns: Collection[str]
) -> Table:
    """Splits the lines at the separator that gives the best header."""

    def grid(separator: str) -> Grid:
        return itertools.islice(records(lines(), separator), 1 if declared else 0, None)

    separators = "\t" + SEPARATORS if path.suffix.lower() == ".tsv" else SEPARATORS
    found = {separator: find_header(grid(separator), likely_columns) for separator in declared or separators}
    headers = {separator: header for separator, header in found.items() if header}
    if not headers:
        raise _no_rows(path)
    best = max(headers, key=lambda separator: headers[separator].fit)
    report_rows_above(grid(best), headers[best], str(path))
    return Table(str(path), path.parent, lambda: rows_under(grid(best), headers[best], best), separator=best)


@contextmanager
def _sheets(path: Path) -> Iterator[dict[str, "Sheet"]]:
    from qwenlet.documents.workbook import xlsx_sheets  # it imports openpyxl, which is slow to load

    with path.open("rb") as file:
        sheets = xlsx_sheets(OfficePackage(file, str(path)))
        if sheets is None:
            raise RequestError(f"{path} is an archive, or a workbook that is no .xlsx. Save it as .xlsx or CSV.")
        yield {sheet.name: sheet for sheet in sheets}


def _workbook_tables(path: Path, likely_columns: Collection[str], wanted: Sequence[str]) -> list[Table]:
    """Returns the wanted sheets, or else the visible one whose header fits best, and names those left out."""
    with _sheets(path) as sheets:
        found = {
            name: find_header(_grid(path, sheet, RunMarker(), False), likely_columns) for name, sheet in sheets.items()
        }
        headers = {name: header for name, header in found.items() if header}
        visible = [name for name in headers if not sheets[name].is_hidden]
        chosen = _named_sheets(path, wanted, list(headers), visible)
        if visible and not wanted:
            chosen = [max(visible, key=lambda name: headers[name].fit)]
            if others := [name for name in headers if name not in chosen]:
                notice(
                    f"{path}: only the sheet {chosen[0]} is read, and not {listed(others, 20)}. "
                    f"Name others with --sheet, or give --sheet {EVERY_SHEET}."
                )
        if not chosen:
            raise _no_rows(path)
        return [_sheet_table(path, sheets[name], headers[name], len(chosen) > 1) for name in chosen]


def _is_output(path: Path) -> bool:
    """Whether a job's journal lies beside it."""
    return path.with_name(fitting_name(path.name, PROGRESS_ENDINGS[0])).exists()


def _grid(path: Path, sheet: "Sheet", marker: RunMarker, spreads_merged: bool) -> Grid:
    """A sheet as it is seen. A job's output is read as stored: a filter or a colour in it is no edit."""
    if _is_output(path):
        return sheet.rows(sheet.layout().merged if spreads_merged else ())
    return sheet.visible_rows(marker, spreads_merged)


def _named_sheets(path: Path, wanted: Sequence[str], filled: list[str], visible: list[str]) -> list[str]:
    chosen = []
    for asked in wanted:
        matching = [name for name in filled if is_among(name, [asked])]
        if not matching and asked.lower() == EVERY_SHEET:
            matching = visible
        if not matching:
            raise RequestError(
                f"{path} has no sheet {asked!r} with cells in it. It has: {listed(filled, 20)}. "
                f"Give --sheet one of those, or {EVERY_SHEET}."
            )
        chosen += matching
    return list(dict.fromkeys(chosen))


def _sheet_table(path: Path, sheet: "Sheet", header: Header, among_others: bool) -> Table:
    title = sheet.name
    name = f"{path}, sheet {title}" if among_others else str(path)
    layout = sheet.layout()
    marker = RunMarker()
    grid = _grid(path, sheet, marker, False)
    report_rows_above(grid, header, name)
    deque(grid, 0)  # so that the marker has met every cell
    for text in layout.notices(reads_hidden=_is_output(path)) + marker.notices:
        notice(f"{name}: {text}")
    if layout.has_drawings:
        notice("%s: its pictures and charts are left out. Save them as files, and name those in a column.", name)

    def rows() -> Iterator[Row]:
        with _sheets(path) as sheets:
            for row in rows_under(_grid(path, sheets[title], RunMarker(), True), header):
                if among_others and not row.has("sheet"):
                    row.values = {"sheet": title} | row.values
                yield row

    return Table(name, path.parent, rows)
