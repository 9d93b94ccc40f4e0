"""Joins a PDF page's words into phrases, each perhaps a cell, and finds the words that are raised or lowered."""

import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from qwenlet.documents.amounts import CURRENCY, CURRENCY_SIGN, DASH
from qwenlet.documents.pdf_geometry import Box, Frame
from qwenlet.documents.pdf_rules import Rules
from qwenlet.documents.pdf_words import ASCENT, DESCENT, PHRASE_GAP, RIGHT_TO_LEFT, SAME_BASELINE, WORD_GAP, Word

# Lengths are in ems.
NARROW_GAP = 0.38  # a wider gap may part two cells, in a line that has one over PHRASE_GAP
PLACED_GAP = 0.3  # the same, before a word that is placed on its own
STRETCHED_GAP = 2.0  # the widest between the words of a justified line
SAME_LINE = 0.45

BULLET = re.compile("[•◦▪■●○‣∙·➢►\uf000-\uf0ff]")
MARKER = re.compile(r"\(?(\d{1,3}|[a-zA-Z]|[ivxIVX]{1,5})[.)]|\[\d+\]|\d+(\.\d+)+\.?|\W|o")  # of a list's item
_SIGN = re.compile(CURRENCY_SIGN)
# What an accounting format sets at the left of a cell, far from the digits
PREFIX = re.compile(rf"(?:{DASH}|\()?(?P<unit>{CURRENCY})\.?\(?|\(")
_UNIT = r"(?:[A-Z]{3}|[CD][Rr]|Rs\.?|R\$|US\$|kr\.?|zł|Kč)"
NUMBER = re.compile(rf"{_UNIT}?[\W\d]*\d[\W\d]*(?:[Ee][-+]?\d+|{_UNIT}|[a-zKM]\)?)?")
_DECIMAL = re.compile(r"\W*\d[\d,.]*[.,]\d+[%)]?")
_AMOUNT = re.compile(r"\W?\d[\d,.]*[.,]\d\d")


