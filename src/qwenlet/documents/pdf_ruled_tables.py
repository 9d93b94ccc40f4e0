"""The tables of a PDF page that have upright rules."""

from bisect import bisect
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

from qwenlet.documents.pdf_columns import Column, columns_of, is_record, is_value, is_wording
from qwenlet.documents.pdf_phrases import Line, Phrase, lines_of
from qwenlet.documents.pdf_rules import Grid, Rules, find_grids
from qwenlet.documents.pdf_side_by_side import is_prose
from qwenlet.documents.pdf_signs import LEADING_SIGN
from qwenlet.documents.pdf_table_rows import rows_of_bands
from qwenlet.documents.pdf_tables import (
    Cell,
    Entry,
    Row,
    Table,
    can_head,
    entries_of,
    reads_on,
    table_of_rows,
    widened_heads,
)

LEAST_FILLED = 0.15  # of a grid's cells; an emptier one is a chart's


def find_ruled_tables(phrases: list[Phrase], sideways: list[Phrase], rules: Rules) -> tuple[list[Table], list[Phrase]]:
    """The tables that have upright rules, and the phrases that are in none."""
    tables: dict[Table, list[Phrase]] = {}
    rest = phrases + sideways
    for grid in find_grids(rules):
        inside = _within(grid, rest)
        if len(inside) < 4 or len(set(inside).intersection(sideways)) > len(inside) / 2:
            continue
        table = _ruled_table(grid, inside)
        if table and not table.num_head_rows and (head := _line_over(grid, rest)):
            headed = replace(grid, ys=[min(phrase.top for phrase in head), *grid.ys])
            walls = [rule._replace(start=min(rule.start, headed.ys[0])) for rule in grid.rules.upright]
            inside = _within(headed, rest)
            table = _ruled_table(replace(headed, rules=Rules(grid.rules.level, walls)), inside)
        if table and not _is_frame(table):
            tables[table] = inside
            taken = set(inside)
            rest = [phrase for phrase in rest if phrase not in taken]
    parts = [table for table in tables if _is_part_of_more(table, rest)]
    return [table for table in tables if table not in parts], rest + [p for table in parts for p in tables[table]]


def _ruled_table(grid: Grid, phrases: list[Phrase]) -> Table | None:
    """The table of the phrases in a grid, or None if the grid is a frame, a chart or only a part of a table."""
    columns = _ruled_columns(grid, phrases)
    bands: list[dict[Phrase, list[Entry]]] = [{} for _ in grid.ys[1:]]
    merged: list[tuple[range, Row]] = []
    for (left, right, top, bottom), cell in _ruled_cells(grid, phrases).items():
        entries = _entries_of_cell(cell, left, right, columns)
        spanned = range(bisect(grid.ys, top + 1) - 1, bisect(grid.ys, bottom - 1))
        if len(spanned) > 1 and _is_one_text(cell, grid.ys):
            merged.append((spanned, entries))
            continue
        for entry in entries:
            bands[bisect(grid.ys, entry.phrase.height) - 1].setdefault(entry.phrase, []).append(entry)
    lined = [[[entry for phrase in line for entry in band[phrase]] for line in lines_of(band)] for band in bands]
    rows_by_band = rows_of_bands(lined, least_bands=4, has_head=True)
    for spanned, _ in merged:
        if not any(rows_by_band[band] for band in spanned):
            rows_by_band[spanned[0]].append([])
    has_shared_value = False
    for spanned, entries in merged:
        rows = [row for band in spanned for row in rows_by_band[band]]
        is_amount = entries[0].first > 0 and all(is_value(entry.phrase) for entry in entries)
        has_shared_value |= is_amount and len(rows) > 1  # it is given once, lest it be summed twice
        for row in rows[:1] if is_amount else rows:
            row += entries
    rows = [sorted(row, key=lambda entry: entry.first) for rows in rows_by_band for row in rows]
    if sum(len({entry.first for entry in row}) > 1 for row in rows) < 2:
        return None
    first, second = ([entry.phrase for entry in row] for row in rows[:2])
    if len(columns) >= len(grid.xs) and len(lines_of(first)) == 1 and not (is_record(first) or is_record(second)):
        rows[0] = widened_heads(rows[0], columns, grid.rules, lines_of(second))  # no rules say how far they reach
    rows[:1] = _with_spans_above(rows[0])
    table = table_of_rows(rows, columns, _count_head_rows(rows))
    if sum(bool(cell) for row in table.rows for cell in row) < LEAST_FILLED * len(rows) * len(table.columns):
        return None
    table.is_unsure |= has_shared_value
    table.left, table.right, table.top, table.bottom = grid.xs[0], grid.xs[-1], grid.ys[0], grid.ys[-1]
    return table


def _within(grid: Grid, phrases: list[Phrase]) -> list[Phrase]:
    return [p for p in phrases if grid.ys[0] < p.height < grid.ys[-1] and grid.xs[0] < p.middle < grid.xs[-1]]


def _line_over(grid: Grid, phrases: list[Phrase]) -> Line | None:
    """A head that stands on a grid, outside of its rules."""
    over = [p for p in phrases if 0 < grid.ys[0] - p.height < 1.8 * p.size and grid.xs[0] < p.middle < grid.xs[-1]]
    line = lines_of(over)[-1] if over else []
    return line if len(line) >= max(2, (len(grid.xs) - 1) * 0.6) and not is_record(line) else None


