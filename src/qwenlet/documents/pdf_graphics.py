"""Judges whether a PDF page shows more than its text: pictures, charts and drawings, but not rules or shaded cells."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pypdfium2 as pdfium
from pypdfium2 import raw

GRID = 100  # the page is divided into this many cells each way, to measure what share of it is covered
LARGE_SHARE = 0.03  # of the page; a logo of 6 by 3 cm on A4 covers a little less
BODY = slice(12, 82)  # the rows of the grid between a page's foot and its letterhead
LARGE_SHARE_IN_BODY = 0.01  # there, a picture is seldom a logo
TICK_BOX_POINTS = (5, 18)
MOST_TICK_BOXES = 500
RULE_POINTS = 3  # a shape that is thinner than this is a line
MOST_SEGMENTS = 20_000  # a page with more is a drawing, whatever they are
MOST_DEPTH = 16
LEAST_ARROWHEADS = 2

Point = tuple[float, float]


class Box(NamedTuple):
    """A rectangle on the page, in points."""

    left: float
    bottom: float
    right: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @classmethod
    def around(cls, points: Sequence[Point]) -> "Box":
        xs, ys = zip(*points)
        return cls(min(xs), min(ys), max(xs), max(ys))


@dataclass(frozen=True)
class PageGraphics:
    """What a page shows besides text."""

    has_any: bool
    has_small: bool  # a logo, an icon or a tick
    has_large: bool
    text_is_hidden: bool  # as the text is that scanners put behind a page's picture
    has_one_style: bool  # all of its text is in one font and size


class _GraphicsFinder:
    """Goes through a page's objects, and marks the places that show something."""

    def __init__(self, page_box: Box) -> None:
        self.page_box = page_box
        self.covered = np.zeros((GRID, GRID), bool)
        self.filled_boxes: dict[tuple[int, ...], list[Box]] = defaultdict(list)  # by colour
        self.tick_boxes: list[Box] = []
        self.marks: list[Box] = []  # small enough to be in one
        self.num_graphics = 0
        self.num_segments = 0
        self.num_arrowheads = 0
        self.text_styles: set[tuple[int | None, int]] = set()
        self.num_texts = 0
        self.num_hidden_texts = 0

    def cover(self, box: Box) -> None:
        page = self.page_box
        columns = np.array([box.left - page.left, box.right - page.left]) * GRID / max(page.width, 1)
        rows = np.array([box.bottom - page.bottom, box.top - page.bottom]) * GRID / max(page.height, 1)
        left, right, bottom, top = np.nan_to_num(np.concatenate([columns, rows])).round().clip(0, GRID).astype(int)
        if right > 0 and top > 0:
            self.covered[bottom : max(top, bottom + 1), left : max(right, left + 1)] = True

    def visit(self, item: Any, matrix: Any, depth: int) -> None:
        """`matrix` takes the coordinates of the item's parent to the page's."""
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            self.num_texts += 1
            self.text_styles.add(_style(item))
            self.num_hidden_texts += raw.FPDFTextObj_GetTextRenderMode(item) == raw.FPDF_TEXTRENDERMODE_INVISIBLE
        elif kind == raw.FPDF_PAGEOBJ_FORM and depth < MOST_DEPTH:
            inner = _own_matrix(item).multiply(matrix)
            for index in range(raw.FPDFFormObj_CountObjects(item)):
                self.visit(raw.FPDFFormObj_GetObject(item, index), inner, depth + 1)
        elif kind == raw.FPDF_PAGEOBJ_PATH:
            self.num_graphics += 1
            self.num_segments += raw.FPDFPath_CountSegments(item)
            if self.num_segments <= MOST_SEGMENTS:
                self._visit_path(item, _own_matrix(item).multiply(matrix))
        else:
            self.num_graphics += 1
            box = Box(*matrix.on_rect(*_outputs(raw.FPDFPageObj_GetBounds, item, ctypes.c_float, 4)))
            self.cover(box)

    def _visit_path(self, path: Any, matrix: Any) -> None:
        is_filled, is_stroked = _outputs(raw.FPDFPath_GetDrawMode, path, ctypes.c_int, 2)
        colour = _outputs(raw.FPDFPageObj_GetFillColor, path, ctypes.c_uint, 4)
        is_coloured = is_filled and min(colour[:3]) < 250 and colour[3] > 0
        if not (is_coloured or is_stroked):
            return
        for points in _outlines(path, matrix):
            box = Box.around(points)
            is_thin = min(box.width, box.height) < RULE_POINTS
            is_box = _keeps_to_edges(points, box)
            if max(box.width, box.height) < TICK_BOX_POINTS[1] and not is_thin:
                is_square = abs(box.width - box.height) < 2 and box.width > TICK_BOX_POINTS[0]
                if is_stroked and is_square and len(points) > 3:
                    self.tick_boxes.append(box)
                if is_coloured or not is_box:
                    self.marks.append(box)
            if is_thin or is_box:
                if is_coloured and not is_thin:
                    self.filled_boxes[colour].append(box)
                continue
            self.cover(box)
            if 3 <= len(set(points)) <= 4 and max(box.width, box.height) < 20 and is_coloured:
                self.num_arrowheads += 1


