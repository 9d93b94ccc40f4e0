"""Splits CSV and its relatives into cells, a record at a time."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator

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
