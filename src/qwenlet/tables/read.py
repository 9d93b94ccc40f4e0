"""Rows from tables and folders as people save them. Nothing holds more than a few rows."""

import datetime
import decimal
import functools
import itertools
import json
import math
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json, require_shallow
from qwenlet.core.report import notice
from qwenlet.media.text import encoding_of, read_text
from qwenlet.tables.delimited import MAX_RECORD_CHARACTERS, SEPARATORS, Record, declared_separator, records

HEADER_SEARCH_ROWS = 50
MAX_LINE_CHARACTERS = 4 * MAX_RECORD_CHARACTERS  # a line of JSON may carry images
JUNK_FILES = ("thumbs.db", "desktop.ini", "__macosx")

Value = TypeVar("Value")
Cells = Iterator[tuple[int, Sequence[Any] | str]]


def column_key(name: object) -> str:
    """Names match whatever their letter case, spacing and Unicode form."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", " ", unicodedata.normalize("NFKC", str(name)).casefold()).strip()


@dataclass
class Row:
    place: str  # for messages, such as `line 7`
    values: Json = field(default_factory=dict)
    error: str | None = None

    def get(self, *names: str) -> Any:
        """The value in the first of these columns that the row has."""
        for name in names:
            if name in self.values:
                return self.values[name]
            for column, value in self.values.items():
                if column_key(column) == column_key(name):
                    return value
        return None

    def has(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.values)


@dataclass(frozen=True)
class Table:
    path: Path
    rows: Callable[[], Iterator[Row]]  # from the top, each time that it is called

    @property
    def folder(self) -> Path:
        """What the paths in it start from."""
        return self.path if self.path.is_dir() else self.path.parent

    def first_rows(self) -> list[Row]:
        return [row for row in itertools.islice(self.rows(), HEADER_SEARCH_ROWS) if not row.error]

    def column(self, names: Sequence[str], flag: str) -> str:
        """The first of these that the table has."""
        rows = self.first_rows()
        if found := next((name for name in names if any(row.has(name) for row in rows)), None):
            return found
        has = ", ".join(rows[0].values)
        raise RequestError(f"{self.path} has no column {' or '.join(names)}. It has: {has:.400}. Name one with {flag}.")

    def require(self, columns: Iterable[str]) -> None:
        """Objects differ in their keys, so one of them anywhere is enough."""
        if not (missing := list(columns)):
            return
        seen: dict[str, None] = {}
        for row in self.rows():
            if not (missing := [name for name in missing if not row.has(name)]):
                return
            seen |= dict.fromkeys(row.values if len(seen) < 100 else ())
        raise RequestError(
            f"{self.path} has no column {missing[0]!r}. It has: {', '.join(seen) or 'none':.400}. Use one of those."
        )


def open_table(path: Path, likely_columns: Collection[str], skip: Callable[[Path], bool] = lambda _: False) -> Table:
    """The header is the first row that has the most of the likely columns. `skip` leaves files of a folder out."""
    likely = set(map(column_key, likely_columns))
    with _explained(path):
        source = functools.partial(_files, path, path, skip) if path.is_dir() else _source(path, likely)

    def rows() -> Iterator[Row]:
        with _explained(path):
            yield from source()

    if not (table := Table(path, rows)).first_rows():
        first = next(rows(), None)
        raise RequestError(f"{path}, {first.place}: {first.error}" if first else f"{path} has no rows. Check the path.")
    return table


def refuse_bad_rows(table: Table, read: Callable[[Row], Value], skip: bool = False) -> list[Value]:
    """What `read` makes of every row, or one error that lists the bad ones. With `skip`, that is a notice."""
    good, bad = [], []
    for row in table.rows():
        try:
            if row.error:
                raise RequestError(row.error)
            good.append(read(row))
        except RequestError as error:
            bad.append(f"\n  {row.place}: {error}")
    if bad:
        more = f"\n  and {len(bad) - 20:,} more" if bad[20:] else ""
        report = f"{table.path} has bad rows ({len(bad):,} of {len(bad) + len(good):,}):{''.join(bad[:20])}{more}"
        if not (skip and good):
            raise RequestError(report)
        notice("%s", report)
    return good


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the libraries for spreadsheets raise whatever their parsers do
        reason = getattr(error, "strerror", None) or f"it is damaged ({error!s:.200})"
        raise RequestError(f"Cannot read {path}: {reason}. Check the path, or save the file again.") from error


def _source(path: Path, likely: set[str]) -> Callable[[], Iterator[Row]]:
    if path.exists() and not path.is_file():
        raise RequestError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first.")
    with path.open("rb") as file:
        start = file.read(8)
        if start.startswith(b"PAR1"):
            return lambda: _parquet(path)
        if start.startswith(b"PK\x03\x04"):
            return _best_header([functools.partial(_sheet, path, name) for name in _sheet_names(path)], likely)
        if start.startswith((b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF")):
            raise RequestError(
                f"{path} is an old or password-protected workbook, a compressed file or a PDF. "
                "Save it as .xlsx or CSV, unpack it, or name its folder."
            )
        encoding = encoding_of(file, path)

    def lines() -> Iterator[str]:
        with path.open(encoding=encoding, errors="replace") as text:
            while line := text.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise RequestError(f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters. Split it.")
                yield line.removeprefix("\ufeff").removesuffix("\x1a")

    first = next((line for line in lines() if line.strip()), "").strip()
    if re.fullmatch(r"```\w*", first):
        raise RequestError(f"{path} starts with a Markdown fence. Delete the ``` lines at its start and its end.")
    if first.startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return (lambda: _json_array(path)) if first.startswith("[") or first == "{" else lambda: _json_lines(lines())

    def split(separator: str) -> Iterator[Record]:
        return itertools.islice(records(lines(), separator), bool(declared_separator(first)), None)

    separators = declared_separator(first) or ("\t" if path.suffix.lower() == ".tsv" else "") + SEPARATORS
    return _best_header([functools.partial(split, separator) for separator in separators], likely, separators)


def _best_header(
    readings: Sequence[Callable[[], Cells]], likely: set[str], separators: str = ""
) -> Callable[[], Iterator[Row]]:
    """A reading is a sheet, or the text split at one separator."""
    candidates = []
    for index, reading in enumerate(readings):
        for number, cells in itertools.islice(reading(), HEADER_SEARCH_ROWS):
            if not isinstance(cells, str) and (names := {column_key(cell) for cell in cells if _filled(cell)}):
                # A title may be a column's name too, but it stands alone.
                candidates.append((len(likely & names), min(len(names), 2), -index, -number))
    if not candidates:
        return lambda: iter(())
    most = max(candidates)[0]
    *_, index, number = max(candidate for candidate in candidates if candidate[0] == most)
    return lambda: _under_header(readings[-index](), -number, separators[-index : 1 - index])


def _filled(cell: Any) -> bool:
    return cell is not None and bool(str(cell).strip())


def _under_header(cells: Cells, header_number: int, separator: str) -> Iterator[Row]:
    word, header = "line" if separator else "row", next(row for number, row in cells if number == header_number)
    titles = [str(cell).strip() if _filled(cell) else "" for cell in header]
    names = [
        f"{title} ({index + 1})" if title and column_key(title) in map(column_key, titles[:index]) else title
        for index, title in enumerate(titles)
    ]
    for number, row in cells:
        place = f"{word} {number}"
        if isinstance(row, str):
            yield Row(place, error=row)
            continue
        if len(header) == 1 and separator:  # with one column, a separator is just text
            row = [separator.join(row)]
        values = [cell.strip() if isinstance(cell, str) else cell for cell in row]
        if not any(map(_filled, values)) or (len(titles) > 1 and values == titles):
            continue
        read = Row(place, {name: "" if v is None else v for name, v in itertools.zip_longest(names, values) if name})
        if separator and any(map(_filled, values[len(names) :])):
            read.error = (
                f"It has {len(values)} cells under {len(names)} columns. Quote the cells that hold {separator!r}."
            )
        yield read


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        yield book


def _sheet_names(path: Path) -> list[str]:
    with _workbook(path) as book:
        return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _sheet(path: Path, name: str) -> Cells:
    with _workbook(path) as book:
        book[name].reset_dimensions()  # some writers state them wrongly
        for number, row in enumerate(book[name].iter_rows(), 1):
            yield number, [_shown(cell.value, cell.number_format or "") for cell in row]


def _shown(value: Any, number_format: str) -> str | None:
    """A cell as it would be in a CSV file."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if re.fullmatch("0{2,}", number_format) and value == int(value):
            return f"{int(value):0{len(number_format)}}"
        if re.fullmatch(r"0\.0+", number_format) and value == round(value, len(number_format) - 2):
            return f"{value:.{len(number_format) - 2}f}"
        return f"{100 * value:.12g}%" if number_format.endswith("%") else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return None if value is None else str(value)


