"""Finds the lines of a PDF page that keep to the same columns, and so are a table without upright rules."""

from itertools import pairwise

from qwenlet.documents.pdf_columns import (
    Column,
    are_aligned,
    columns_apart,
    columns_of,
    columns_under,
    is_record,
    is_value,
    is_wording,
)
from qwenlet.documents.pdf_phrases import MARKER, Line, Phrase, are_drawn_together
from qwenlet.documents.pdf_rules import Rules
from qwenlet.documents.pdf_tables import MOST_HEAD_LINES, is_bold

# Lengths are in ems.
ROW_GAP = 2.2  # the most between the lines of a table
ALIGNED_ROW_GAP = 4.5  # the same, for a line that keeps to its columns exactly
HEAD_GAP = 1.1  # the most between the lines of a head
WRAP_GAP = 0.45  # the most between the lines of a cell
MOST_LONE_LINES = 12  # of one phrase each, that may follow each other in a table


def runs_of_rows(lines: list[Line], rules: Rules) -> list[tuple[int, int]]:
    """The ranges of lines that may be tables, the likeliest first. Each grows from its fullest row."""
    runs = []
    tried: set[int] = set()
    seeds = [index for index, line in enumerate(lines) if len(line) > 1]
    for seed in sorted(seeds, key=lambda index: (not is_record(lines[index]), -len(lines[index]))):
        if seed not in tried:
            start, end = _table_around(seed, lines, rules)
            tried.update(range(start, end))
            if end - start > 1:
                runs.append((start, end))
    return runs


def _table_around(seed: int, lines: list[Line], rules: Rules) -> tuple[int, int]:
    """The range of the lines that keep to the columns of one, with their head."""
    columns = columns_apart(lines[seed])
    last = _last_row(seed, 1, lines, columns)
    first = _last_row(seed, -1, lines, columns)
    last_row = [*lines[max(last - 1, 0)], *lines[last]]  # a cell may begin above its values
    while last + 1 < len(lines) and _wraps(lines[last], lines[last + 1], last_row, columns, rules):
        last += 1
    return _first_head_line(first, last, lines, columns, rules), last + 1


def _gap(one: Line, other: Line) -> float:
    """The white space between two lines, in ems."""
    above, below = sorted((one[0], other[0]), key=lambda phrase: phrase.top)
    return (below.top - above.bottom) / max(above.size, below.size)


def _last_row(seed: int, step: int, lines: list[Line], columns: list[Column]) -> int:
    """Goes up or down for as long as lines keep to the columns, and widens those."""
    last = seed
    size = lines[seed][0].size
    numeric = {column for column in columns[1:] if is_value(column.phrases[0])}
    usual_gap = ROW_GAP
    last_gap = 0.0
    for index in range(seed + step, len(lines) if step > 0 else -1, step):
        line = lines[index]
        gap = _gap(line, lines[index - step])
        spans = [columns_under(phrase, columns) for phrase in line]
        is_aligned = len(line) > 1 and all(_is_aligned(p, columns[s[0]]) if s else False for p, s in zip(line, spans))
        if gap > max(ALIGNED_ROW_GAP if is_aligned and is_record(line) else ROW_GAP, last_gap + 0.6):
            break
        if len(line) == 1 and not (is_value(line[0]) and _is_aligned_value(line[0], spans[0], columns)):
            crosses = len(spans[0]) > 1 and spans[0][-1] == len(columns) - 1 and spans[0][0] == 0
            if crosses or line[0].size > 1.25 * size or abs(index - last) > MOST_LONE_LINES:
                break
            continue
        if _is_head(line, spans, columns, numeric):
            stands_apart = gap >= WRAP_GAP and (gap > usual_gap + 0.4 or abs(index - last) > 1)
            if step < 0 or stands_apart or is_bold(line) or _names_each_column(lines[index : index + 2], columns):
                break
        is_new_head = step > 0 and index - last > 1 and not numeric and is_bold(line)
        if is_new_head or not _fits(line, spans, columns):
            break
        for phrase, span in zip(reversed(line), reversed(spans)):
            if len(span) == 1 and sum(other == span for other in spans) == 1:
                columns[span[0]].add(phrase)
        columns += columns_apart([phrase for phrase, span in zip(line, spans) if not span])
        columns.sort(key=lambda column: column.left)
        usual_gap = min(usual_gap, max(gap, 0))
        last_gap = min(gap, ALIGNED_ROW_GAP)
        last = index
    return last


def _is_aligned_value(phrase: Phrase, span: list[int], columns: list[Column]) -> bool:
    return len(span) == 1 and span[0] > 0 and _is_aligned(phrase, columns[span[0]])


def _is_aligned(phrase: Phrase, column: Column) -> bool:
    return any(are_aligned(phrase, other) for other in column.phrases[-8:])


def _is_head(line: Line, spans: list[list[int]], columns: list[Column], numeric: set[Column]) -> bool:
    """Whether a line has words or years where the others have values."""
    if not numeric or is_record(line):
        return False
    labels = [span for phrase, span in zip(line, spans) if is_wording(phrase) or phrase.is_number]
    labelled = {columns[index] for span in labels for index in span}
    return len(labelled & numeric) >= len(numeric) / 2 or not all(spans[1:])


def _names_each_column(lines: list[Line], columns: list[Column]) -> bool:
    """Whether the first of two lines has a name for each column, and the second has values."""
    names = {phrase.text for phrase in lines[0] if is_wording(phrase) and phrase.text[0].isupper()}
    return len(names) >= max(len(columns), 3) and any(map(is_record, lines[1:]))


