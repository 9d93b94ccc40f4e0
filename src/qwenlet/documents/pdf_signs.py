"""Keeps a number's sign where a PDF shows it apart from the digits: across the cell, as a line, a shape or a colour."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from qwenlet.documents.amounts import DASH
from qwenlet.documents.pdf_columns import Column, is_value
from qwenlet.documents.pdf_geometry import Box
from qwenlet.documents.pdf_graphics import Stroke
from qwenlet.documents.pdf_phrases import NUMBER, PREFIX, SAME_LINE, Phrase
from qwenlet.documents.pdf_rules import Rule, Rules, rules_in
from qwenlet.documents.pdf_tables import Table, filled
from qwenlet.documents.pdf_words import Word

# Lengths are in ems.
MINUS_LENGTH = (0.2, 1.0)
MINUS_HEIGHT = (0.15, 0.5)  # above the baseline
MINUS_GAP = 0.45  # the most between a drawn minus and its number
MINUS_CLEARANCE = 1.0  # from any other line at its height, or it is one of a row of dashes
SHAPE_GAP = 0.7

LEADING_SIGN = re.compile(rf"{PREFIX.pattern}|{DASH}|\({DASH}\)")
_TRAILING = re.compile(rf"{DASH}|[+)]")
_NEGATIVE = re.compile(rf"{DASH}|\(|[CD][Rr]")


def with_drawn_minuses(words: list[Word], strokes: Sequence[Stroke]) -> list[Word]:
    """Gives a minus sign to each number of a frame that has a short line at one end."""
    longest = MINUS_LENGTH[1] * max(word.size for word in words)
    if not any(stroke.can_strike and 1 < stroke.length < longest for stroke in strokes):
        return words
    rules = rules_in(words[0].frame, [stroke for stroke in strokes if stroke.can_strike])
    dashes = [rule for rule in rules.level if rule.end - rule.start < longest]
    return [_with_minus(word, dashes, rules) if NUMBER.fullmatch(word.text) else word for word in words]


def _with_minus(word: Word, dashes: list[Rule], rules: Rules) -> Word:
    for dash in dashes:
        is_level = MINUS_HEIGHT[0] < (word.baseline - dash.at) / word.size < MINUS_HEIGHT[1]
        if not (is_level and MINUS_LENGTH[0] < (dash.end - dash.start) / word.size < MINUS_LENGTH[1]):
            continue
        if -0.1 < (word.left - dash.end) / word.size < MINUS_GAP and _stands_alone(dash, word.size, rules):
            return replace(word, text=f"-{word.text}", left=dash.start)
        if -0.1 < (dash.start - word.right) / word.size < MINUS_GAP and _stands_alone(dash, word.size, rules):
            return replace(word, text=f"{word.text}-", right=dash.end)
    return word


def _stands_alone(dash: Rule, size: float, rules: Rules) -> bool:
    """Whether a line is no tick of an axis, no part of a plus or an equals sign, and no dash of a leader."""
    if any(dash.start - 1 < x < dash.end + 1 for x in rules.walls(dash.at)):
        return False
    reach = MINUS_CLEARANCE * size
    near = (rule for rule in rules.level if abs(rule.at - dash.at) < size / 3 and rule is not dash)
    return not any(rule.start - reach < dash.end and dash.start < rule.end + reach for rule in near)


def with_signs_joined(table: Table) -> Table:
    """Joins each column of nothing but signs to its numbers.

    A spreadsheet's accounting format sets a minus, a bracket or a currency at the far side of its cell.
    """
    signs = [index for index in range(1, len(table.columns)) if _holds_signs(table, index)]
    sides = {index: _sides(table, index) for index in signs}
    certain = {side for found in sides.values() if len(found) == 1 for side in found}
    for index in reversed(signs):
        likely = sides[index] if len(sides[index]) == 1 else sides[index] & certain
        if len(likely) == 1 and not _may_be_zeros(table, index):
            table = _joined(table, index, *likely)
        elif sides[index] and any(_NEGATIVE.match(phrase.text) for phrase in table.columns[index].phrases):
            table = replace(table, is_unsure=True)
    return table


def _holds_signs(table: Table, index: int) -> bool:
    phrases = table.columns[index].phrases
    return bool(phrases) and all(LEADING_SIGN.fullmatch(one.text) or _TRAILING.fullmatch(one.text) for one in phrases)


def _sides(table: Table, index: int) -> set[int]:
    """Where the numbers of a column of signs may be: 1 for the next column, and -1 for the one before."""
    if _may_be_ranges(table, index):
        return {1, -1}
    texts = [phrase.text for phrase in table.columns[index].phrases]
    return {
        side
        for side, pattern in ((1, LEADING_SIGN), (-1, _TRAILING))
        if 0 < index + side < len(table.columns)
        and all(map(pattern.fullmatch, texts))
        and table.columns[index + side].is_numeric
        and _share_head(table, index, side)
    }


def _may_be_ranges(table: Table, index: int) -> bool:
    """Whether a dash stands between every two numbers of the columns beside it, and has no name of its own."""
    between = []
    for row in table.rows[table.num_head_rows :]:
        beside = row[index - 1 : index + 2 : 2]
        if len(beside) == 2 and all(cell and cell[0].is_number for cell in beside):
            between.append(row[index])
    is_nameless = _share_head(table, index, 1) or _share_head(table, index, -1)
    return bool(between) and is_nameless and all(cell and re.fullmatch(DASH, cell[0].text) for cell in between)


def _share_head(table: Table, signs: int, side: int) -> bool:
    """Whether a column of signs and the one on that side do not each have a name of their own."""
    own, beside, opposite = (_head(table, signs + step) for step in (0, side, -side))
    if own and own == opposite != beside:
        return False
    return own <= beside or not beside


def _head(table: Table, index: int) -> set[Phrase]:
    return {phrase for row in table.rows[: table.num_head_rows] for cell in row[index : index + 1] for phrase in cell}


def _may_be_zeros(table: Table, index: int) -> bool:
    """Whether a column may be one of its own, with a dash for nothing or a currency in every row, and no head here."""
    texts = [phrase.text for phrase in table.columns[index].phrases]
    is_plain = all(re.fullmatch(DASH, text) for text in texts) or all(map(str.isalpha, texts))
    return not table.num_head_rows and is_plain and len(texts) >= len(table.rows)


def _joined(table: Table, signs: int, side: int) -> Table:
    first = min(signs, signs + side)
    rows = []
    for row in table.rows:
        before, after = row[first : first + 2]
        cell = [*before, *(phrase for phrase in after if phrase not in before)]
        rows.append([*row[:first], cell, *row[first + 2 :]])
    both = Column(table.columns[first].left, table.columns[first + 1].right)
    columns = [*table.columns[:first], both, *table.columns[first + 2 :]]
    return replace(table, rows=rows, columns=filled(columns, rows[table.num_head_rows :]))


def is_sign_with_number(before: Phrase, after: Phrase) -> bool:
    """Whether two phrases of a cell are a number and its sign or bracket, with no space between them."""
    is_led = after.is_number and re.fullmatch(rf"{DASH}|\(", before.text)
    is_followed = before.is_number and _TRAILING.fullmatch(after.text)
    return bool(is_led or is_followed) and abs(before.baseline - after.baseline) < SAME_LINE * after.size


def is_signed_by_looks(table: Table, red: Collection[int], shapes: Sequence[Box]) -> bool:
    """Whether some of a table's values differ from the others by red ink alone, or have a shape by or over them.

    `red` has the places of characters in the order of drawing.
    """
    values = [phrase for column in table.columns for phrase in column.phrases if is_value(phrase)]
    in_red = [phrase for phrase in values if phrase.words[-1].order in red]
    if len(in_red) < len(values) and not all(_NEGATIVE.search(phrase.text) for phrase in in_red):
        return True
    if not (shapes and values):
        return False
    lefts, bottoms, rights, tops = np.array(shapes).T
    for phrase in values:
        box = Box.around([corner for word in phrase.words for corner in word.box.corners])
        gap = SHAPE_GAP * phrase.size
        if ((lefts < box.right + gap) & (box.left - gap < rights) & (bottoms < box.top) & (box.bottom < tops)).any():
            return True
    return False
