"""Tells which lines of a text are alike, so that a list which skips one or mixes up two can be caught."""

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

CELL_BORDER = re.compile(r"(?<!\\)\|")
FEWEST_ALIKE = 3  # lines outside a table, that are a list and no chance
RULE = re.compile(r"\|[-:| ]+")  # beneath a table's head
SUM = re.compile(r"total|\bsum(me)?\b|balance|saldo|solde|gesamt|übertrag|forward\b|合计|小计|合計|小計", re.IGNORECASE)


@dataclass(frozen=True)
class Shape:
    """What lines of one list have in common."""

    head: str  # of their table, if they are in one
    cells: tuple[str, ...]  # each "figure", "words" or ""

    @property
    def has_figures_in_table(self) -> bool:
        """Whether even one such line is an entry: with a single figure, it may be a tax."""
        return bool(self.head) and self.cells.count("figure") > 1


class Lines:
    """The lines of a window, numbered from 0."""

    def __init__(self, text: str, table_head: str = "") -> None:
        """`table_head` is that of the table which the text begins within."""
        self.texts = text.split("\n")
        self.starts = [0, *itertools.accumulate(len(line) + 1 for line in self.texts)]
        self._shapes: list[Shape | None] = []
        head = table_head.partition("\n")[0]
        for line, below in zip(self.texts, [*self.texts[1:], ""]):
            if RULE.fullmatch(below):
                head = line
            is_head = RULE.fullmatch(line) or RULE.fullmatch(below)
            self._shapes.append(None if is_head else _shape(line, head))

    def at(self, place: int) -> int:
        """Returns the line that a character is in."""
        return bisect.bisect_right(self.starts, place) - 1

    def most_alike(self) -> int:
        """Returns how many lines have the commonest shape."""
        return max(Counter(filter(None, self._shapes)).values(), default=0)

    def shapes_of(self, lines: Iterable[int]) -> set[Shape]:
        return {shape for line in lines if (shape := self._shapes[line])}

    def rows(self) -> dict[Shape, list[int]]:
        """Returns, by their shapes, the lines that may be entries of a list. Sums are none."""
        alike = defaultdict(list)
        for line, shape in enumerate(self._shapes):
            if shape and not SUM.search(self.texts[line]):
                alike[shape].append(line)
        return {
            shape: lines for shape, lines in alike.items() if shape.has_figures_in_table or len(lines) >= FEWEST_ALIKE
        }

    def is_borrowed(self, place: int, own: int, listed: Collection[int]) -> bool:
        """Whether the value at a place is another entry's, as the line `own` has one of its own instead."""
        line = self.at(place)
        theirs, ours = self._shapes[line], self._shapes[own]
        if line == own or not (theirs and ours):
            return False
        if not ours.head or theirs.head != ours.head:
            return theirs == ours
        column = len(CELL_BORDER.findall(self.texts[line], 0, place - self.starts[line])) - 1
        return any(ours.cells[column : column + 1]) and any(theirs == self._shapes[other] for other in listed)

    def left_out(self, listed: Collection[int]) -> list[int]:
        """Returns the lines that look like the listed ones and are not among them. Sums are not missed."""
        shapes = self.shapes_of(listed)
        alike = {line: shape for line, shape in enumerate(self._shapes) if shape and shape in shapes}
        first, last = min(listed), max(listed)
        run = {line for line in alike if first <= line <= last}
        for outwards in (range(first, -1, -1), range(last, len(self.texts))):
            run.update(itertools.takewhile(lambda line: line in alike or not self.texts[line], outwards))

        def is_missed(line: int, shape: Shape) -> bool:
            if line in listed or SUM.search(self.texts[line]):
                return False
            may_be_a_sum = shape.cells.count("figure") == 1 and not first < line < last  # such as a tax
            return not may_be_a_sum and (bool(shape.head) or line in run)

        return [line for line, shape in alike.items() if is_missed(line, shape)]


def _shape(line: str, head: str) -> Shape | None:
    """Prose has none."""
    if line.startswith("|"):
        return Shape(head or "|", tuple(map(_kind, CELL_BORDER.split(line)[1:-1])))
    cells: list[str] = []
    for kind, words in itertools.groupby(filter(None, map(_kind, line.split()))):
        cells += words if kind == "figure" else [kind]
    return Shape("", tuple(cells)) if "figure" in cells else None


def _kind(cell: str) -> str:
    num_digits = sum(map(str.isdigit, cell))
    num_letters = sum(map(str.isalpha, cell))
    if not num_digits + num_letters:
        return ""
    return "figure" if num_digits > num_letters else "words"
