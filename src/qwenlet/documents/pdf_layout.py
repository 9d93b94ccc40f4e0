"""Parts a PDF page's phrases into tables and runs of text, in reading order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from qwenlet.documents.pdf_columns import is_value
from qwenlet.documents.pdf_graphics import Stroke
from qwenlet.documents.pdf_phrases import Line, lines_of, phrases_of
from qwenlet.documents.pdf_ruled_tables import find_ruled_tables
from qwenlet.documents.pdf_rules import Rules, rules_in
from qwenlet.documents.pdf_side_by_side import Item, phrases_among, side_by_side
from qwenlet.documents.pdf_signs import with_drawn_minuses, with_signs_joined
from qwenlet.documents.pdf_table_search import is_table, runs_of_rows
from qwenlet.documents.pdf_tables import Table, parted_at_heads
from qwenlet.documents.pdf_unruled_tables import unruled_table
from qwenlet.documents.pdf_words import RIGHT_TO_LEFT, Word

Block = list[Line] | Table


@dataclass(frozen=True)
class Layout:
    """A page's text in reading order."""

    blocks: list[Block]
    is_right_to_left: bool
    has_sideways_text: bool

    @property
    def is_unsure(self) -> bool:
        """Whether only the picture may tell which value belongs where."""
        tables = [block for block in self.blocks if isinstance(block, Table)]
        lines = [line for block in self.blocks if not isinstance(block, Table) for line in block]
        has_stray_row = any(_is_stray_row(line, tables) for line in lines)
        return has_stray_row or any(table.is_unsure or table.lacks_head or self.has_sideways_text for table in tables)


@dataclass(frozen=True)
class _Region:
    """A part of the page that is yet to be laid out."""

    items: Sequence[Item]


def lay_out(words_by_frame: list[list[Word]], strokes: Sequence[Stroke]) -> Layout:
    """Text that runs another way than most comes last, unless it is in the cells of a ruled table."""
    letters = "".join(word.text for words in words_by_frame for word in words)
    num_reversed = len(RIGHT_TO_LEFT.findall(letters))
    is_right_to_left = num_reversed > 0 and num_reversed > sum(map(str.isalpha, letters)) / 2
    frames = [words[0].frame for words in words_by_frame]
    signed = [with_drawn_minuses(words, strokes) for words in words_by_frame]
    waiting = [phrases_of(words, rules_in(frame, strokes)) for words, frame in zip(signed, frames)]
    blocks: list[Block] = []
    for index, frame in enumerate(frames):
        if is_right_to_left:  # so that the first column is the left one
            frame = frame.flipped()
            for phrase in waiting[index]:
                phrase.move_to(frame)
        sideways = {}
        for phrase in (phrase for phrases in waiting[index + 1 : index + 4] for phrase in phrases):
            moved = replace(phrase)
            moved.move_to(frame)
            if min(moved.right - moved.left, moved.bottom - moved.top) < 1.5 * phrase.size:  # it is not slanted
                sideways[moved] = phrase
        rules = rules_in(frame, strokes)
        tables, rest = find_ruled_tables(waiting[index], list(sideways), rules)
        taken = {sideways[moved] for moved in sideways.keys() - set(rest)}
        waiting = [[phrase for phrase in phrases if phrase not in taken] for phrases in waiting]
        blocks += _arranged([*tables, *(phrase for phrase in rest if phrase not in sideways)], rules)
    return Layout(blocks, is_right_to_left, has_sideways_text=sum(map(len, waiting[1:])) > 2)


def _is_stray_row(line: Line, tables: list[Table]) -> bool:
    """Whether a line of text has many values, or several and stands by a table."""
    num_values = sum(map(is_value, line))
    reach = 3 * line[0].size
    is_near = any(table.top - reach < line[0].height < table.bottom + reach for table in tables)
    return num_values > 3 or (num_values > 1 and len(line) > 2 and is_near)


def _arranged(items: Sequence[Item], rules: Rules) -> Iterator[Block]:
    stack: list[_Region | Block] = [_Region(items)]
    while stack:
        part = stack.pop()
        if isinstance(part, Table):
            yield from map(with_signs_joined, parted_at_heads(part))
        elif not isinstance(part, _Region):
            yield part
        elif part.items:
            stack += reversed(_parts(part.items, rules))


def _parts(items: Sequence[Item], rules: Rules) -> list[_Region | Block]:
    """Takes one step in laying out a region."""
    lines = lines_of(phrases_among(items))
    runs = runs_of_rows(lines, rules)
    tabled = [lines[start:end] for start, end in runs]
    if sides := side_by_side(items, tabled, rules):
        return [*map(_Region, sides)]
    if tables := [item for item in items if isinstance(item, Table)]:
        return _around_table(min(tables, key=lambda table: table.top), items)
    for start, end in runs:
        above, run, below = (list(chain(*part)) for part in (lines[:start], lines[start:end], lines[end:]))
        if (above or below) and (sides := side_by_side(run, tabled, rules)):
            return [*map(_Region, [[*above, *sides[0]], *sides[1:-1], [*sides[-1], *below]])]
        if is_table(lines[start:end]):
            return [_Region(above), unruled_table(lines[start:end], rules), _Region(below)]
    return [lines]


def _around_table(table: Table, items: Sequence[Item]) -> list[_Region | Block]:
    above, left, right, below = [], [], [], []
    for item in items:
        if item is table:
            continue
        height = min((item.top + item.bottom) / 2, item.top + 20)
        if height < table.top:
            above.append(item)
        elif height > table.bottom:
            below.append(item)
        elif item.left < table.left:
            left.append(item)
        else:
            right.append(item)
    return [_Region(above), _Region(left), table, _Region(right), _Region(below)]