def _is_part_of_more(table: Table, others: list[Phrase]) -> bool:
    """Whether the rules hold only a table's head, a few of its rows, or its values without their labels."""
    beside = [phrase for phrase in others if table.left < phrase.middle < table.right]
    below = lines_of(phrase for phrase in beside if 0 < phrase.height - table.bottom < 8 * phrase.size)
    above = lines_of(phrase for phrase in beside if 0 < table.top - phrase.height < 5 * phrase.size)
    if not any(is_value(phrase) for column in table.columns for phrase in column.phrases):
        return len(table.rows) <= 3 and sum(map(is_record, below)) > 1
    if len(table.rows) <= 5 and sum(sum(map(is_value, line)) > 1 for line in above + below) > 1:
        return True
    if not all(column.is_numeric for column in table.columns):
        return False
    values = table.columns[0].phrases
    labels = [p for p in others if p.right < table.left and len(p.text) < 60 and table.top < p.height < table.bottom]
    return sum(any(abs(label.baseline - value.baseline) < 1 for label in labels) for value in values) > 0.8 * len(
        values
    )


def _is_frame(table: Table) -> bool:
    """Whether the rules only frame columns of prose."""
    return (
        len(table.columns) <= 3
        and sum(len(c.phrases) > 15 and is_prose(c.phrases) for c in table.columns) > 1
        and (not any(column.is_numeric for column in table.columns) and table.num_head_rows == 0)
    )


def _with_spans_above(row: Row) -> list[Row]:
    """Gives the heads that span others a row of their own."""
    narrow = {entry.first for entry in row if entry.first == entry.last}
    spans = [entry for entry in row if entry.first < entry.last and narrow & {entry.first, entry.last}]
    return [spans, [entry for entry in row if entry not in spans]] if spans else [row]


def _count_head_rows(rows: list[Row]) -> int:
    lines = [[entry.phrase for entry in row] for row in rows]
    if not can_head(lines[0], lines[1]):
        return 0
    count = 1
    while count < min(len(rows) - 1, 4) and any(entry.first < entry.last for entry in rows[count - 1]):
        if len(lines[count]) == 1 or (is_record(lines[count]) and not set(lines[count]) & set(lines[0])):
            break
        count += 1
    return count


def _ruled_columns(grid: Grid, phrases: list[Phrase]) -> list[Column]:
    """The columns between rules. One that holds several columns of numbers is parted."""
    columns = []
    for left, right in pairwise(grid.xs):
        lines = lines_of(phrase for phrase in phrases if left - 1 < phrase.left and phrase.right < right + 1)
        records = [line for line in lines if is_record(line)]
        is_parted = len(records) > 1 and sum(len(line) > 1 for line in lines) >= len(lines) / 3
        are_signed = all(len(line) == 2 and LEADING_SIGN.fullmatch(line[0].text) for line in records)
        is_parted = is_parted and not (are_signed and len(lines[0]) == 1)
        inner = columns_of(records) if is_parted else [Column(left, right)]
        inner[0].left = left
        inner[-1].right = right
        columns += inner
    return columns


def _ruled_cells(grid: Grid, phrases: list[Phrase]) -> dict[tuple[float, float, float, float], Cell]:
    """Groups phrases by the nearest rules to their left and right, and above and below them."""
    floors = [grid.rules.floors((left + right) / 2) for left, right in pairwise(grid.xs)]
    cells = defaultdict(list)
    for line in lines_of(phrases):
        walls = grid.rules.walls(line[0].height)
        for phrase in line:
            own_walls = walls if abs(phrase.height - line[0].height) < 2 else grid.rules.walls(phrase.height)
            across = _around(phrase.middle, own_walls, grid.xs)
            down = _around(phrase.height, floors[bisect(grid.xs, phrase.middle) - 1], grid.ys)
            cells[*across, *down].append(phrase)
    for cell in cells.values():
        if any(phrase.bottom - phrase.top > 1.01 * phrase.size for phrase in cell):  # sideways
            cell.sort(key=lambda phrase: phrase.words[0].baseline)
    return cells


def _around(place: float, rules: list[float], edges: list[float]) -> tuple[float, float]:
    index = bisect(rules, place)
    return max([edges[0], *rules[:index][-1:]]), min([edges[-1], *rules[index : index + 1]])


def _entries_of_cell(cell: Cell, left: float, right: float, columns: list[Column]) -> Row:
    inside = [index for index, column in enumerate(columns) if left < (column.left + column.right) / 2 < right]
    if len(inside) == 1:
        return [Entry(phrase, inside[0], inside[0]) for phrase in cell]
    if inside and len(lines_of(cell)) == len(cell) and sum(map(is_value, cell)) <= 1 and len(cell) <= 4:
        return [Entry(phrase, inside[0], inside[-1]) for phrase in cell]
    lines = lines_of(cell)
    if inside and len(lines) > 1 and len(lines[0]) == 1 and not any(map(is_record, lines)):
        (top,) = lines[0]
        if abs(top.middle - (left + right) / 2) < top.size:  # centred over the heads below it
            return [Entry(top, inside[0], inside[-1]), *_entries_of_cell(cell[1:], left, right, columns)]
    own = [columns[index] for index in inside] or columns
    offset = inside[0] if inside else 0
    entries = [entry for phrase in cell for entry in entries_of(phrase, own, phrase in lines[-1] and len(cell) < 12)]
    return [Entry(phrase, first + offset, last + offset) for phrase, first, last in entries]


def _is_one_text(cell: Cell, ys: list[float]) -> bool:
    """Whether a cell that spans bands is one merged cell, and not a column whose rows have no rules."""
    if len({bisect(ys, phrase.height) for phrase in cell}) == 1:
        return True
    if sum(map(is_value, cell)) > 1 or len(lines_of(cell)) < len(cell):
        return False
    if any(phrase.top + 1 < y < phrase.bottom - 1 for phrase in cell for y in ys):
        return True
    return all(
        reads_on(below) or (below.top - above.bottom < 0.3 * below.size and is_wording(above) and len(cell) <= 3)
        for above, below in pairwise(cell)
    )
