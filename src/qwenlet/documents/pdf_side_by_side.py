"""Finds texts that stand beside each other on a PDF page: columns of prose, addresses, or two tables."""

import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from qwenlet.documents.pdf_columns import is_record, is_value, is_wording
from qwenlet.documents.pdf_phrases import MARKER, Line, Phrase, lines_of
from qwenlet.documents.pdf_rules import Rules
from qwenlet.documents.pdf_tables import Table

# Lengths are in ems.
LINE_GAP = 0.9  # the most between the lines of a block that goes on past its neighbour
BLOCK_GAP = 1.8  # white space that ends blocks which stand side by side
MOST_BLOCK_LINES = 150
MOST_GUTTERS = 24  # that are tried in a region
PROSE_CHARACTERS = 24  # the least in a full line of a paragraph

Item = Phrase | Table


def side_by_side(items: Sequence[Item], tabled: list[list[Line]], rules: Rules) -> list[list[Item]] | None:
    """Finds two texts beside each other, and gives what is above, the left, the right, and what is below.

    `tabled` are the runs of lines that seem to be tables, which are less readily parted.
    """
    phrases = phrases_among(items)
    if len(phrases) < 4:
        return None
    size = statistics.median(phrase.size for phrase in phrases)
    margin = min(item.left for item in items) + 3 * size
    starts = [item.left for item in items if item.left > margin and not (isinstance(item, Phrase) and item.is_number)]
    ordered = sorted(items, key=lambda item: item.top)
    best: tuple[list[Item], list[Item]] = ([], [])
    for start, _ in Counter(int(start) for start in starts).most_common(MOST_GUTTERS):
        x = start - 0.3 * size
        for stretch in _uncrossed(ordered, x):
            for part in [_columns_of_prose(stretch, x, size, rules), *_blocks_apart(stretch, x, size, tabled, rules)]:
                if len(part) > len(best[0]) + len(best[1]):
                    best = [item for item in part if item.left < x], [item for item in part if item.left >= x]
    if not (best[0] and best[1]):
        return None
    taken = {*best[0], *best[1]}
    top = min(item.top for item in taken)
    rest = [item for item in items if item not in taken]
    above = [item for item in rest if item.top < top]
    return [above, *best, [item for item in rest if item.top >= top]]


def phrases_among(items: Sequence[Item]) -> list[Phrase]:
    return [item for item in items if isinstance(item, Phrase)]


def _uncrossed(ordered: list[Item], x: float) -> Iterator[list[Item]]:
    """The stretches of a region in which nothing crosses an x."""
    stretch: list[Item] = []
    floor = -1e9
    for item in ordered:
        if item.left < x < item.right:
            yield [other for other in stretch if (other.top + other.bottom) / 2 < item.top]
            stretch = []
            floor = max(floor, item.bottom)
        elif (item.top + item.bottom) / 2 > floor:
            stretch.append(item)
    yield stretch


def _facing(phrases: list[Phrase], x: float) -> tuple[list[Line], list[Line]]:
    """The lines to the left of an x, and those to its right."""
    return lines_of(p for p in phrases if p.left < x), lines_of(p for p in phrases if p.left >= x)


def _full_lines(phrases: list[Phrase]) -> list[Phrase]:
    """The phrases that are about as wide as the long ones among them, as are the lines of a paragraph."""
    long = [phrase for phrase in phrases if len(phrase.text) >= PROSE_CHARACTERS or _is_wide_script(phrase)]
    width = statistics.median(phrase.right - phrase.left for phrase in long) if long else 0
    return [phrase for phrase in long if phrase.right - phrase.left > 0.85 * width]


def _is_wide_script(phrase: Phrase) -> bool:
    return len(phrase.text) >= PROSE_CHARACTERS / 2 and phrase.text[0] >= "\u3000"


def is_prose(phrases: list[Phrase]) -> bool:
    """Whether there are paragraphs: full lines, after which the sentence goes on."""
    full = set(_full_lines(phrases))
    going_on = [
        above
        for above, below in pairwise(phrases)
        if above in full and below.top - above.bottom < 1.2 * below.size and below.text[0].isalpha()
        if not below.text[0].isupper()
    ]
    return len(going_on) >= max(2, len(full) / 4)


