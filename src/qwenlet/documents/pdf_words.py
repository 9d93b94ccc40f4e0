"""Groups a PDF page's characters into words, and finds those that are struck."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from qwenlet.documents.pdf_characters import Characters
from qwenlet.documents.pdf_geometry import Box, Frame
from qwenlet.documents.pdf_graphics import Stroke
from qwenlet.documents.pdf_rules import Rules, rules_in

# Lengths are in ems: multiples of the font's size.
ASCENT = 0.8
DESCENT = 0.2
WORD_GAP = 0.15
PHRASE_GAP = 0.7  # a wider gap may part two cells
SAME_BASELINE = 0.1
MOST_PLACED = 0.5  # of the words that stand close after another, or else the page places all its words
SKEW_DEGREES = 6  # text that is turned less than this from the others is read with them

RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_ACCENTS = {"´": "\u0301", "`": "\u0300", "¨": "\u0308", "ˆ": "\u0302", "˜": "\u0303", "ˇ": "\u030c", "¸": "\u0327"}


@dataclass(slots=True)
class Word:
    """Characters of one style with no space between them. In right-to-left text, each letter is one."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    is_bold: bool
    is_struck: bool
    order: int  # of drawing
    follows_space: bool
    is_placed: bool  # it is drawn on its own, on a page whose other words have typed spaces between them
    frame: Frame
    rise: int = 0  # 1 if it is raised, and -1 if it is lowered

    @property
    def box(self) -> Box:
        ys = (self.baseline - ASCENT * self.size, self.baseline + DESCENT * self.size)
        return Box.around([self.frame.to_page(x, y) for x in (self.left, self.right) for y in ys])


def words_by_frame(characters: Characters, strokes: Sequence[Stroke]) -> list[list[Word]]:
    """The words of each direction of writing, beginning with the direction that has the most."""
    quarters = np.round(characters.degrees / 90) * 90
    is_square = np.abs(characters.degrees - quarters) < SKEW_DEGREES
    directions = np.where(is_square, quarters, np.round(characters.degrees / SKEW_DEGREES) * SKEW_DEGREES)
    keys = directions % 360 + 360 * characters.are_mirrored
    kinds, counts = np.unique(keys, return_counts=True)
    found = []
    for kind in kinds[np.argsort(-counts, kind="stable")]:
        is_own = keys == kind
        skew = np.median((characters.degrees - directions)[is_own])
        found.append(_words(characters[is_own], Frame.turned(kind + skew, kind >= 360), strokes))
    return found


def _words(characters: Characters, frame: Frame, strokes: Sequence[Stroke]) -> list[Word]:
    text = characters.text
    sizes = characters.sizes
    lefts, baselines = frame.from_page(*characters.origins.T)
    rights = lefts + 2 * np.abs(frame.from_page(*characters.middles.T)[0] - lefts)
    are_struck = _are_struck(lefts, rights, baselines, sizes, rules_in(frame, [s for s in strokes if s.can_strike]))
    follow_space = np.diff(characters.indices, prepend=-2) > 1

    are_first = follow_space.copy()
    are_first[1:] |= (lefts[1:] - rights[:-1] > WORD_GAP * sizes[1:]) | (np.diff(lefts) < -sizes[1:] / 2)
    are_first[1:] |= (np.diff(lefts) < -sizes[1:] / 10) & (np.diff(characters.objects) != 0)
    are_first[1:] |= np.abs(np.diff(baselines)) > SAME_BASELINE * sizes[1:]
    are_first[1:] |= (np.abs(np.diff(sizes)) > sizes[1:] / 10) | np.diff(are_struck)
    if RIGHT_TO_LEFT.search(text):  # PDFium has put these in an order of its own
        are_plain = np.array([letter.isalnum() and not RIGHT_TO_LEFT.match(letter) for letter in text])
        are_marks = np.array([unicodedata.category(letter) == "Mn" for letter in text])
        are_first[1:] |= ~(are_plain[1:] & are_plain[:-1]) & (np.diff(lefts) != 0) & ~are_marks[1:]
    starts = np.flatnonzero(are_first)
    are_near = follow_space & (np.abs(lefts - np.roll(rights, 1)) < PHRASE_GAP * sizes)
    are_placed = characters.are_placed & (characters.are_placed[are_near].sum() < MOST_PLACED * are_near.sum())

    texts = [text[start:end] for start, end in pairwise([*starts.tolist(), len(text)])]
    if not text.isascii():
        are_overprinted = np.diff(lefts, append=np.inf) < (rights - lefts) / 2
        texts = [_mended(word, are_overprinted[start:]) for word, start in zip(texts, starts.tolist())]
    ends = [np.minimum.reduceat(lefts, starts), np.maximum.reduceat(rights, starts)]
    styles = [baselines, sizes, characters.are_bold, are_struck, characters.indices, follow_space, are_placed]
    columns = [column.tolist() for column in (*ends, *(style[starts] for style in styles))]
    return list(map(Word, texts, *columns, [frame] * len(texts)))


def _mended(text: str, are_overprinted: NDArray[np.bool_]) -> str:
    """Puts accents that are drawn apart on their letters, parts ligatures, and joins the halves of a character."""
    if text.isascii():
        return text
    letters = list(text)
    for index, letter in enumerate(text[:-1]):
        if letter in _ACCENTS and are_overprinted[index]:
            letters[index : index + 2] = ["", unicodedata.normalize("NFC", text[index + 1] + _ACCENTS[letter])]
    return "".join(letters).translate(_LIGATURES).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _are_struck(
    lefts: NDArray[np.float64],
    rights: NDArray[np.float64],
    baselines: NDArray[np.float64],
    sizes: NDArray[np.float64],
    rules: Rules,
) -> NDArray[np.bool_]:
    """Which characters a line runs through. A line that goes on far past the text is a chart's or a table's."""
    are_struck = np.zeros(len(lefts), bool)
    middles = (lefts + rights) / 2
    highest = baselines - 0.5 * sizes
    lowest = baselines - 0.15 * sizes
    for y, start, end in rules.level:
        are_hit = (highest < y) & (y < lowest) & (start < middles) & (middles < end)
        if are_hit.any():
            size = sizes[are_hit].max()
            overhang = max(lefts[are_hit].min() - start, end - rights[are_hit].max())
            if -size / 4 < overhang < max(size, (end - start) / 10):
                are_struck |= are_hit
    return are_struck