def _plain(value: Any) -> Any:
    """As JSON data."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return (
        str(value) if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal) else value
    )


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        yield from (Row(f"row {number}", _plain(row)) for number, row in enumerate(rows, 1))


def _object(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(place, error="It is not a JSON object. Put one {...} on each line.")
    try:
        require_shallow(value, "It")
    except RequestError as error:
        return Row(place, error=str(error))
    return Row(place, _plain(value))


def _json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield _object(f"line {number}", json.loads(line.strip().removesuffix(","), strict=False))
        except (ValueError, RecursionError) as error:
            yield Row(f"line {number}", error=f"It is not valid JSON: {getattr(error, 'msg', error)}. Fix the line.")


def _json_array(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        text, decoder = read_text(file, path).strip(), json.JSONDecoder(strict=False)
    items, at = [], 0
    while at < len(text):  # one array, or objects that were saved with indentation
        value, at = decoder.raw_decode(text, at)
        items += value if isinstance(value, list) else [value]
        at += len(text[at : at + 4096]) - len(text[at : at + 4096].lstrip())
    yield from (_object(f"item {number}", item) for number, item in enumerate(items, 1))


def _files(root: Path, folder: Path, skip: Callable[[Path], bool]) -> Iterator[Row]:
    for name in sorted(os.listdir(folder)):  # noqa: PTH208
        path = folder / name
        if name.startswith((".", "~$")) or name.lower() in JUNK_FILES or skip(path):
            continue
        if not path.is_dir():
            yield Row(relative := path.relative_to(root).as_posix(), {"file": relative})
        elif not path.is_symlink():
            yield from _files(root, path, skip)
