"""Splits CSV and its relatives into a grid of cells, finds the header in a grid, and names the cells under it."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from qwenlet.core.report import notice
from qwenlet.tables.rows import Row, column_key, is_filled

HEADER_SEARCH_ROWS = 50

# Each record's number, with its cells or what is wrong with it.
Grid = Iterator[tuple[int, Sequence[str] | str]]
SEPARATORS = ",;\t|"
MAX_RECORD_CHARACTERS = 1 << 24

Record = tuple[int, list[str] | str]  # the line that it starts on, and its cells or what is wrong with it


def declared_separator(first_line: str) -> str | None:
    """Returns the separator that Excel's `sep=;` line names."""
    match = re.fullmatch(r'"?sep=(.)"?[,;]*\r?\n?', first_line, re.IGNORECASE)
    return match[1] if match else None


def records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """Yields each record. A stray quote spoils only its own line: the lines that it swallowed are read again."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))  # the module has no limit per reader
    numbered = enumerate(lines, 1)
    taken: list[tuple[int, str]] = []  # the lines of the current record
    again = deque[tuple[int, str]]()

    def next_line() -> str:
        taken.append(again.popleft() if again else next(numbered))
        return taken[-1][1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(iter(next_line, None), delimiter=separator, strict=True), None)
        except csv.Error:
            number, line = taken[0]
            again.extendleft(reversed(taken[1:]))
            yield number, _badly_quoted(line, separator)
            continue
        if cells is None:
            return
        number, line = taken[0]
        # As in: a, "b, c". Other spaces after a separator are kept, since it may be part of a text.
        if len(taken) == 1 and any(re.match(' +"', cell) for cell in cells):
            cells = _padded(line, separator)
        yield number, cells


def _padded(line: str, separator: str) -> list[str]:
    """Splits a line that has spaces around its quoted cells."""
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _badly_quoted(line: str, separator: str) -> list[str] | str:
    """Returns the cells of a line that strict CSV refuses, or what is wrong with it."""
    if len(line) > MAX_RECORD_CHARACTERS:
        return f"It is longer than {MAX_RECORD_CHARACTERS:,} characters. Shorten it."
    if line.count('"') % 2:
        return 'A quote is not closed. Close it, or double it ("") if it is part of the text.'
    if re.search(f'" +({re.escape(separator)}|\r?\n|$)', line):
        return _padded(line, separator)
    return line.rstrip("\r\n").split(separator)  # the quotes are part of the text, as in: "Great" value


class HeaderFit(NamedTuple):
    """How much a row looks like the header. More is better."""

    num_likely: int  # of the columns that the command looks for
    has_several: bool  # a title may be a column's name too, but it stands alone


class Header(NamedTuple):
    number: int
    fit: HeaderFit


def find_header(grid: Grid, likely_columns: Collection[str]) -> Header | None:
    """Returns the first of the top rows that fits best."""
    likely = set(map(column_key, likely_columns))
    candidates = []
    for number, cells in itertools.islice(grid, HEADER_SEARCH_ROWS):
        if isinstance(cells, str):
            continue
        names = {column_key(cell) for cell in cells if cell.strip()}
        if names:
            candidates.append(Header(number, HeaderFit(len(likely & names), len(names) > 1)))
    return max(candidates, key=lambda header: header.fit, default=None)


def report_rows_above(grid: Grid, header: Header, name: str) -> None:
    """Says what is skipped above the header, since a title cannot be told from data for certain."""
    above = itertools.takewhile(lambda record: record[0] < header.number, grid)
    count = sum(isinstance(cells, str) or any(map(is_filled, cells)) for _, cells in above)
    if count:
        notice("%s: the header is row %d, so the %d above it with text are left out.", name, header.number, count)


def rows_under(grid: Grid, header: Header, separator: str = "") -> Iterator[Row]:
    """Yields the rows below the header, without empty ones and repeats of the header."""
    word = "line" if separator else "row"
    first = next(cells for number, cells in grid if number == header.number)
    titles = [cell.strip() for cell in first]
    names = _distinct(titles)
    for number, cells in grid:
        place = f"{word} {number}"
        if isinstance(cells, str):
            yield Row(place, error=cells)
            continue
        if separator and len(titles) == 1:  # with one column, a separator is just text
            cells = [separator.join(cells)]
        values = [cell.strip() for cell in cells]
        repeats_header = len(titles) > 1 and values == titles
        if repeats_header or not any(values):
            continue
        row = Row(place, _named(names, values))
        if separator and any(values[len(names) :]):
            row.error = (
                f"It has {len(values)} cells under {len(names)} columns. Quote the cells that hold {separator!r}."
            )
        yield row


def _distinct(titles: Sequence[str]) -> list[str]:
    """Gives a repeated title its column's number."""
    names = []
    for index, title in enumerate(titles):
        repeated = title and title in titles[:index]
        names.append(f"{title} ({index + 1})" if repeated else title)
    return names


def _named(names: Sequence[str], values: Sequence[str]) -> dict[str, str]:
    """Pairs cells with their columns. One under no title is named by its column's number."""
    named = {}
    for number, (name, value) in enumerate(itertools.zip_longest(names, values, fillvalue=""), 1):
        if name or value:
            named[name or f"column {number}"] = value
    return named