def survey_graphics(page: Any, text_boxes: Sequence[Box]) -> PageGraphics:
    """Looks at what a page draws. `text_boxes` say where its text is."""
    survey = _GraphicsFinder(Box(*page.get_bbox()))
    for index in range(raw.FPDFPage_CountObjects(page.raw)):
        survey.visit(raw.FPDFPage_GetObject(page.raw, index), pdfium.PdfMatrix(), 0)
    has_bars = _are_bars(survey.filled_boxes, text_boxes)
    is_drawing = survey.num_segments > MOST_SEGMENTS or survey.num_arrowheads >= LEAST_ARROWHEADS
    is_large = survey.covered.mean() >= LARGE_SHARE or survey.covered[BODY].sum() >= LARGE_SHARE_IN_BODY * GRID**2
    return PageGraphics(
        has_any=survey.num_graphics > 0,
        has_small=bool(survey.covered.any()),
        has_large=bool(is_large) or has_bars or is_drawing or _are_ticks(survey.marks, survey.tick_boxes),
        text_is_hidden=survey.num_hidden_texts > survey.num_texts / 2,
        has_one_style=len(survey.text_styles) == 1,
    )


def _outputs(function: Any, item: Any, kind: Any, count: int) -> tuple[Any, ...]:
    """Calls a PDFium function that gives its results through pointers."""
    values = [kind() for _ in range(count)]
    function(item, *values)
    return tuple(value.value for value in values)


def _own_matrix(item: Any) -> Any:
    matrix = raw.FS_MATRIX(1, 0, 0, 1, 0, 0)
    raw.FPDFPageObj_GetMatrix(item, matrix)
    return pdfium.PdfMatrix.from_raw(matrix)


def _style(text: Any) -> tuple[int | None, int]:
    """A text object's font and size."""
    font = ctypes.cast(raw.FPDFTextObj_GetFont(text), ctypes.c_void_p).value
    (size,) = _outputs(raw.FPDFTextObj_GetFontSize, text, ctypes.c_float, 1)
    return font, round(size * _own_matrix(text).d)


def _outlines(path: Any, matrix: Any) -> Iterator[list[Point]]:
    """The points of each connected piece of a path, on the page. A curve gives its control points."""
    points: list[Point] = []
    for index in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        if points and raw.FPDFPathSegment_GetType(segment) == raw.FPDF_SEGMENT_MOVETO:
            yield points
            points = []
        points.append(matrix.on_point(*_outputs(raw.FPDFPathSegment_GetPoint, segment, ctypes.c_float, 2)))
    if points:
        yield points


def _keeps_to_edges(points: Sequence[Point], box: Box) -> bool:
    """Whether an outline is a box or a part of one. Its corners may be rounded."""
    corner = min(15, max(box.width, box.height) / 5)  # how long a slanting step may be
    for (x, y), (next_x, next_y) in pairwise(points):
        across = abs(next_x - x)
        up = abs(next_y - y)
        if min(across, up) > 1 and max(across, up) > corner:
            return False
        if min(x - box.left, box.right - x, y - box.bottom, box.top - y) > RULE_POINTS:
            return False
    return True


def _are_ticks(marks: Sequence[Box], boxes: Sequence[Box]) -> bool:
    """Whether a mark is drawn in a small box or circle, as in a form that was printed to a PDF."""
    for box in boxes[:MOST_TICK_BOXES]:
        for mark in marks[:MOST_TICK_BOXES]:
            is_across = box.left < (mark.left + mark.right) / 2 < box.right
            if mark is not box and is_across and box.bottom < (mark.bottom + mark.top) / 2 < box.top:
                return True
    return False


def _are_bars(boxes_by_colour: dict[tuple[int, ...], list[Box]], text_boxes: Sequence[Box]) -> bool:
    """Whether filled boxes are the bars of a chart: of one thickness, from one baseline, and of different lengths."""
    middles = np.array([[(box.left + box.right) / 2, (box.bottom + box.top) / 2] for box in text_boxes]).reshape(-1, 2)

    def holds_text(box: Box) -> bool:
        return bool(((middles >= box[:2]) & (middles <= box[2:])).all(axis=1).any())

    upright = defaultdict(list)
    lying = defaultdict(list)
    for boxes in boxes_by_colour.values():
        for box in boxes:
            upright[round(box.bottom), round(box.width)].append(box)
            lying[round(box.left), round(box.height)].append(box)
    for group in upright.values():
        if len({round(box.height / 2) for box in group}) > 1 and len({round(box.left) for box in group}) > 1:
            empty = [box for box in group if not holds_text(box)]
            if len(empty) > 1 or len({round(box.height / 2) for box in group}) > 2:
                return True
    for group in lying.values():
        lengths = {round(box.width / 2) for box in group}
        if len(lengths) > 1 and len({round(box.width / 2) for box in group if not holds_text(box)}) > 1:
            return True
    return False