def _columns_of_prose(stretch: list[Item], x: float, size: float, rules: Rules) -> list[Item]:
    """The part of a stretch in which a column of prose stands beside something that is not its table's cells."""
    phrases = phrases_among(stretch)
    if sum(len(phrase.text) >= PROSE_CHARACTERS / 2 for phrase in phrases) < 3:
        return []
    left, right = _facing(phrases, x)
    sides = [[line[-1] for line in left], [line[0] for line in right if line[0].left < x + 4 * size]]
    are_prose = [is_prose(side) for side in sides]
    full = [phrase for side, is_wanted in zip(sides, are_prose) if is_wanted for phrase in _full_lines(side)]
    if not full:
        return []
    top = min(phrase.top for phrase in full)
    bottom = max(phrase.bottom for phrase in full)
    lines = lines_of(phrases)
    for line in reversed(lines):  # a column may begin with a heading, and end with short lines
        if 0 <= top - line[0].height < 2.5 * size and len(line) <= 2:
            top = min(phrase.top for phrase in line)
    for line in lines:
        if 0 <= line[0].height - bottom < 2.5 * size and len(line) <= 2:
            bottom = max(phrase.bottom for phrase in line)
    part = [item for item in stretch if item.bottom > top and item.top < bottom]
    left, right = _facing(phrases_among(part), x)
    if len(part) > sum(map(len, left + right)):  # it has a ruled table
        return part if len({item.left < x for item in part}) == 2 else []
    if min(len(left), len(right)) < 2 or _are_ruled_together(part, x, rules):
        return []
    if all(are_prose):
        has_values = any(sum(map(is_record, side)) > len(side) / 5 for side in (left, right))
        return [] if has_values and _share_rows(left, right) and not _are_drawn_apart(left, right) else part
    other = right if are_prose[0] else left
    if all(len(line) == 1 and MARKER.fullmatch(line[0].text) for line in other):
        return []
    is_text = sum(is_wording(line[0]) for line in other) > len(other) / 2
    return part if is_text and (_are_drawn_apart(left, right) or not _share_rows(left, right)) else []


def _blocks_apart(
    stretch: list[Item], x: float, size: float, tabled: list[list[Line]], rules: Rules
) -> Iterator[list[Item]]:
    """The parts of a stretch that are two blocks of their own, such as addresses or tables."""
    stretch = _above_tables(stretch, tabled)
    blocks: list[list[Item]] = []  # of the right side
    bottom = -1e9
    for item in stretch:
        if item.left >= x:
            if item.top - bottom > BLOCK_GAP * size:
                blocks.append([])
            blocks[-1].append(item)
            bottom = max(bottom, item.bottom)
    for block in blocks:
        part = _level_with(block, stretch, size) if len(block) > 1 else []
        phrases = phrases_among(part)
        if len(phrases) < max(len(part), 4):
            continue
        left, right = _facing(phrases, x)
        if min(len(left), len(right)) < 2 or max(len(left), len(right)) > MOST_BLOCK_LINES:
            continue
        if sum(line[0].is_number for line in right) >= len(right) / 2:
            continue
        if any(_would_break(run, left, right) for run in tabled):
            continue
        gutter = min(line[0].left for line in right) - max(line[-1].right for line in left)
        if gutter > 1.5 * size and _are_blocks(left, right, gutter / size) and not _are_ruled_together(part, x, rules):
            yield part


def _above_tables(stretch: list[Item], tabled: list[list[Line]]) -> list[Item]:
    """Leaves out the head and the first rows of a table of values that goes on below a stretch."""
    within = set(stretch)
    for run in tabled:
        if run[0][0] in within and run[-1][0] not in within and sum(map(is_record, run)) > 1:
            stretch = [item for item in stretch if item.bottom < run[0][0].height]
    return stretch


def _level_with(block: list[Item], items: list[Item], size: float) -> list[Item]:
    """A block, what is beside it, and what follows on closely above and below."""
    top = block[0].top
    bottom = max(item.bottom for item in block)
    for item in reversed(items):
        if item.bottom > top - LINE_GAP * size:
            top = min(top, item.top)
    for item in items:
        if item.top < bottom + LINE_GAP * size:
            bottom = max(bottom, item.bottom)
    return [item for item in items if top <= item.top and item.bottom <= bottom]


