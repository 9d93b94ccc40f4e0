"""Finds the characters of a PDF page that a reader cannot see.

Colours and boxes say which characters may be hidden. The page is then drawn with and without them, and a character is
unseen if that changes nothing where it stands. So most pages are not drawn at all.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pypdfium2 import raw

from qwenlet.documents.pdf_characters import Characters
from qwenlet.documents.pdf_geometry import Box
from qwenlet.documents.pdf_graphics import PageGraphics, Paint, TextObject

CLEAR_CONTRAST = 60  # of 255, in some channel; with less, the drawn page decides
LEAST_CHANGE = 14  # of a pixel, for an eye to notice
LEAST_POINTS = 1.5  # smaller text is a speck, on a page that has text of an ordinary size
ORDINARY_POINTS = 6
DOTS_PER_POINT = 2
MOST_DOTS = 2400  # along a side
MOST_LAYERS = 3  # of text on covered text, which are taken away one at a time
MOST_PAINTS = 5000  # on a page with more, all text is tested
SCAN_SHARE = 0.5  # of the page under its picture, and of its characters

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Visibility:
    """Which characters are given."""

    are_kept: Mask
    is_scan: bool  # they are mostly what a scanner hid behind the page's picture
    hides_text: bool  # some that are not kept say something that the others do not


@dataclass(frozen=True)
class _Surroundings:
    """What is painted under and over each character."""

    backdrops: NDArray[np.float64]  # [n, 3], NaN where it is no plain colour
    num_covers: NDArray[np.intp]
    are_under_image: Mask
    are_under_box: Mask  # an opaque one, with no image on top of it


def judge_visibility(
    page: Any, layer: Any, characters: Characters, graphics: PageGraphics, covers: Sequence[Box]
) -> Visibility:
    """`covers` are the boxes of annotations, which lie on top of all else."""
    if not len(characters):
        return Visibility(np.zeros(0, bool), False, False)
    addresses, owners = np.unique(characters.objects, return_inverse=True)
    unknown = TextObject(None, 0, graphics.box, (0, 0, 0, 255), False, False, False)  # in forms nested too deeply
    objects = [graphics.texts.get(address, unknown) for address in addresses.tolist()]
    _, *columns = zip(*objects)
    orders, clips, colours, are_invisible, are_optional, are_in_form = (np.array(column)[owners] for column in columns)
    paints = [*graphics.paints, *(Paint(box, math.inf, None) for box in covers)]
    around = _surroundings(characters.middles, orders, paints)

    are_off_page = ~_are_inside(characters.middles, np.array(graphics.box))
    are_specks = (characters.sizes < LEAST_POINTS) & (characters.sizes.max() >= ORDINARY_POINTS)
    are_invisible |= colours[:, 3] == 0
    are_cut = (around.num_covers > 0) | ~_are_inside(characters.middles, clips)
    are_faint = ~(np.abs(colours[:, :3] - around.backdrops).max(axis=1) >= CLEAR_CONTRAST) | are_optional
    if are_in_form.mean() < 0.5:  # PDFium does not tell whether a form, such as a stamp, is in a layer that is off
        are_faint |= are_in_form

    are_unseen = are_off_page | are_specks | are_invisible
    suspects = (are_cut | are_faint) & ~are_unseen & (orders > 0)
    if suspects.any():
        are_unseen |= _leave_no_trace(page, layer, characters, graphics, suspects, ~are_unseen, around.num_covers)
        _agree_within_words(are_unseen, suspects & ~are_cut, characters)

    is_page_picture = graphics.covered.mean() > SCAN_SHARE
    are_scanned = are_unseen & (are_invisible | (around.are_under_image & is_page_picture))
    are_scanned &= ~around.are_under_box & ~are_off_page
    is_scan = bool((are_scanned & graphics.are_on_pictures(characters.middles)).mean() > SCAN_SHARE)
    if is_scan:
        are_unseen &= ~are_scanned
    hides_text = bool(are_unseen.any() and _letters(characters[are_unseen]) - _letters(characters[~are_unseen]))
    return Visibility(~are_unseen, is_scan, hides_text)


def _are_inside(points: NDArray[np.float64], boxes: NDArray[np.float64]) -> Mask:
    xs, ys = points.T
    lefts, bottoms, rights, tops = boxes.T
    return np.asarray((lefts <= xs) & (xs <= rights) & (bottoms <= ys) & (ys <= tops))


def _surroundings(middles: NDArray[np.float64], orders: NDArray[np.intp], paints: Sequence[Paint]) -> _Surroundings:
    count = len(middles)
    found = _Surroundings(np.full((count, 3), 255.0), np.zeros(count, int), *np.zeros((2, count), bool))
    if len(paints) > MOST_PAINTS:
        found.backdrops[:] = np.nan
        paints = paints[-MOST_PAINTS:]
    xs, ys = middles.T.copy()
    are_on_image = np.zeros(count, bool)
    for paint in paints:
        box = paint.box
        inside = np.flatnonzero((xs >= box.left) & (xs <= box.right) & (ys >= box.bottom) & (ys <= box.top))
        if not len(inside):
            continue
        is_over = orders[inside] < paint.order
        found.backdrops[inside[~is_over]] = paint.colour[:3] if paint.colour else np.nan
        found.num_covers[inside[is_over]] += 1
        if paint.is_image:
            are_on_image[inside] = True
            found.are_under_image[inside[is_over]] = True
            found.are_under_box[inside] = False
        elif paint.colour:
            found.are_under_box[inside[are_on_image[inside]]] = True
    return found


def _leave_no_trace(
    page: Any,
    layer: Any,
    characters: Characters,
    graphics: PageGraphics,
    suspects: Mask,
    are_drawn: Mask,
    num_covers: NDArray[np.intp],
) -> Mask:
    """Which of the suspects change nothing on the drawn page."""
    are_unseen = np.zeros(len(characters), bool)
    boxes = np.array([layer.get_charbox(index) for index in characters.indices.tolist()])
    corners = (*(boxes[suspects, :2].min(axis=0) - 2), *(boxes[suspects, 2:].max(axis=0) + 2))
    area = Box(*corners).within(graphics.box)
    if not (area.width >= 1 and area.height >= 1):
        return are_unseen
    drawing = _Drawing(page, area)
    dots = drawing.dots(boxes)
    text = characters.text

    def are_blank(changes: Mask, chosen: Mask) -> list[bool]:
        return [_is_blank(changes, dots[index], text[index].isalnum()) for index in np.flatnonzero(chosen)]

    depths = np.searchsorted(np.unique(num_covers[suspects]), num_covers) % MOST_LAYERS
    for depth in np.unique(depths[suspects]):
        chosen = suspects & (depths == depth)
        objects = [graphics.texts[address] for address in set(characters.objects[chosen].tolist())]
        are_unseen[chosen] = are_blank(drawing.changes_without(objects), chosen)
    if are_unseen.any():
        # Of text that is drawn twice, PDFium lists one copy, which may be the hidden one. The other's ink shows that.
        ink = drawing.changes_without(list(graphics.texts.values()))
        for left, top, right, bottom in (dots[index] for index in np.flatnonzero(are_drawn & ~are_unseen)):
            ink[_span(top - 1, bottom + 1), _span(left - 1, right + 1)] = False
        are_unseen[are_unseen.copy()] = are_blank(ink, are_unseen)
    return are_unseen


class _Drawing:
    """A part of a page as it is drawn, without the page's rotation."""

    def __init__(self, page: Any, area: Box) -> None:
        self._page = page
        self._page_box = Box(*page.get_bbox())
        self._scale = min(DOTS_PER_POINT, MOST_DOTS / max(area.width, area.height))
        self._margins = [math.floor(abs(inner - outer) * self._scale) for inner, outer in zip(area, self._page_box)]
        self._whole = self._render()

    def _render(self) -> NDArray[np.uint8]:
        crop = [max(margin - 0.5, 0) / self._scale for margin in self._margins]  # which is rounded up to dots
        rotation = -self._page.get_rotation() % 360
        with closing(self._page.render(self._scale, rotation, crop, may_draw_forms=False)) as bitmap:
            return np.array(bitmap.to_numpy())

    def dots(self, boxes: NDArray[np.float64]) -> list[list[float]]:
        """The left, top, right and bottom of boxes of the page, in this drawing."""
        xs = (boxes[:, [0, 2]] - self._page_box.left) * self._scale - self._margins[0]
        ys = (self._page_box.top - boxes[:, [3, 1]]) * self._scale - self._margins[3]
        dots: list[list[float]] = np.nan_to_num(np.stack([xs, ys], axis=2)).reshape(-1, 4).tolist()
        return dots

    def changes_without(self, objects: list[TextObject]) -> Mask:
        """[rows, columns, channels]: where it shows if some text is taken away."""
        for text in objects:
            raw.FPDFPageObj_SetIsActive(text.handle, False)
        without = self._render()
        for text in objects:
            raw.FPDFPageObj_SetIsActive(text.handle, True)
        return np.asarray(np.maximum(self._whole, without) - np.minimum(self._whole, without) >= LEAST_CHANGE)


