"""Splits CSV and its relatives into cells, a record at a time."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

SEPARATORS = ",;\t|"
MAX_RECORD_CHARACTERS = 1 << 24
csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))

Record = tuple[int, list[str] | str]  # the line that it starts on, and its cells or what is wrong with it


def declared_separator(first_line: str) -> str | None:
    """Excel's `sep=;` line."""
    match = re.fullmatch(r'"?sep=(.)"?[,;]*\r?\n?', first_line, re.IGNORECASE)
    return match[1] if match else None


def records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """A stray quote spoils only its own line: the lines that it swallowed are read again."""
    numbered, again = enumerate(lines, 1), deque[tuple[int, str]]()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(numbered, None):
            taken.append(line)
            yield line[1]

    def reader(source: Iterable[str], padded: bool = False) -> Iterator[list[str]]:
        return csv.reader(source, delimiter=separator, skipinitialspace=padded, strict=not padded)

    rows, gap = reader(feed()), re.escape(separator)
    while True:
        taken.clear()
        try:
            if (cells := next(rows, None)) is None:
                return
            # As in: a, "b, c". Other spaces after a separator are kept, since it may be part of a text.
            padded = len(taken) == 1 and any(re.match(' +"', cell) for cell in cells)
            yield taken[0][0], next(reader([taken[0][1]], padded=True)) if padded else cells
        except csv.Error:
            (number, line), rows = taken[0], reader(feed())
            again.extendleft(reversed(taken[1:]))
            if len(line) > MAX_RECORD_CHARACTERS:
                yield number, f"It is longer than {MAX_RECORD_CHARACTERS:,} characters. Shorten it."
            elif line.count('"') % 2:
                yield number, 'A quote is not closed. Close it, or double it ("") if it is part of the text.'
            elif re.search(f'" +({gap}|\r?\n|$)', line):  # padding after a closing quote
                yield number, next(reader([line], padded=True))
            else:  # the quotes are part of the text, as in: "Great" value
                yield number, line.rstrip("\r\n").split(separator)
