"""Makes a table of lines that no upright rules part, and works out its head."""

import re
from bisect import bisect
from itertools import pairwise

from qwenlet.documents.pdf_columns import Column, columns_of, columns_under, is_record
from qwenlet.documents.pdf_phrases import Line, Phrase, are_drawn_together, lines_of
from qwenlet.documents.pdf_rules import Rules
from qwenlet.documents.pdf_table_rows import rows_of_bands
from qwenlet.documents.pdf_tables import (
    MOST_HEAD_LINES,
    Cell,
    Entry,
    Row,
    Table,
    can_head,
    entries_of,
    is_bold,
    reads_on,
    table_of_rows,
    widened_heads,
)

GROUPED_AMOUNT = re.compile(r"\d \d{3}[.,]\d\d\b")


def unruled_table(lines: list[Line], rules: Rules) -> Table:
    """The table that some lines form, which may have level rules."""
    num_head_lines = _count_head_lines(lines, rules)
    head, body = lines[:num_head_lines], lines[num_head_lines:]
    for left, right in pairwise(head[-1] if head else ()):
        body = _parted_under(left, right, body)
    columns = _with_columns_of_head(columns_of(body, head[-1] if head else ()), head)
    head_rows = _head_rows(head, columns, rules)
    entries = [[entry for phrase in line for entry in entries_of(phrase, columns)] for line in body]
    bands = [[entries[0]]]
    for above, line in pairwise(entries):
        if _is_ruled_off([entry.phrase for entry in above], [entry.phrase for entry in line], rules):
            bands.append([])
        bands[-1].append(line)
    rows = head_rows + [row for rows in rows_of_bands(bands, least_bands=3) for row in rows]
    table = table_of_rows(rows, columns, len(head_rows))
    table.is_unsure |= any(_has_two_names(cell) for row in table.rows[: len(head_rows)] for cell in row)
    if len(head_rows) > 1:  # without rules in the head, how far each part of it reaches is a guess
        table.is_unsure |= not any(head[0][0].height < rule.at < head[-1][0].height for rule in rules.level)
    return table


def _has_two_names(head: Cell) -> bool:
    """Whether a head has phrases side by side, so that its column may be two."""
    return any(len(line) > 1 for line in lines_of(head))


def _parted_under(left: Phrase, right: Phrase, body: list[Line]) -> list[Line]:
    """Parts the cells under two heads where only a space is between them, as in `3 882` for a quantity and a code."""
    under = [phrase for line in body for phrase in line if left.left < phrase.right and phrase.left < right.left - 1]
    cuts = {phrase: cut for phrase in under if (cut := _word_at(phrase, right.left))}
    is_crossed = any(phrase.right > right.left and phrase not in cuts for phrase in under)
    are_amounts = all(GROUPED_AMOUNT.search(phrase.text) for phrase in cuts)
    if len(cuts) < max(2, 0.7 * len(under)) or is_crossed or are_amounts:
        return body

    def parts(phrase: Phrase) -> list[Phrase]:
        cut = cuts.get(phrase)
        return [Phrase.of(phrase.words[:cut]), Phrase.of(phrase.words[cut:])] if cut else [phrase]

    return [[part for phrase in line for part in parts(phrase)] for line in body]


def _word_at(phrase: Phrase, x: float) -> int:
    """The index of the word that begins at an x after a space, or 0."""
    starts = (index for index, word in enumerate(phrase.words) if word.follows_space and abs(word.left - x) < 0.6)
    return next(starts, 0)


def _is_ruled_off(above: Line, below: Line, rules: Rules) -> bool:
    """Whether a rule runs between two lines, along most of both."""
    left = min(above[0].left, below[0].left)
    right = max(above[-1].right, below[-1].right)
    return bool(rules.level_between(above[0].height, below[0].height, left, right))


