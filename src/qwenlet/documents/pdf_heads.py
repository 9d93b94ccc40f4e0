"""Gives a table that goes on from the page before its head and its empty columns."""

from dataclasses import dataclass
from itertools import pairwise

from qwenlet.documents.pdf_columns import Column, is_record
from qwenlet.documents.pdf_layout import Block
from qwenlet.documents.pdf_phrases import Phrase
from qwenlet.documents.pdf_tables import Cell, Table, table_of_line

MOST_MARGIN_LINES = 8  # of a running head or foot, between the parts of a table


@dataclass(frozen=True)
class TableHead:
    """The head of a page's last table, and where its columns are."""

    rows: list[list[Cell]]
    columns: list[Column]


def _outer_tables(blocks: list[Block]) -> list[int]:
    """The indices of the tables that have little before them. A running head or foot may itself be a small table."""
    found = []
    num_lines = 0
    for index, block in enumerate(blocks):
        if isinstance(block, Table):
            found.append(index)
        num_lines += len(block.rows if isinstance(block, Table) else block)
        if num_lines > MOST_MARGIN_LINES:
            break
    return found


def last_tables(blocks: list[Block]) -> list[Table]:
    """The tables that may go on over the page, from the last."""
    backwards = blocks[::-1]
    return [table for index in _outer_tables(backwards) if isinstance(table := backwards[index], Table)]


def head_of(table: Table) -> TableHead | None:
    rows = table.carried_head or table.rows[: table.num_head_rows]
    return TableHead(rows, table.columns) if rows else None


def may_go_on(blocks: list[Block]) -> bool:
    """Whether a page begins with rows that have no head of their own."""
    if any(_lacks_head(table) for index in _outer_tables(blocks) if isinstance(table := blocks[index], Table)):
        return True
    return bool(blocks) and not isinstance(blocks[0], Table) and any(map(_is_lone_row, blocks[0][:MOST_MARGIN_LINES]))


def goes_through(blocks: list[Block]) -> bool:
    """Whether a table may both come from the page before and go on to the next."""
    first = [blocks[index] for index in _outer_tables(blocks)]
    return any(_lacks_head(table) and table in first for table in last_tables(blocks))


def _is_lone_row(line: list[Phrase]) -> bool:
    return len(line) > 2 and is_record(line)


def _lacks_head(table: Table) -> bool:
    """In a table of words, only its style tells a head from a row."""
    if not table.num_head_rows:
        return True
    is_bold = any(phrase.is_bold for cell in table.rows[0] for phrase in cell)
    return not is_bold and not any(column.is_numeric for column in table.columns[1:])


def with_head(blocks: list[Block], heads: list[TableHead]) -> list[Block]:
    """Puts a head from the page before on the first rows that fit it."""
    for head in heads:
        for index in _outer_tables(blocks):
            table = blocks[index]
            if isinstance(table, Table) and _lacks_head(table) and _carry(head, table):
                return blocks
        lines = blocks[0] if not isinstance(blocks[0], Table) else []
        for index, line in enumerate(lines[:MOST_MARGIN_LINES]):
            if _is_lone_row(line) and _carry(head, table := table_of_line(line)):
                return [block for block in (lines[:index], table, lines[index + 1 :], *blocks[1:]) if block]
    return blocks


def _carry(head: TableHead, table: Table) -> bool:
    """Moves a table's cells under a head, if they fit it."""
    if table.num_head_rows and not _is_row_under(head, table):
        return False
    places = _places(table.columns, head.columns, 0)
    if not places and len(table.columns) == len(head.columns):  # facing pages may have different margins
        places = _places(table.columns, head.columns, head.columns[0].left - table.columns[0].left)
    if not places:
        return False
    indices = [[index for index, own in enumerate(places) if own == place] for place in range(len(head.columns))]
    table.rows = [[[phrase for index in under for phrase in row[index]] for under in indices] for row in table.rows]
    own = [table.columns[under[0]] if under else None for under in indices]
    table.columns = [new if new and new.phrases else old for new, old in zip(own, head.columns)]
    table.carried_head = head.rows
    table.num_head_rows = 0
    return True


def _is_row_under(head: TableHead, table: Table) -> bool:
    """Whether what passed for the head of a table of words is a row: it is not the head again, and has its columns."""
    first = [phrase.text for cell in table.rows[0] for phrase in cell]
    if first == [phrase.text for cell in head.rows[0] for phrase in cell] or len(table.columns) != len(head.columns):
        return False
    return all(abs(new.left - old.left) < 2 for new, old in zip(table.columns, head.columns))


def _places(columns: list[Column], known: list[Column], shift: float) -> list[int] | None:
    """The known column that each column stands under, or None if they are another table's."""
    places = []
    for column in columns:
        left = column.left + shift
        right = column.right + shift
        overlaps = [min(right, other.right) - max(left, other.left) for other in known]
        place = overlaps.index(max(overlaps))
        if overlaps[place] <= 0:  # numbers at the right of a column, under a head at its left
            place = max(sum(other.left < left for other in known) - 1, 0)
            if known[place].phrases and place not in places:
                return None
        if column.is_numeric and sum(overlap > 2 for overlap in overlaps) > 1:
            return None
        if column.phrases and known[place].phrases and column.is_numeric != known[place].is_numeric:
            return None
        places.append(place)
    for (one, place), (other, next_place) in pairwise(zip(columns, places)):
        if place > next_place or (place == next_place and not _are_parts_of_one(one, other)):
            return None
    return places if len(set(places)) >= len(known) / 2 else None


def _are_parts_of_one(one: Column, other: Column) -> bool:
    """Whether two columns of words have no line in common, as with items and the labels of their totals."""
    baselines = [{round(phrase.baseline) for phrase in column.phrases} for column in (one, other)]
    return not (one.is_numeric or other.is_numeric or set.intersection(*baselines))