def _would_break(run: list[Line], left: list[Line], right: list[Line]) -> bool:
    """Whether parting two sides takes some rows out of a table, or parts the columns of a table of numbers."""
    rows = [line for line in run if len(line) > 1]
    lefts, rights = ({phrase for line in side for phrase in line} for side in (left, right))
    num_cut = sum(row[0] in lefts and row[-1] in rights for row in rows)
    kinds = {_kind(left), _kind(right)}
    if not num_cut or (kinds <= {"table", "address", "labelled"} and len(kinds) + ("table" in kinds) > 1):
        return False
    has_numbers = any(len(row) > 2 and sum(map(is_value, row)) > 1 for row in rows)
    num_outside = sum(row[0] not in lefts and row[0] not in rights for row in rows)
    return (has_numbers or num_outside > 1) and not (kinds == {"address"} and num_cut > 2 and not has_numbers)


def _are_blocks(left: list[Line], right: list[Line], gutter: float) -> bool:
    """Whether two sides, with a gap of some ems between them, are each to be read by itself."""
    if all(line[-1].text.endswith(":") for line in left) and not right[0][0].text.endswith(":"):
        return False
    pairs = [(one, other) for one in left for other in right if abs(one[0].baseline - other[0].baseline) < 1.5]
    are_drawn_apart = _are_drawn_apart(left, right)
    kinds = {_kind(left), _kind(right)}
    if kinds == {"table"}:
        is_staggered = gutter > 4 and len(pairs) < min(len(left), len(right))
        return are_drawn_apart or is_staggered or [p.text for p in left[0]] == [p.text for p in right[0]]
    if any(is_value(other[0]) and "." in other[0].text.replace(",", ".") for _, other in pairs):
        return False
    if kinds <= {"address", "labelled"} and len(pairs) > 1:
        return gutter > 3
    if any(len(one + other) > 3 and not any(":" in phrase.text for phrase in one + other) for one, other in pairs):
        return are_drawn_apart and "address" in kinds and min(max(map(len, side)) for side in (left, right)) == 1
    if not _share_rows(left, right):
        return are_drawn_apart or (gutter > 4 and kinds <= {"address", "labelled", "text"} and not pairs[1:])
    return are_drawn_apart and "values" not in kinds and ("address" in kinds or (kinds == {"text"} and gutter > 8))


def _kind(lines: list[Line]) -> str:
    """What a block looks like: "address", "text", "labelled" values, a "table", or other "values"."""
    if sum(":" in line[0].text for line in lines) > 0.6 * len(lines):
        return "labelled"
    if sum(len(line) > 1 for line in lines) > len(lines) / 2:
        has_records = sum(is_record(line) and not line[0].is_number for line in lines) >= len(lines) / 2
        return "table" if has_records else "values"
    if sum(line[0].is_number for line in lines) > len(lines) / 2:
        return "values"
    shapes = {re.sub(r"\d+", "0", re.sub(r"[^\W\d]+( [^\W\d]+)*", "a", line[0].text)) for line in lines[1:]}
    has_digits = any("0" in shape and "a" in shape for shape in shapes)
    return "address" if len(lines) <= 12 and has_digits and len(shapes) > 1 else "text"


def _share_rows(left: list[Line], right: list[Line]) -> bool:
    """Whether most lines of the shorter side are level with one of the other."""
    few, many = sorted((left, right), key=len)
    baselines = {round(line[0].baseline) + offset for line in many for offset in (-1, 0, 1)}
    return sum(round(line[0].baseline) in baselines for line in few) >= 0.75 * len(few)


def _are_interleaved(left: list[Line], right: list[Line]) -> bool:
    """Whether the page goes back and forth between two sides as it draws them, as it does in a table."""
    orders = sorted((line[0].order, side) for side, lines in enumerate((left, right)) for line in lines)
    return sum(one[1] != other[1] for one, other in pairwise(orders)) > 2


def _are_drawn_apart(left: list[Line], right: list[Line]) -> bool:
    """Whether each side is drawn line by line, and one before the other."""
    for lines in (left, right):
        rows = [line for line in lines if len(line) > 1]
        by_columns = sum(a[-1].order > b[0].order for a, b in pairwise(rows))
        if len(rows) > 2 and by_columns > len(rows) / 2:
            return False
    return not _are_interleaved(left, right)


def _are_ruled_together(part: list[Item], x: float, rules: Rules) -> bool:
    """Whether rules run from one side to the other between the lines."""
    top = min(item.bottom for item in part) - 2
    bottom = max(item.top for item in part) + 2
    left = min(item.left for item in part)
    right = max(item.right for item in part)
    crossing = [rule for rule in rules.level_between(top, bottom, left, right) if rule.start < x - 20 < x < rule.end]
    return len(crossing) > 1
