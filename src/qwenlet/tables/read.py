"""Opens tables and folders as people save them. Nothing holds more than a few rows."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.report import notice
from qwenlet.documents.text import encoding_of, read_file
from qwenlet.tables import objects
from qwenlet.tables.delimited import MAX_RECORD_CHARACTERS, SEPARATORS, declared_separator, records
from qwenlet.tables.excel import open_workbook
from qwenlet.tables.folders import folder_table, is_document, table_of_files
from qwenlet.tables.header import Grid, find_header, report_rows_above, rows_under
from qwenlet.tables.rows import Row, Table

MAX_LINE_CHARACTERS = 4 * MAX_RECORD_CHARACTERS  # a line of JSON may carry images
JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
OTHER_FORMATS = (b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF")  # old or encrypted Office, gzip and PDF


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
            start = file.read(8)
            if start.startswith(b"PK\x03\x04"):
                return open_workbook(path, likely_columns, self.sheets) or [_empty(path)]
            if self.sheets:
                notice("%s is no workbook, so --sheet does not apply to it.", path)
            if start.startswith(b"PAR1"):
                return [Table(str(path), path.parent, lambda: objects.parquet_rows(path), null_padded=True)]
            if start.startswith(OTHER_FORMATS):
                raise RequestError(
                    f"{path} is an old or password-protected workbook, a compressed file or a PDF. "
                    "Save it as .xlsx or CSV, unpack it, or name its folder."
                )
            encoding = encoding_of(file, path, self.encoding)
        return [_text_table(path, encoding, likely_columns)]


def _empty(path: Path) -> Table:
    return Table(str(path), path.parent, lambda: iter(()))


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
    raise RequestError(f"{table.name} has no rows. Check the path.")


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
        return _empty(path)
    best = max(headers, key=lambda separator: headers[separator].fit)
    report_rows_above(grid(best), headers[best], str(path))
    return Table(str(path), path.parent, lambda: rows_under(grid(best), headers[best], best), separator=best)
