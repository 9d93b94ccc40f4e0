"""A PDF's table, and the placing of phrases in its columns."""

import statistics
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from qwenlet.documents.pdf_columns import (
    Column,
    are_aligned,
    columns_apart,
    columns_under,
    is_record,
    is_value,
    is_wording,
)
from qwenlet.documents.pdf_phrases import Line, Phrase
from qwenlet.documents.pdf_rules import Rules
from qwenlet.documents.pdf_words import Word

MOST_HEAD_LINES = 7

Cell = list[Phrase]


class Entry(NamedTuple):
    """A phrase, and the columns that it stands in."""

    phrase: Phrase
    first: int
    last: int


Row = list[Entry]


@dataclass(eq=False)
class Table:
    """A head that spans columns is in each of them, and so is a label that spans rows."""

    rows: list[list[Cell]]
    columns: list[Column]
    num_head_rows: int
    is_unsure: bool
    left: float
    right: float
    top: float
    bottom: float
    carried_head: list[list[Cell]] = field(default_factory=list)  # from an earlier page

    @property
    def lacks_head(self) -> bool:
        """Whether nothing says what its columns of values are. Labels with one value each need no head."""
        has_head = bool(self.num_head_rows or self.carried_head)
        rows = [row for row in self.rows if row[0]]
        used = [
            column
            for index, column in enumerate(self.columns)
            if index and (column.is_numeric or any(row[index] for row in rows))
        ]
        return not has_head and any(a.is_numeric and b.is_numeric for a, b in pairwise(used))


def table_of_line(line: Line) -> Table:
    """A table of one row."""
    return table_of_rows([[Entry(phrase, index, index) for index, phrase in enumerate(line)]], columns_apart(line), 0)


def table_of_rows(rows: list[Row], columns: list[Column], num_head_rows: int) -> Table:
    cells: list[list[Cell]] = [[[] for _ in columns] for _ in rows]
    is_unsure = False
    for number, row in enumerate(rows):
        for phrase, first, last in row:
            if number >= num_head_rows and first < last:
                if phrase.is_number and first > 0:
                    first = _nearest(phrase, columns)
                    is_unsure |= len(columns_under(phrase, columns)) > 1
                last = first
            for cell in cells[number][first : last + 1]:
                cell.append(phrase)
    is_unsure |= any(sum(map(is_value, cell)) > 1 for row in cells[num_head_rows:] for cell in row)
    phrases = [entry.phrase for row in rows for entry in row]
    size = statistics.median(phrase.size for phrase in phrases)
    used = {entry.first for row in rows[:num_head_rows] for entry in row if entry.first == entry.last}
    used |= {index for row in cells[num_head_rows:] for index, cell in enumerate(row) if cell}
    kept = [index for index, column in enumerate(columns) if index in used or column.right - column.left > 2 * size]
    for heads in cells[:num_head_rows]:  # a head over nothing but slivers keeps them
        shown = {phrase for index in kept for phrase in heads[index]}
        kept = sorted({*kept, *(index for index, cell in enumerate(heads) if not shown.issuperset(cell))})
    cells = [[row[index] for index in kept] for row in cells]
    return Table(
        rows=cells,
        columns=filled([columns[index] for index in kept], cells[num_head_rows:]),
        num_head_rows=num_head_rows,
        is_unsure=is_unsure,
        left=min(phrase.left for phrase in phrases),
        right=max(phrase.right for phrase in phrases),
        top=min(phrase.top for phrase in phrases),
        bottom=max(phrase.bottom for phrase in phrases),
    )


def parted_at_heads(table: Table) -> list[Table]:
    """Parts tables that touch each other: a row with a new name over each column of numbers is a head."""
    numeric = [index for index, column in enumerate(table.columns) if index and column.is_numeric]
    has_values = [any(is_value(phrase) for index in numeric for phrase in row[index]) for row in table.rows]
    starts = [0]
    for number in range(table.num_head_rows + 1, len(table.rows) - 1):
        cells = [table.rows[number][index] for index in numeric]
        names = {cell[0].text for cell in cells if cell and is_wording(cell[0])}
        is_clear = len(numeric) > 1 or is_bold([phrase for cell in table.rows[number] for phrase in cell])
        if has_values[number - 1 : number + 2] == [True, False, True] and len(names) == len(numeric) and is_clear:
            starts.append(number)
    if len(starts) == 1:
        return [table]
    parts = []
    for start, end in pairwise([*starts, len(table.rows)]):
        num_head_rows = 1 if start else table.num_head_rows
        columns = filled(table.columns, table.rows[start + num_head_rows : end])
        parts.append(replace(table, rows=table.rows[start:end], columns=columns, num_head_rows=num_head_rows))
    return parts


def filled(columns: list[Column], body: list[list[Cell]]) -> list[Column]:
    """Columns with the phrases that some rows have in them."""
    return [replace(column, phrases=[p for row in body for p in row[index]]) for index, column in enumerate(columns)]


def _nearest(phrase: Phrase, columns: Sequence[Column]) -> int:
    """The column that a phrase overlaps most, or else is closest to."""
    overlaps = [min(phrase.right, column.right) - max(phrase.left, column.left) for column in columns]
    return overlaps.index(max(overlaps))


