"""Finds the header in a grid of cells, and names the cells under it."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from qwenlet.core.report import notice
from qwenlet.tables.rows import Row, column_key, is_filled

HEADER_SEARCH_ROWS = 50

# Each record's number, with its cells or what is wrong with it.
Grid = Iterator[tuple[int, Sequence[str] | str]]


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
