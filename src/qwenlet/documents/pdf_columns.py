"""Finds the columns in which lines of phrases stand, and tells a table's head from its records."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from qwenlet.documents.pdf_phrases import Line, Phrase

_YEAR = re.compile(r"(19|20)\d\d( ?[-–/] ?(19|20)?\d\d)?\W?|\(\d\)|\W*'?000\W*")


@dataclass(eq=False)
class Column:
    """A stretch of x, with the phrases that lie in it alone."""

    left: float
    right: float
    phrases: list[Phrase] = field(default_factory=list)

    def add(self, phrase: Phrase) -> None:
        self.left = min(self.left, phrase.left)
        self.right = max(self.right, phrase.right)
        self.phrases.append(phrase)

    @property
    def is_numeric(self) -> bool:
        """Dashes and the like, which stand for a missing number, do not count against it."""
        num_numbers = sum(phrase.is_number for phrase in self.phrases)
        return num_numbers > 0 and num_numbers >= sum(is_wording(phrase) for phrase in self.phrases)


def is_wording(phrase: Phrase) -> bool:
    return not phrase.is_number and sum(map(str.isalpha, phrase.text[:12])) > 2


def is_value(phrase: Phrase) -> bool:
    """Whether it is a number, but none of those that head columns: a year, (1) or '000."""
    return phrase.is_number and not _YEAR.fullmatch(phrase.text)


def is_record(line: Line) -> bool:
    """Whether a line has a value after its first phrase."""
    return any(map(is_value, line[1:]))


def are_aligned(one: Phrase, other: Phrase) -> bool:
    """Whether two phrases have their left ends, their right ends or their middles in line."""
    return (
        abs(one.left - other.left) < 1.5 or abs(one.right - other.right) < 1.5 or abs(one.middle - other.middle) < 1.5
    )


def columns_under(phrase: Phrase, columns: Sequence[Column]) -> list[int]:
    """The indices of the columns that a phrase reaches into."""
    left = phrase.left + 0.5
    right = phrase.right - 0.5
    return [index for index, column in enumerate(columns) if column.left < right and left < column.right]


def columns_apart(line: Line) -> list[Column]:
    """A column for each phrase."""
    return [Column(phrase.left, phrase.right, [phrase]) for phrase in line]


def columns_of(lines: Sequence[Line], head: Sequence[Phrase] = ()) -> list[Column]:
    """Narrow phrases are placed first, so that one which spans two columns cannot join them."""
    line_of = {phrase: index for index, line in enumerate(lines) for phrase in line}
    placed = [phrase for line in lines for phrase in line if len(line) > 1 or phrase.is_number] or list(line_of)
    columns: list[Column] = []
    spanning = [line[0] for line in lines if len(line) == 1]
    for phrase in sorted(placed, key=lambda phrase: phrase.right - phrase.left):
        under = columns_under(phrase, columns)
        if not under:
            columns.append(Column(phrase.left, phrase.right, [phrase]))
        elif len(under) == 1:
            columns[under[0]].add(phrase)
        else:
            spanning.append(phrase)
    joined: list[Column] = []
    for column in sorted(columns, key=lambda column: column.left):
        if joined and _are_one(joined[-1], column, spanning, head, line_of):
            for phrase in column.phrases:
                joined[-1].add(phrase)
        else:
            joined.append(column)
    for phrase in spanning:
        if phrase in line_of and len(lines[line_of[phrase]]) > 1 and len(under := columns_under(phrase, joined)) == 1:
            joined[under[0]].add(phrase)
    return joined


def _are_one(
    left: Column, right: Column, spanning: list[Phrase], head: Sequence[Phrase], line_of: dict[Phrase, int]
) -> bool:
    """Whether two columns are only indented or ragged parts of one."""
    bridges = [phrase for phrase in spanning if phrase.left < left.right and right.left < phrase.right]
    shared = {line_of[phrase] for phrase in left.phrases} & {line_of[phrase] for phrase in right.phrases}
    if left.is_numeric and right.is_numeric:
        return not shared and (any(phrase.is_number for phrase in bridges) or right.left - left.right < 2)
    if not shared and any(phrase.left < left.right and right.left < phrase.right for phrase in head):
        return True
    if right.is_numeric and len(right.phrases) > 1:
        return False
    return len(bridges) > 2 * len(shared)
