"""Joins the lines of a PDF's table into rows, since a cell may wrap."""

import statistics
from collections import Counter
from itertools import pairwise

from qwenlet.documents.pdf_columns import is_value, is_wording
from qwenlet.documents.pdf_tables import MOST_HEAD_LINES, Row, reads_on


def rows_of_bands(bands: list[list[Row]], least_bands: int, has_head: bool = False) -> list[list[Row]]:
    """The rows of each band of lines between rules. Where each row has its rule, a band is one row."""
    filled = [band for band in bands if band]
    crowded = [band for band in filled if _holds_records(band)]
    is_ruled_throughout = len(filled) >= least_bands and len(crowded) < len(filled) / 3
    has_values = any(is_value(entry.phrase) for band in filled for line in band for entry in line)
    rows = []
    for band in bands:
        is_short = len(band) <= 3 or (not has_values and len(filled) > 2)
        is_head = has_head and bool(band) and band is filled[0] and len(filled) > 1 and len(band) <= MOST_HEAD_LINES
        if band and (is_ruled_throughout or is_head or (has_head and is_short)) and not _holds_records(band):
            rows.append([[entry for line in band for entry in line]])
        else:
            rows.append(_rows_of_lines(band))
    return rows


def _holds_records(band: list[Row]) -> bool:
    """Whether a band is several rows, and not one whose cells have several lines."""
    values = [[entry for entry in line if entry.first and is_value(entry.phrase)] for line in band]
    records = [(line, own) for line, own in zip(band, values) if len(line) > 1 and own]
    records = [(line, own) for line, own in records if not all(entry.phrase.text[0] in "([" for entry in own)]
    repeats = Counter(entry.first for _, own in records for entry in own)
    num_repeated = sum(count > 1 for count in repeats.values())
    are_labelled = len({line[0].first for line, _ in records}) == 1
    return len(records) > 2 or (len(records) == 2 and (are_labelled or num_repeated > 1))


def _rows_of_lines(lines: list[Row]) -> list[Row]:
    """Joins the lines of cells that wrap."""
    steps = [below[0].phrase.baseline - above[0].phrase.baseline for above, below in pairwise(lines)]
    steps_to_rows = [step for step, line in zip(steps, lines[1:]) if len(line) > 1 and line[0].first == 0]
    row_step = statistics.median(steps_to_rows) if steps_to_rows else 0
    entries = [entry for line in lines for entry in line]
    balance = Counter(entry.first for entry in entries if entry.phrase.is_number)
    balance.subtract(entry.first for entry in entries if is_wording(entry.phrase))
    worded = {column for column, count in balance.items() if count < 0}
    rows = [list(line) for line in lines[:1]]
    for index, (line, step) in enumerate(zip(lines[1:], steps), 1):
        is_nearer_next = index < len(steps) and steps[index] < 0.8 * step
        if _is_same_row(rows[-1], line, step, row_step, worded) and not is_nearer_next:
            rows[-1] += line
        else:
            rows.append(list(line))
    return rows


def _is_same_row(row: Row, line: Row, step: float, row_step: float, worded: set[int]) -> bool:
    """`step` is how far a line is below the last, `row_step` the same for most rows, and `worded` has columns."""
    size = line[0].phrase.size
    filled = {entry.first for entry in row}
    own = {entry.first for entry in line}
    row_values = {entry.first for entry in row if entry.phrase.is_number} - worded
    values = {entry.first for entry in line if entry.phrase.is_number} - worded
    has_label = 0 in own
    if step > (1.7 if has_label or values else 2.2) * size or row_values & own:
        return False
    if step < 0.8 * size:  # a cell that is centred beside one of more lines
        return True
    if values:
        is_begun = not row_values and not (filled & values) and not row[-1].phrase.text.endswith(":")
        is_label_alone = filled == {0} and (not has_label or reads_on(line[0].phrase))
        return is_begun and (is_label_alone or (0 not in filled and filled <= own and step < 0.85 * row_step))
    if not has_label:
        may_wrap = len(own) == 1 or bool(row_values) or step < 0.85 * row_step or any(reads_on(e.phrase) for e in line)
        return may_wrap and own <= filled and all(entry.first == entry.last for entry in line)
    return step < 0.85 * row_step or (all(reads_on(entry.phrase) for entry in line) and not reads_on(row[0].phrase))
