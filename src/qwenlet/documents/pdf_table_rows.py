"""Joins the lines of a PDF's table into rows, since a cell may wrap."""

import statistics
from collections import Counter
from itertools import accumulate, chain, pairwise

from qwenlet.documents.pdf_columns import is_value, is_wording
from qwenlet.documents.pdf_tables import MOST_HEAD_LINES, Entry, Row, reads_on

MOST_LINES_SIDE_BY_SIDE = 3  # in a row with no value; more are a table that is drawn column by column
NEARER = 0.85  # the share of the step between rows under which two lines are of one cell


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
    """Joins the lines of cells that wrap. The order of drawing decides where it can, and else the gaps do."""
    groups = _drawn_together(lines)
    if all(len(group) <= 1 for group in groups) or any(map(_has_several_rows, groups)):
        return _rows_by_gaps(lines)
    places = {entry: place for place, entry in enumerate(chain(*lines))}
    return [sorted(row, key=places.__getitem__) for row in _rows_of_parts(list(map(_in_drawing_order, groups)))]


def _drawn_together(lines: list[Row]) -> list[list[Row]]:
    """Parts lines wherever all above are drawn before all below."""
    orders = [[entry.phrase.order for entry in line] for line in lines]
    latest = accumulate(map(max, orders), max)
    earliest = list(accumulate(map(min, reversed(orders)), min))[::-1]
    cuts = [index for index, (last, first) in enumerate(zip(latest, earliest[1:]), 1) if last < first]
    return [lines[start:end] for start, end in pairwise([0, *cuts, len(lines)])]


def _has_several_rows(group: list[Row]) -> bool:
    """Whether lines hold several records, or are not drawn cell by cell from the left."""
    if len(group) == 1:
        return False
    drawn = _in_drawing_order(group)
    if any(after.first < before.first for before, after in pairwise(drawn)):
        return True
    if any(is_value(entry.phrase) for entry in drawn if entry.first):
        return _holds_records(group)
    are_alike = len({tuple(entry.first for entry in line) for line in group}) == 1
    return are_alike or sum(len(line) > 1 for line in group) > MOST_LINES_SIDE_BY_SIDE


def _in_drawing_order(lines: list[Row]) -> Row:
    return sorted((entry for line in lines for entry in line), key=lambda entry: entry.phrase.order)


def _rows_of_parts(parts: list[Row]) -> list[Row]:
    """Each part is a row in the order of drawing, or a line of a first or last cell, which is drawn on its own."""
    steps = [_top(after) - _bottom(before) for before, after in pairwise(parts)]
    row_steps = [step for step, pair in zip(steps, pairwise(parts)) if not any(map(_is_one_cell, pair))]
    row_step = min(row_steps, default=0)
    is_centred = any(part[0].phrase.baseline - part[-1].phrase.baseline > part[0].phrase.size / 4 for part in parts)
    rows = parts[:1]
    for part, step in zip(parts[1:], steps):
        last, first = rows[-1][-1], part[0]
        goes_on = _may_go_on(last, first) and (_is_one_cell(rows[-1]) or _is_one_cell(part))
        hangs_down = is_centred and _bottom(part) > part[-1].phrase.bottom
        is_near = step < NEARER * row_step or reads_on(first.phrase)
        if goes_on and (is_near or hangs_down or (last.first > 0 and _is_one_cell(part))):
            rows[-1] += part
        else:
            rows.append(part)
    return rows


def _top(row: Row) -> float:
    return min(entry.phrase.baseline for entry in row)


def _bottom(row: Row) -> float:
    return max(entry.phrase.baseline for entry in row)


def _is_one_cell(row: Row) -> bool:
    return len({entry.first for entry in row}) == 1


def _may_go_on(above: Entry, below: Entry) -> bool:
    """Whether two phrases may be the lines of one cell."""
    one, other = above.phrase, below.phrase
    is_close = above.first == below.first and other.baseline - one.baseline < 1.7 * other.size
    return (
        is_close
        and one.is_bold == other.is_bold
        and not (one.text.endswith(":") or (is_value(one) and is_value(other)))
    )


def _rows_by_gaps(lines: list[Row]) -> list[Row]:
    steps = [below[0].phrase.baseline - above[0].phrase.baseline for above, below in pairwise(lines)]
    begin_rows = [len(line) > 1 and line[0].first == 0 for line in lines]
    steps_to_rows = [step for step, begins in zip(steps, begin_rows[1:]) if begins]
    steps_between_rows = [step for step, pair in zip(steps, pairwise(begin_rows)) if all(pair)]
    row_step = statistics.median(steps_to_rows or [0])
    least_row_step = min(steps_between_rows, default=0)
    entries = [entry for line in lines for entry in line]
    balance = Counter(entry.first for entry in entries if entry.phrase.is_number)
    balance.subtract(entry.first for entry in entries if is_wording(entry.phrase))
    worded = {column for column, count in balance.items() if count < 0}
    rows = [list(line) for line in lines[:1]]
    for index, (line, step) in enumerate(zip(lines[1:], steps), 1):
        is_nearer_next = index < len(steps) and steps[index] < 0.8 * step
        ends_label = _is_one_cell(rows[-1]) and _may_go_on(rows[-1][-1], line[0]) and step < NEARER * least_row_step
        if (ends_label or _is_same_row(rows[-1], line, step, row_step, worded)) and not is_nearer_next:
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
        return is_begun and (is_label_alone or (0 not in filled and filled <= own and step < NEARER * row_step))
    if not has_label:
        may_wrap = (
            len(own) == 1 or bool(row_values) or step < NEARER * row_step or any(reads_on(e.phrase) for e in line)
        )
        return may_wrap and own <= filled and all(entry.first == entry.last for entry in line)
    return step < NEARER * row_step or (all(reads_on(entry.phrase) for entry in line) and not reads_on(row[0].phrase))