def _fits(line: Line, spans: list[list[int]], columns: list[Column]) -> bool:
    """Whether a line's phrases stand in the columns, and few of them across two."""
    num_across = sum(len(span) > 1 for span in spans)
    num_within = sum(len(span) == 1 for span in spans)
    num_crowded = len([span for span in spans if span]) - len({span[0] for span in spans if span})
    ends_aligned = is_value(line[-1]) and _is_aligned_value(line[-1], spans[-1], columns)
    if ends_aligned and num_across <= 1 and not num_crowded:  # a total, or a long label
        return True
    return num_within >= len(line) / 2 and num_across + num_crowded <= num_within / 3


def _wraps(above: Line, line: Line, last_row: Line, columns: list[Column], rules: Rules) -> bool:
    """Whether a line under a table's last row is the rest of a cell."""
    if len(line) > 1 or _gap(above, line) > WRAP_GAP:
        return False
    if rules.level_between(above[0].height, line[0].height, line[0].left, line[0].right):
        return False
    if _is_drawn_amid(line, [*above, *last_row]):
        return True
    span = columns_under(line[0], columns)
    return len(span) == 1 and (span[0] > 0 or line[0].text[0].islower())


def _is_drawn_amid(line: Line, row: Line) -> bool:
    """Whether a line is drawn between some phrases of a row, as the further lines of its cells are."""
    return are_drawn_together(row, line) and are_drawn_together(line, row)


def _first_head_line(first: int, last: int, lines: list[Line], columns: list[Column], rules: Rules) -> int:
    """Goes up from a table's first row, past the labels of its first section, to the top of its head."""
    left = columns[0].left
    right = columns[-1].right
    has_head = not is_record(lines[first])
    first_row = lines[first]
    while first > 0 and not has_head and len(lines[first - 1]) == 1 and _is_drawn_amid(lines[first - 1], first_row):
        first -= 1
    top = first
    is_far = False
    row_gap = max([ROW_GAP, *(_gap(lines[first], line) + 0.6 for line in lines[first + 1 : last + 1][:1])])
    for index in range(first - 1, max(first - 2 * MOST_HEAD_LINES, -1), -1):
        line = lines[index]
        gap = _gap(line, lines[index + 1])
        is_ruled = any(
            rule.start < columns[0].right
            for rule in rules.level_between(line[0].height, lines[index + 1][0].height, left, right)
        )
        is_far |= not has_head and gap > row_gap + is_ruled
        if gap > (HEAD_GAP if has_head else ALIGNED_ROW_GAP + 0.6) or line[0].size > 1.35 * lines[first][0].size:
            break
        if len(line) == 1 and line[0].left < columns[0].right:
            is_stub = line[0].right < columns[1].left
            if has_head and is_stub and gap < 0.3 and not is_ruled and _is_close_under(index, lines):
                continue
            if has_head or line[0].right > columns[-1].left:
                break
            continue
        is_outside = line[-1].right < columns[1].left - 4 * line[0].size or line[0].left > right
        is_caption = has_head and is_ruled and not _is_ruled_above(line, left, right, rules)
        if _has_labels(line) or is_outside or is_caption:
            break
        if is_record(line) and (has_head or not is_bold(line)):
            break
        if len(line) == 1 and not has_head and not is_ruled and len(columns_under(line[0], columns)) != 1:
            continue
        top = index
        has_head |= len(line) > 1
    if not has_head or (is_far and max(map(len, lines[top:first]), default=0) < max(3, 0.75 * len(columns))):
        overlaps_line_above = first > 0 and _gap(lines[first - 1], lines[first]) < -0.2  # a cell of the first row
        return first - 1 if overlaps_line_above else first
    return top


def _has_labels(line: Line) -> bool:
    """Whether a line has a label with its value, such as Date: 3 May."""
    is_first_a_label = line[0].text.endswith(":") and not line[-1].text.endswith(":")
    return is_first_a_label or any(":" in phrase.text.rstrip(":") for phrase in line)


def _is_ruled_above(line: Line, left: float, right: float, rules: Rules) -> bool:
    """Whether a line over a table's top rule has another rule over it, and so is still a part of the head."""
    return bool(rules.level_between(line[0].top - 2 * line[0].size, line[0].height, left, right))


def _is_close_under(index: int, lines: list[Line]) -> bool:
    return index > 0 and _gap(lines[index - 1], lines[index]) < 0.3


def is_table(lines: list[Line]) -> bool:
    """Whether lines with gaps in the same places are a table, and not a list or chance."""
    rows = [line for line in lines if len(line) > 1]
    if len(rows) < 2:
        return False
    if all(len(line) == 2 and MARKER.fullmatch(line[0].text) and not line[1].is_number for line in rows):
        return False
    if any(map(is_record, rows)):
        return True
    if max(b.left - a.right for line in rows for a, b in pairwise(line)) < 1.2 * rows[0][0].size:
        return False  # two spaces after a full stop
    columns = columns_of(rows)
    num_aligned = sum(
        _is_aligned(phrase, Column(0, 0, column.phrases[:index]))
        for column in columns[1:]
        for index, phrase in enumerate(column.phrases)
    )
    return num_aligned >= (len(rows) - 1) / 2 and len(rows) >= len(lines) / 5
