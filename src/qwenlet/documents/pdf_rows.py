"""A PDF page's text as the rows that the eye sees, and those rows as Markdown tables.

This checks the layout library, which can run a table's rows or columns together, and stands in for it when it does.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from pypdfium2 import raw

from qwenlet.documents.pdf_graphics import Box

CELL_GAP = 0.7  # in line heights; a wider gap parts two cells
WORD_GAP = 0.15
PROSE_CHARACTERS = 30  # a longer cell is taken for a line of a paragraph
MAX_COLUMNS = 64
LONE_ROWS = 8  # so many rows of one cell may follow each other in a table, as in a balance sheet
_HYPHENS = {2: "-", 0xFFFE: "-"}  # PDFium's marks for a hyphen that ends a line, after which it puts no space
_WORD = re.compile(r"(\s*)([^\s\x02\ufffe]+[\x02\ufffe]?)")


@dataclass
class TextCell:
    """Text that stands together on one line."""

    text: str
    box: Box

    def gap_to(self, box: Box) -> float:
        """The distance to a box on the same line, in line heights; infinite for a box on another."""
        height = max(self.box.height, box.height, 1)
        if abs(self.box.bottom + self.box.top - box.bottom - box.top) > height:
            return math.inf
        return max(box.left - self.box.right, self.box.left - box.right) / height

    def extend(self, text: str, box: Box) -> None:
        self.text += text
        self.box = Box(min(self.box.left, box.left), self.box.bottom, max(self.box.right, box.right), self.box.top)


Row = list[TextCell]


@dataclass(frozen=True)
class TextRows:
    """A page's text, turned so that most of it stands upright."""

    quarter_turns: int  # anticlockwise
    rows: list[Row]  # from the top
    sideways: list[str]  # text that runs another way than the rows


def read_lines(layer: Any) -> TextRows:
    """Sorts the text of a PDFium text page into rows."""
    runs = list(_runs(layer))
    lengths = Counter[int]()
    for quarter_turns, run in runs:
        lengths[quarter_turns] += len(run.text)
    upright = max(lengths, key=lengths.__getitem__, default=0)
    upright_runs = [run for quarter_turns, run in runs if quarter_turns == upright]
    rows: list[Row] = []
    for run in sorted(upright_runs, key=lambda cell: -cell.box.bottom - cell.box.top):
        if rows and rows[-1][0].gap_to(run.box) < math.inf:
            rows[-1].append(run)
        else:
            rows.append([run])
    sideways = [run.text for quarter_turns, run in runs if quarter_turns != upright]
    return TextRows(upright, [_joined(row) for row in rows], sideways)


def _runs(layer: Any) -> Iterator[tuple[int, TextCell]]:
    """Words that are drawn one after another and close together, with the quarter turns that set them upright."""
    run = None
    run_turns = 0
    for index, space, word, box in _words(layer):
        quarter_turns = _quarter_turns(layer, index)
        for _ in range(quarter_turns):
            box = Box(-box.top, box.left, -box.bottom, box.right)
        if run and quarter_turns == run_turns and run.gap_to(box) < CELL_GAP:
            run.extend(space + word, box)
            continue
        if run:
            yield run_turns, run
        run = TextCell(word, box)
        run_turns = quarter_turns
    if run:
        yield run_turns, run


def _quarter_turns(layer: Any, index: int) -> int:
    """How often a character must be turned anticlockwise to stand upright."""
    angle: float = raw.FPDFText_GetCharAngle(layer, index)
    if raw.FPDFText_GetFontSize(layer, index) < 0:  # which turns the letters over
        angle += math.pi
    return round(angle * 2 / math.pi) % 4


def _words(layer: Any) -> Iterator[tuple[int, str, str, Box]]:
    """Each word's first index, the space before it, its text and its box. PDFium puts a space in every gap."""
    codes = (raw.FPDFText_GetUnicode(layer, index) for index in range(raw.FPDFText_CountChars(layer)))
    text = "".join(chr(min(code, 0x10FFFF)) for code in codes)
    first = raw.FS_RECTF()
    last = raw.FS_RECTF()
    for match in _WORD.finditer(text):
        raw.FPDFText_GetLooseCharBox(layer, match.start(2), first)
        raw.FPDFText_GetLooseCharBox(layer, match.end(2) - 1, last)
        corners = [
            (first.left, first.bottom),
            (first.right, first.top),
            (last.left, last.bottom),
            (last.right, last.top),
        ]
        yield match.start(2), " " if match[1] else "", match[2].translate(_HYPHENS), Box.around(corners)


def _joined(runs: Row) -> Row:
    cells: Row = []
    for run in sorted(runs, key=lambda cell: cell.box.left):
        gap = cells[-1].gap_to(run.box) if cells else math.inf
        if gap < WORD_GAP * 2:
            cells[-1].extend(run.text if 0 <= gap < WORD_GAP else f" {run.text}", run.box)
        else:
            cells.append(run)
    for cell in cells:  # on Windows, PDFium gives a character past U+FFFF in two halves
        cell.text = cell.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return cells