def _span(start: float, end: float) -> slice:
    return slice(max(math.floor(start), 0), max(math.ceil(end), 0))


def _is_blank(changes: Mask, dots: list[float], is_letter: bool) -> bool:
    """A letter's tips may show past what covers it, so only its middle half counts."""
    left, top, right, bottom = dots
    if right <= left or bottom <= top:  # it has no ink to go by
        return False
    tip = (bottom - top) / 4 if is_letter else 0
    side = 0.5 if is_letter and right - left > 5 else 0  # its neighbour may touch it
    return not changes[_span(top + tip, bottom - tip), _span(left + side, right - side)].any()


def _agree_within_words(are_unseen: Mask, are_faint: Mask, characters: Characters) -> None:
    """Keeps or leaves out a faint word as a whole, so that no number loses only some of its digits."""
    chosen = np.flatnonzero(are_faint)
    words = np.cumsum(np.diff(characters.indices[chosen], prepend=-2) > 1) - 1
    are_unseen[chosen] = (np.bincount(words, are_unseen[chosen]) > np.bincount(words) / 2)[words]


def _letters(characters: Characters) -> set[tuple[str, int, int]]:
    """Letters and digits with their places, by which text that is drawn twice is known."""
    places = characters.origins.round().astype(int).tolist()
    return {(letter, x, y) for letter, (x, y) in zip(characters.text, places) if letter.isalnum()}