@dataclass(eq=False, slots=True)
class Phrase:
    """Words that stand close together on one line, from left to right."""

    words: list[Word]
    text: str  # without what is raised or lowered
    left: float
    right: float
    top: float
    bottom: float
    baseline: float
    size: float
    is_number: bool  # or an amount, a share, a range or a date in digits

    @classmethod
    def of(cls, words: list[Word]) -> "Phrase":
        level = [word for word in words if not word.rise] or words
        text = "".join([f" {word.text}" if word.follows_space else word.text for word in level]).lstrip()
        main = level[len(level) // 2]
        top = main.baseline - ASCENT * main.size
        right = max(words[-1].right, words[0].right)
        is_number = len(text) < 40 and bool(NUMBER.fullmatch(text))
        return cls(words, text, words[0].left, right, top, top + main.size, main.baseline, main.size, is_number)

    @property
    def middle(self) -> float:
        return (self.left + self.right) / 2

    @property
    def height(self) -> float:
        """The y of its middle."""
        return (self.top + self.bottom) / 2

    @property
    def order(self) -> int:
        """Its place in the order of drawing."""
        return self.words[0].order

    @property
    def is_bold(self) -> bool:
        return all(word.is_bold for word in self.words if not word.rise)

    def move_to(self, frame: Frame) -> None:
        """Takes the place that it has in another frame."""
        own = self.words[0].frame
        corners = [own.to_page(self.left, self.top), own.to_page(self.right, self.bottom)]
        self.left, self.top, self.right, self.bottom = Box.around([frame.from_page(*corner) for corner in corners])
        self.baseline = self.bottom - DESCENT * self.size


Line = list[Phrase]  # from the left


def lines_of(phrases: Iterable[Phrase]) -> list[Line]:
    """Sorts phrases into lines, from the top."""
    lines: list[Line] = []
    for phrase in sorted(phrases, key=attrgetter("baseline")):
        if lines and phrase.baseline - lines[-1][0].baseline < SAME_LINE * min(phrase.size, lines[-1][0].size):
            lines[-1].append(phrase)
        else:
            lines.append([phrase])
    return [sorted(line, key=attrgetter("left")) for line in lines]


def are_drawn_together(above: Iterable[Phrase], below: Iterable[Phrase]) -> bool:
    """Whether something above is drawn after something below. Most programs draw a table cell by cell."""
    return max(phrase.order for phrase in above) > min(phrase.order for phrase in below)


def phrases_of(words: list[Word], rules: Rules) -> list[Phrase]:
    """Joins the words of one frame into phrases, and sets which of them follow a space."""
    rows: list[list[Word]] = []
    for word in sorted(words, key=attrgetter("baseline")):
        if rows and word.baseline - rows[-1][0].baseline <= SAME_BASELINE * word.size:
            rows[-1].append(word)
        else:
            rows.append([word])
    for row in rows:
        row.sort(key=attrgetter("left"))
    _attach_scripts(rows)
    narrow_gap = max(NARROW_GAP, 1.4 * _usual_space(rows))
    return [Phrase.of(run) for row in rows if row for run in _runs(row, rules, narrow_gap)]


def _usual_space(rows: list[list[Word]]) -> float:
    """The width of a space, which in a typewriter's font is that of a letter."""
    pairs = (pair for row in rows for pair in pairwise(row[:6]) if pair[1].follows_space and pair[1].text.isalpha())
    gaps = [(after.left - before.right) / after.size for before, after in pairs]
    spaces = sorted(gap for gap in gaps if WORD_GAP < gap < PHRASE_GAP)
    return spaces[len(spaces) // 3] if spaces else 0


def _attach_scripts(rows: list[list[Word]]) -> None:
    """Moves each raised or lowered word to the row of the word that it touches."""
    baselines = [row[0].baseline for row in rows]
    sizes = [max(map(attrgetter("size"), row)) for row in rows]
    for index, row in enumerate(rows):
        for other in range(max(index - 4, 0), min(index + 5, len(rows))):
            if other != index and row and abs(baselines[other] - baselines[index]) < 0.65 * sizes[other]:
                _move_scripts(row, rows[other])


def _move_scripts(row: list[Word], hosts: list[Word]) -> None:
    runs: list[list[Word]] = []
    for word in row:
        last = runs[-1][-1] if runs else None
        if last and word.left - last.right < word.size / 2 and abs(word.size - last.size) < word.size / 10:
            runs[-1].append(word)
        else:
            runs.append([word])
    for run in runs:
        place = bisect(hosts, run[0].left, key=attrgetter("left"))
        host = next((word for word in hosts[max(place - 1, 0) : place + 1] if _is_script_of(run, word)), None)
        if host:
            for word in run:
                word.rise = 1 if word.baseline < host.baseline else -1
                row.remove(word)
            hosts[place:place] = run


def _is_script_of(run: list[Word], host: Word) -> bool:
    first = run[0]
    rise = (host.baseline - first.baseline) / host.size
    gap = max(first.left - host.right, host.left - run[-1].right) / host.size
    length = sum(len(word.text) for word in run)
    if host.rise or first.rise or length > 16 or BULLET.match(host.text) or not -0.55 < rise < 0.65:
        return False
    if 0.35 < first.size / host.size < 0.9:
        return -0.3 < gap < 0.4 and (rise > 0.15 or gap < WORD_GAP)
    is_after = first.left > host.left and first.size <= host.size * 1.01
    is_shorter = length <= 3 and (rise > 0 or length < len(host.text) or not host.text.isdigit())
    return is_after and is_shorter and abs(rise) > 0.18 and abs(gap) < 0.1


def _runs(row: list[Word], rules: Rules, narrow_gap: float) -> Iterator[list[Word]]:
    """Parts a row at wide gaps, at upright rules, and where one text is printed over another."""
    walls = rules.walls(row[0].baseline - row[0].size / 3)
    has_wide_gap = any(_is_gap_of_a_table(before, after, narrow_gap) for before, after in pairwise(row))
    run = [row[0]]
    overprinted = []
    for index, word in enumerate(row[1:], 1):
        last = run[-1]
        size = word.size if word.size > last.size else last.size
        gap = (word.left - last.right) / size
        if WORD_GAP < gap < NARROW_GAP and word.follows_space and not (walls or has_wide_gap):  # as most words are
            run.append(word)
            continue
        if gap < -0.1 and word.text == last.text and word.left - last.left < 0.1 * size:  # a shadow
            continue
        if gap < -0.4 and len(word.text) > 1 and len(last.text) > 1:
            overprinted.append(word)
            continue
        is_placed = has_wide_gap and gap > PLACED_GAP and _is_placed_apart(row, index)
        is_apart = gap > PHRASE_GAP or (has_wide_gap and _parts_cells(run, word.text, gap, narrow_gap, is_placed))
        is_apart = is_apart or (has_wide_gap and gap > WORD_GAP and _opens_next_amount(row, index))
        is_walled = bool(walls) and bisect(walls, last.right - size / 4) < bisect(walls, word.left + size / 4)
        if (is_walled and (gap > WORD_GAP or word.follows_space)) or (is_apart and not _binds(row, index, run)):
            yield run
            run = []
        if not (word.text + last.text).isascii() and RIGHT_TO_LEFT.search(word.text + last.text):
            word.follows_space = gap > WORD_GAP
        elif word.follows_space:
            word.follows_space = gap > (WORD_GAP if word.text == ")" else 0.03)
        elif gap > WORD_GAP:  # letters that are spaced out stay one word
            word.follows_space = (
                gap > 0.5 or word.order != last.order + len(last.text) or len(last.text + word.text) > 3
            )
        run.append(word)
    yield run
    if overprinted:
        yield from _runs(overprinted, Rules([], []), narrow_gap)


def _is_gap_of_a_table(before: Word, after: Word, narrow_gap: float) -> bool:
    """Whether a gap is wide, or is more than a space between a number and an amount that is no part of it."""
    gap = (after.left - before.right) / after.size
    if gap > PHRASE_GAP or gap <= narrow_gap:
        return gap > PHRASE_GAP
    is_grouped = before.text[-1].isdigit() and not _DECIMAL.fullmatch(before.text) and re.match(r"\d{3}\b", after.text)
    return bool(NUMBER.fullmatch(before.text) and _AMOUNT.fullmatch(after.text) and not is_grouped)


def _is_placed_apart(row: list[Word], index: int) -> bool:
    """Whether a word is drawn as a cell of its own, and not only in another font after a space like those near it."""
    before, word = row[index - 1 : index + 1]
    is_drawn_later = (before.text + word.text).isascii() and not 0 < word.order - before.order < len(before.text) + 4
    is_in_range = any(re.fullmatch(DASH, one.text) for one in (before, word))  # as in 1.35 - 1.42
    if is_in_range or not (word.is_placed or is_drawn_later):
        return False
    if NUMBER.fullmatch(before.text) or NUMBER.fullmatch(word.text):
        return True
    near = pairwise(row[max(index - 3, 0) : index + 3])
    spaces = [right.left - left.right for left, right in near if right.follows_space and not right.is_placed]
    return not any(abs(space - (word.left - before.right)) < word.size / 6 for space in spaces) and not word.rise


def _parts_cells(run: list[Word], after: str, gap: float, narrow_gap: float, is_placed: bool) -> bool:
    """Whether a gap of little more than a space is between two cells."""
    before = run[-1].text
    if gap <= narrow_gap and not is_placed:
        return gap > WORD_GAP and bool(_DECIMAL.fullmatch(before) and _DECIMAL.fullmatch(after))
    if _SIGN.fullmatch(before):  # whether it ends an amount
        return len(run) > 1 and bool(NUMBER.fullmatch(run[-2].text) or re.match(DASH, after))
    reads_on = (after[0].islower() or before[-1] in ".,;:!?") and not is_placed
    return not (reads_on or after == "%" or _SIGN.fullmatch(after))


def _opens_next_amount(row: list[Word], index: int) -> bool:
    """Whether a sign or a currency that stands close after one amount is the beginning of the next.

    A bare currency is, if the row has it before an earlier amount too.
    """
    prefix = PREFIX.fullmatch(row[index].text)
    if not (prefix and _is_amount(row[index - 1]) and any(map(_is_amount, row[index + 1 : index + 2]))):
        return False
    if prefix[0] != prefix["unit"]:
        return row[index + 1].left - row[index].right > WORD_GAP * row[index].size
    earlier = (pair for pair in pairwise(row[:index]) if prefix[0] in pair[1].text and PREFIX.fullmatch(pair[1].text))
    return any(word.left - before.right > PHRASE_GAP * word.size for before, word in earlier)


def _is_amount(word: Word) -> bool:
    """Whether a word is a number, or a dash that stands for zero."""
    return bool(NUMBER.fullmatch(word.text) or re.fullmatch(DASH, word.text))


def _binds(row: list[Word], index: int, run: list[Word]) -> bool:
    """Whether a wide gap is within a phrase: after a bullet or a currency's sign, or in a justified line."""
    word = row[index]
    gap = word.left - run[-1].right
    if len(run) == 1 and BULLET.fullmatch(run[0].text):
        return gap < 4 * word.size and not BULLET.match(word.text)
    if len(run) == 1 and PREFIX.fullmatch(run[0].text) and _SIGN.search(run[0].text):
        return gap < 16 * word.size and _is_amount(word)
    if gap > STRETCHED_GAP * word.size or _is_placed_apart(row, index):
        return False
    near = row[max(index - 4, 0) : index + 4]
    alike = [after for before, after in pairwise(near) if abs(after.left - before.right - gap) < word.size / 12]
    return len(alike) >= 3 and sum(after.text[0].islower() for after in alike) >= 2