def _count_head_lines(lines: list[Line], rules: Rules) -> int:
    """How many lines the head of a table without upright rules has."""
    if not can_head(lines[0], lines[1]):
        return 0
    left = min(line[0].left for line in lines)
    right = max(line[-1].right for line in lines)
    most = min(MOST_HEAD_LINES, len(lines) - 1)
    most = next((index for index in range(1, most) if is_record(lines[index])), most)
    if len(lines[0]) == 1 and are_drawn_together(lines[0], lines[most]):  # it is an upper line of the first row
        return 0
    if not are_drawn_together(lines[0], lines[most]):
        most = next((index for index in range(1, most) if are_drawn_together(lines[index], lines[most])), most)
    if all(len(line) == 1 and line[0].left < left + line[0].size for line in lines[:most]):  # labels, and no names
        return 0
    while most > 1 and lines[most][0].baseline - lines[most - 1][0].baseline < 0.8 * lines[most][0].size:
        most -= 1  # the first line of a cell beside the first values
    for count in range(1, most + 1):
        under = rules.level_between(lines[count - 1][0].height, lines[count][0].height, left, right)
        if any(rule.start < left + 2 * lines[0][0].size for rule in under) and any(len(n) > 1 for n in lines[:count]):
            return count
    stub_end = min(line[0].right for line in lines if len(line) > 1)
    has_values = any(map(is_record, lines))
    for count in range(1, most):
        line = lines[count]
        has_stub = any(above[0].left < stub_end for above in lines[:count])
        is_label = line[0].left < stub_end and (len(line) == 1 or (has_stub and not reads_on(line[0])))
        is_styled_alike = is_bold(line) == is_bold(lines[count - 1])
        is_styled_as_head = len(line) > 1 and is_bold(line) and not is_bold(lines[most])
        if len(lines[count - 1]) > 1 and (not has_values or (is_label and not is_styled_as_head)):
            return count
        if has_stub and not is_styled_alike and line[0].left < stub_end:
            return count
    return most


def _with_columns_of_head(columns: list[Column], head: list[Line]) -> list[Column]:
    """Widens the body's columns to their heads, and adds the columns that have a head and nothing under it."""
    headed: set[Column] = set()
    for line in reversed(head):
        taken = {columns[index] for phrase in line for index in columns_under(phrase, columns)}
        for phrase in reversed(line):
            under = [columns[index] for index in columns_under(phrase, columns)]
            if not under:
                place = bisect(columns, phrase.left, key=lambda column: column.left)
                beside = columns[max(place - 1, 0) : place + 1]
                if len(beside) == 2 and headed.issuperset(beside) and not taken.intersection(beside):
                    continue  # it stands over both
                under = [column for column in reversed(beside) if column not in taken | headed][:1]
                to_next = min((other.left - phrase.right for other in line if other.left > phrase.left), default=1e9)
                if under and phrase.left - under[0].right > to_next and line[0] is phrase and place == 1:
                    under = []  # the labels have no head
                if not under or (place == 0 and len(line) > len(columns)):
                    under = [Column(phrase.left, phrase.right)]
                    columns.insert(place, under[0])
                taken.update(under)
            elif len(under) == 1 and under[0].is_numeric:
                others = [other for other in line if other is not phrase and other.left > phrase.left]
                if any(other.left < under[0].right for other in others):
                    continue
            if len(under) == 1 and under[0] not in headed:
                under[0].add(phrase)
                headed.add(under[0])
    return columns


def _head_rows(head: list[Line], columns: list[Column], rules: Rules) -> list[Row]:
    """The lines of a head are one row, but for the phrases that stand over several columns."""
    rows: list[Row] = []
    last_row: Row = []
    for number, line in enumerate(head, 1):
        entries = [entry for phrase in line for entry in entries_of(phrase, columns, number == len(head))]
        if number < len(head):
            entries = widened_heads(entries, columns, rules, head[number:])
        entries = _without_shared_columns(entries)
        spanning = [entry for entry in entries if entry.first < entry.last and number < len(head)]
        last_row += [entry for entry in entries if entry not in spanning]
        if spanning and rows and {entry[1:] for entry in spanning} <= {entry[1:] for entry in rows[-1]}:
            rows[-1] += spanning
        elif spanning:
            rows.append(spanning)
    return [*rows, last_row] if last_row else rows


def _without_shared_columns(entries: Row) -> Row:
    """Takes from each head the columns at its ends that have a head of their own."""
    own = {entry.first for entry in entries if entry.first == entry.last}
    trimmed = []
    for phrase, first, last in entries:
        free = [column for column in range(first, last + 1) if column not in own] or [first]
        trimmed.append(Entry(phrase, free[0], free[-1]))
    return trimmed