def _is_table_row(row: Row) -> bool:
    """Whether a row is several short cells, or labels and a number."""
    if len(row) < 2:
        return False
    lengths = [len(cell.text) for cell in row]
    ends_in_number = lengths[-1] < PROSE_CHARACTERS / 2 and any(map(str.isdigit, row[-1].text))
    if ends_in_number and lengths[0] > 3:  # a shorter first cell is a list's marker
        return True
    return len(row) > 2 and statistics.median(lengths) < PROSE_CHARACTERS / 2


def rows_of_tables(rows: Sequence[Row]) -> list[Row]:
    """The rows that look like a table's, and have another such near them. A running head has none."""
    looks = [_is_table_row(row) for row in rows]
    return [row for index, row in enumerate(rows) if looks[index] and sum(looks[max(index - 2, 0) : index + 3]) > 1]


def has_columns_of_prose(rows: Sequence[Row]) -> bool:
    """Whether reading along the rows would mix up paragraphs that stand side by side."""
    mixed = [row for row in rows if sum(len(cell.text) > PROSE_CHARACTERS for cell in row) > 1]
    return sum(1 for row in mixed if len(row) <= 3 and not _is_table_row(row)) >= 4


def rows_as_markdown(rows: Sequence[Row]) -> str:
    """Writes the rows in order. Neighbouring rows of several cells become a table, in which empty cells stay empty."""
    blocks = []
    for in_table, group in groupby(range(len(rows)), key=lambda index: _is_in_table(rows, index)):
        block = [rows[index] for index in group]
        if in_table and len(block) > 1:
            blocks.append(_table(block))
        else:
            blocks.append("\n".join("   ".join(cell.text for cell in row) for row in block))
    return "\n\n".join(blocks)


def _is_in_table(rows: Sequence[Row], index: int) -> bool:
    """A short line close below a table's row, with more of the table to come, is a row of one cell."""
    row = rows[index]
    if len(row) > 1:
        return True
    if not index or len(row[0].text) > 1.5 * PROSE_CHARACTERS:
        return False
    is_close = rows[index - 1][0].box.bottom - row[0].box.top < 2 * row[0].box.height
    above = rows[max(index - LONE_ROWS, 0) : index]
    below = rows[index + 1 : index + 1 + LONE_ROWS]
    return is_close and any(len(other) > 2 for other in above) and any(len(other) > 2 for other in below)


@dataclass
class _Column:
    left: float
    right: float
    texts: dict[int, str]  # by row


def _table(rows: Sequence[Row]) -> str:
    columns = _columns(rows, first=1)
    if _heads(rows[0], columns):
        for column, heading in zip(columns, rows[0]):
            column.texts[0] = heading.text
    else:
        columns = _with_headings_over_their_values(_columns(rows, first=0))
    if len(columns) > MAX_COLUMNS:
        return "\n".join(" | ".join(cell.text for cell in row) for row in rows)
    lines = [[column.texts.get(number, "").replace("|", "\\|") for column in columns] for number in range(len(rows))]
    lines.insert(1, ["---"] * len(columns))
    return "\n".join(f"|{'|'.join(line)}|" for line in lines)


def _heads(row: Row, columns: list[_Column]) -> bool:
    """Whether a row has one heading for each column, however they are aligned: each lies between its neighbours'."""
    if len(row) != len(columns) or any(character.isdigit() for cell in row for character in cell.text):
        return False
    left_of_next = all(cell.box.left < column.left for cell, column in zip(row, columns[1:]))
    return left_of_next and all(cell.box.right > column.right for cell, column in zip(row[1:], columns))


def _columns(rows: Sequence[Row], first: int) -> list[_Column]:
    """Narrow cells are placed first, so that a heading which spans two columns cannot join them."""
    cells = [(number, cell) for number, row in enumerate(rows[first:], first) for cell in row]
    columns: list[_Column] = []
    placed = []
    for number, cell in sorted(cells, key=lambda pair: pair[1].box.width):
        box = cell.box
        under = [column for column in columns if column.left < box.right and box.left < column.right]
        if not under:
            under = [_Column(box.left, box.right, {})]
            columns += under
        elif len(under) == 1:
            under[0].left = min(under[0].left, box.left)
            under[0].right = max(under[0].right, box.right)
        placed.append((number, cell, min(under, key=lambda column: column.left)))
    for number, cell, column in sorted(placed, key=lambda entry: entry[1].box.left):
        column.texts[number] = f"{column.texts.get(number, '')} {cell.text}".strip()
    return sorted(columns, key=lambda column: column.left)


def _with_headings_over_their_values(columns: list[_Column]) -> list[_Column]:
    """A heading that is aligned left may not overlap numbers that are aligned right."""
    joined: list[_Column] = []
    for column in columns:
        if joined and list(joined[-1].texts) == [0] and 0 not in column.texts:
            joined[-1].texts |= column.texts
        else:
            joined.append(column)
    return joined