def entries_of(phrase: Phrase, columns: Sequence[Column], is_lowest_head: bool = False) -> list[Entry]:
    """Places a phrase. It is cut if it is several cells that stand close, such as numbers in narrow columns."""
    under = columns_under(phrase, columns) or [_nearest(phrase, columns)]
    if len(under) > 1 and len(parts := _cut(phrase, columns)) > 1:
        places = [_nearest(part, columns) for part in parts]
        are_apart = all(len(columns_under(part, columns)) <= 1 for part in parts) and places == sorted(set(places))
        are_numbers = all(part.is_number for part in parts[1:]) or (parts[0].is_number and len(parts) == 2)
        are_numbers &= any(map(is_value, parts))
        are_flush = all(_is_flush(part, columns[place]) for part, place in zip(parts[1:], places[1:]))
        are_spread = all(after.left - before.right > 0.45 * after.size for before, after in pairwise(parts))
        are_heads = is_lowest_head and phrase.text[0] != "(" and (len(parts) > 2 or not reads_on(parts[1]))
        if are_apart and (are_numbers or are_flush or are_spread or are_heads):
            return [Entry(part, place, place) for part, place in zip(parts, places)]
    return [Entry(phrase, under[0], under[-1])]


def _is_flush(phrase: Phrase, column: Column) -> bool:
    """Whether a phrase begins where a column does, as most of the column's own phrases do."""
    offsets = [abs(other.left - column.left) for other in column.phrases]
    return abs(phrase.left - column.left) < 1 and (not offsets or statistics.median(offsets) < 1)


def _cut(phrase: Phrase, columns: Sequence[Column]) -> list[Phrase]:
    """Cuts a phrase at its widest space in each gap between columns."""
    if abs(phrase.left - phrase.words[0].left) > 0.01:  # it is sideways, or the page is read from the right
        return [phrase]
    spaces = [(before, after) for before, after in pairwise(phrase.words) if after.follows_space]
    starts = set()
    for left, right in pairwise(columns):
        between = [pair for pair in spaces if pair[0].right < right.left + 1 and pair[1].left > left.right - 1]
        if between:
            starts.add(max(between, key=lambda pair: pair[1].left - pair[0].right)[1].order)
    parts: list[list[Word]] = [[]]
    for word in phrase.words:
        if word.order in starts:
            parts.append([])
        parts[-1].append(word)
    return [Phrase.of(words) for words in parts]


def is_bold(line: Sequence[Phrase]) -> bool:
    return all(phrase.is_bold for phrase in line)


def can_head(first: Line, second: Line) -> bool:
    if is_bold(first) and not any(phrase.is_bold for phrase in second[1:]) and len(first) > 2:
        return not any("." in phrase.text or "," in phrase.text for phrase in first if phrase.is_number)
    is_labelled = len(first) > 1 and first[0].text.endswith(":") and not first[1].text.endswith(":")
    is_pair = len(first) == len(second) == 2 and first[0].is_bold == second[0].is_bold
    has_datum = is_pair and any(map(str.isdigit, first[1].text)) and not (first[1].is_number or second[1].is_number)
    return not (is_record(first) or is_labelled or has_datum)


def reads_on(phrase: Phrase) -> bool:
    """Whether a phrase reads as the rest of what stands above it."""
    return phrase.text[0].islower() or (phrase.text[0] in "(&" and not phrase.is_number)


def widened_heads(entries: Row, columns: list[Column], rules: Rules, below: list[Line]) -> Row:
    """Lets each head reach as far as the rules around or under it, or else over the columns that it is centred on."""
    middles = [(column.left + column.right) / 2 for column in columns]
    walls = rules.walls(entries[0].phrase.height)
    headed = {index for line in below for phrase in line for index in columns_under(phrase, columns)}
    widened = list(entries)
    for index, (phrase, first, last) in enumerate(entries):
        least = widened[index - 1].last + 1 if index else 0
        most = entries[index + 1].first - 1 if index + 1 < len(entries) else len(columns) - 1
        place = bisect(walls, phrase.middle)
        stretches = [walls[place - 1 : place + 1]] if 0 < place < len(walls) else []
        stretches += [
            [*rule[1:]] for rule in rules.level_between(phrase.height, below[0][0].height, phrase.left, phrase.right)
        ]
        spans = [(bisect(middles, start), bisect(middles, end) - 1) for start, end in stretches]
        near = [
            (start, end)
            for start in range(max(first - 4, 0), first + 1)
            for end in range(last, last + 5)
            if end <= most
        ]
        offsets = {span: abs(phrase.middle - (columns[span[0]].left + columns[span[1]].right) / 2) for span in near}
        is_stacked = first == last and any(are_aligned(phrase, other) for other in below[0])
        if not is_stacked and offsets.get((first, last), 0) > phrase.size / 2:
            spans += [span for span in sorted(near, key=lambda span: span[1] - span[0]) if offsets[span] < phrase.size]
        spans = [
            (start, end) for start, end in spans if least <= start < end <= most and end - start < len(columns) - 1
        ]
        spans = [(start, end) for start, end in spans if len(headed.intersection(range(start, end + 1))) > 1]
        if spans:
            widened[index] = Entry(phrase, *spans[0])
    return widened
