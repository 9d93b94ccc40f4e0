"""What a PDF page draws: its lines and filled areas, and whether it shows pictures, charts or drawings."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pypdfium2 as pdfium
from numpy.typing import NDArray
from pypdfium2 import raw

from qwenlet.documents.pdf_geometry import Box, Point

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

Colour = tuple[int, ...]  # red, green, blue and opacity, each to 255


class Stroke(NamedTuple):
    """A straight line, or a filled box that is as thin as one."""

    start: Point
    end: Point
    can_strike: bool  # it is neither white nor broad

    @property
    def length(self) -> float:
        return math.dist(self.start, self.end)


class Paint(NamedTuple):
    """An area that is filled, or that holds an image."""

    box: Box
    order: float  # among the page's objects; a later one lies on top
    colour: Colour | None  # None unless one opaque colour fills all of the box
    is_image: bool = False
    is_box: bool = False  # a filled rectangle, perhaps a transparent one


class TextObject(NamedTuple):
    """A piece of text that the page draws in one go."""

    handle: Any
    order: int
    clip: Box
    colour: Colour
    is_invisible: bool  # it is neither filled nor stroked, as is the text that scanners add
    is_optional: bool  # it is in a layer that may be off, or it may be transparent
    is_in_form: bool


@dataclass(frozen=True)
class PageGraphics:
    """What a page draws."""

    box: Box
    strokes: list[Stroke]
    paints: list[Paint]  # in order
    texts: dict[int, TextObject]  # by address
    shapes: list[Box]  # of its pictures, and of what is drawn and is neither a rule nor a box
    covered: NDArray[np.bool_]  # [GRID, GRID], from the bottom left: where pictures and drawings are
    has_any: bool  # besides text
    is_drawing: bool  # by its arrows, its ticks or the number of its lines

    @property
    def has_small(self) -> bool:
        """Whether there is at least a logo, an icon or a tick."""
        return bool(self.covered.any())

    def has_large(self, text_middles: NDArray[np.float64]) -> bool:
        """Whether there is a picture, chart or drawing. Rules and shaded cells are none."""
        is_large = self.covered.mean() >= LARGE_SHARE or self.covered[BODY].sum() >= LARGE_SHARE_IN_BODY * GRID**2
        return bool(is_large) or self.is_drawing or _are_bars(self.paints, text_middles)

    def are_on_pictures(self, points: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which of some points lie on a picture or drawing."""
        cells = (points - self.box[:2]) * GRID / np.maximum([self.box.width, self.box.height], 1)
        columns, rows = cells.clip(0, GRID - 1).astype(int).T
        return np.asarray(self.covered[rows, columns])


class _Parent(NamedTuple):
    """The page, or the form that an object is part of."""

    matrix: Any  # from its coordinates to the page's
    clip: Box
    is_optional: bool = False
    depth: int = 0


class _GraphicsFinder:
    """Goes through a page's objects in the order in which they are drawn."""

    def __init__(self, page_box: Box) -> None:
        self.page_box = page_box
        self.covered = np.zeros((GRID, GRID), bool)
        self.shapes: list[Box] = []
        self.strokes: list[Stroke] = []
        self.paints: list[Paint] = []
        self.texts: dict[int, TextObject] = {}
        self.clips: dict[int, Box] = {}  # by the address of the first point, which objects share
        self.tick_boxes: list[Box] = []
        self.marks: list[Box] = []  # small enough to be in one
        self.order = 0
        self.num_graphics = 0
        self.num_segments = 0
        self.num_arrowheads = 0

    def cover(self, box: Box) -> None:
        self.shapes.append(box)
        page = self.page_box
        columns = np.array([box.left - page.left, box.right - page.left]) * GRID / max(page.width, 1)
        rows = np.array([box.bottom - page.bottom, box.top - page.bottom]) * GRID / max(page.height, 1)
        left, right, bottom, top = np.nan_to_num(np.concatenate([columns, rows])).round().clip(0, GRID).astype(int)
        if right > 0 and top > 0:
            self.covered[bottom : max(top, bottom + 1), left : max(right, left + 1)] = True

    def visit(self, item: Any, parent: _Parent) -> None:
        self.order += 1
        kind = raw.FPDFPageObj_GetType(item)
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            self._visit_text(item, parent)
        elif kind == raw.FPDF_PAGEOBJ_FORM and parent.depth < MOST_DEPTH:
            matrix = _own_matrix(item).multiply(parent.matrix)
            form = _Parent(matrix, self._clip(item, parent), _is_optional(item, parent), parent.depth + 1)
            for index in range(raw.FPDFFormObj_CountObjects(item)):
                self.visit(raw.FPDFFormObj_GetObject(item, index), form)
        elif kind == raw.FPDF_PAGEOBJ_PATH:
            self.num_graphics += 1
            self.num_segments += raw.FPDFPath_CountSegments(item)
            if self.num_segments <= MOST_SEGMENTS:
                self._visit_path(item, parent)
            else:
                self.paints.append(Paint(_bounds(item, parent), self.order, None))
        else:
            self.num_graphics += 1
            box = _bounds(item, parent)
            self.cover(box)
            self.paints.append(Paint(box, self.order, None, kind == raw.FPDF_PAGEOBJ_IMAGE))

    def _visit_text(self, text: Any, parent: _Parent) -> None:
        mode = raw.FPDFTextObj_GetTextRenderMode(text)
        is_outline = mode == raw.FPDF_TEXTRENDERMODE_STROKE
        get_colour = raw.FPDFPageObj_GetStrokeColor if is_outline else raw.FPDFPageObj_GetFillColor
        self.texts[ctypes.addressof(text.contents)] = TextObject(
            handle=text,
            order=self.order,
            clip=self._clip(text, parent),
            colour=outputs(get_colour, text, ctypes.c_uint, 4),
            is_invisible=mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE,
            is_optional=mode == raw.FPDF_TEXTRENDERMODE_CLIP or _is_optional(text, parent),
            is_in_form=parent.depth > 0,
        )

    def _clip(self, item: Any, parent: _Parent) -> Box:
        """A box outside of which nothing of an object is shown."""
        box = parent.clip
        clip = raw.FPDFPageObj_GetClipPath(item)
        for path in range(raw.FPDFClipPath_CountPaths(clip)):
            if first := raw.FPDFClipPath_GetPathSegment(clip, path, 0):
                key = ctypes.addressof(first.contents)
                if key not in self.clips:
                    indices = range(raw.FPDFClipPath_CountPathSegments(clip, path))
                    segments = (raw.FPDFClipPath_GetPathSegment(clip, path, index) for index in indices)
                    self.clips[key] = Box.around([_point(segment, parent.matrix) for segment in segments])
                box = box.within(self.clips[key])
        return box

    def _visit_path(self, path: Any, parent: _Parent) -> None:
        matrix = _own_matrix(path).multiply(parent.matrix)
        is_filled, is_stroked = outputs(raw.FPDFPath_GetDrawMode, path, ctypes.c_int, 2)
        colour = outputs(raw.FPDFPageObj_GetFillColor, path, ctypes.c_uint, 4)
        is_filled = is_filled and colour[3] > 0
        outlines = list(_outlines(path, matrix))
        boxes = [Box.around(points) for points in outlines]
        is_frame = len(boxes) == 2 and boxes[0].within(boxes[1]) in boxes  # the inner outline is a hole
        for points, box in zip(outlines, boxes):
            is_thin = min(box.width, box.height) < RULE_POINTS
            is_box = is_thin or _keeps_to_edges(points, box)
            if is_filled and is_thin:
                self.strokes.append(Stroke(*_middle_line(box), not is_white(colour)))
            elif is_filled:
                is_plain = is_box and not is_frame and not _is_optional(path, parent)
                shown = box.within(self._clip(path, parent))
                self.paints.append(Paint(shown, self.order, colour if is_plain else None, is_box=is_box))
            if is_stroked and is_box:
                self._add_strokes(path, points, matrix)
            self._judge_shape(points, box, is_box, is_filled and not is_white(colour), is_stroked)
        if is_stroked and _stroke_width(path, matrix) >= RULE_POINTS:  # such as a marker pen's
            self.paints.append(Paint(_bounds(path, parent), self.order, None))

    def _add_strokes(self, path: Any, points: list[Point], matrix: Any) -> None:
        colour = outputs(raw.FPDFPageObj_GetStrokeColor, path, ctypes.c_uint, 4)
        can_strike = not is_white(colour) and _stroke_width(path, matrix) < RULE_POINTS
        if colour[3]:
            self.strokes += [Stroke(start, end, can_strike) for start, end in pairwise(points)]

    def _judge_shape(self, points: list[Point], box: Box, is_box: bool, is_coloured: bool, is_stroked: bool) -> None:
        if not (is_coloured or is_stroked) or min(box.width, box.height) < RULE_POINTS:
            return
        if max(box.width, box.height) < TICK_BOX_POINTS[1]:
            is_square = abs(box.width - box.height) < 2 and box.width > TICK_BOX_POINTS[0]
            if is_stroked and is_square and len(points) > 3:
                self.tick_boxes.append(box)
            if is_coloured or not is_box:
                self.marks.append(box)
        if not is_box:
            self.cover(box)
            if 3 <= len(set(points)) <= 4 and max(box.width, box.height) < 20 and is_coloured:
                self.num_arrowheads += 1


def survey_graphics(page: Any) -> PageGraphics:
    """Looks at what a page draws."""
    box = Box(*page.get_bbox())
    survey = _GraphicsFinder(box)
    parent = _Parent(pdfium.PdfMatrix(), box)
    for index in range(raw.FPDFPage_CountObjects(page.raw)):
        survey.visit(raw.FPDFPage_GetObject(page.raw, index), parent)
    is_diagram = survey.num_segments > MOST_SEGMENTS or survey.num_arrowheads >= LEAST_ARROWHEADS
    is_drawing = is_diagram or _are_ticks(survey.marks, survey.tick_boxes)
    has_any = survey.num_graphics > 0
    return PageGraphics(
        box, survey.strokes, survey.paints, survey.texts, survey.shapes, survey.covered, has_any, is_drawing
    )


def outputs(function: Any, item: Any, kind: Any, count: int) -> tuple[Any, ...]:
    """Calls a PDFium function that gives its results through pointers."""
    values = [kind() for _ in range(count)]
    function(item, *values)
    return tuple([value.value for value in values])


def is_white(colour: Colour) -> bool:
    return min(colour[:3]) >= 250


def is_red(colour: Colour) -> bool:
    red, green, blue, _ = colour
    return red > 120 and max(green, blue) < red / 2 and abs(green - blue) < red / 5  # and not brown or purple


def _is_optional(item: Any, parent: _Parent) -> bool:
    if parent.is_optional or raw.FPDFPageObj_HasTransparency(item):
        return True
    for index in range(raw.FPDFPageObj_CountMarks(item)):
        name = (raw.FPDF_WCHAR * 3)()  # a longer name leaves it empty
        raw.FPDFPageObjMark_GetName(raw.FPDFPageObj_GetMark(item, index), name, ctypes.sizeof(name), ctypes.c_ulong())
        if bytes(name).decode("utf-16-le", "replace") == "OC\0":
            return True
    return False


def _bounds(item: Any, parent: _Parent) -> Box:
    return Box(*parent.matrix.on_rect(*outputs(raw.FPDFPageObj_GetBounds, item, ctypes.c_float, 4)))


def _stroke_width(path: Any, matrix: Any) -> float:
    (width,) = outputs(raw.FPDFPageObj_GetStrokeWidth, path, ctypes.c_float, 1)
    return float(width * abs(matrix.a * matrix.d - matrix.b * matrix.c) ** 0.5)


def _middle_line(box: Box) -> tuple[Point, Point]:
    x = (box.left + box.right) / 2
    y = (box.bottom + box.top) / 2
    return ((box.left, y), (box.right, y)) if box.width > box.height else ((x, box.bottom), (x, box.top))


def _point(segment: Any, matrix: Any) -> Point:
    point: Point = matrix.on_point(*outputs(raw.FPDFPathSegment_GetPoint, segment, ctypes.c_float, 2))
    return point


def _own_matrix(item: Any) -> Any:
    matrix = raw.FS_MATRIX(1, 0, 0, 1, 0, 0)
    raw.FPDFPageObj_GetMatrix(item, matrix)
    return pdfium.PdfMatrix.from_raw(matrix)


def _outlines(path: Any, matrix: Any) -> Iterator[list[Point]]:
    """The points of each connected piece of a path, on the page. A curve gives its control points."""
    points: list[Point] = []
    for index in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        if points and raw.FPDFPathSegment_GetType(segment) == raw.FPDF_SEGMENT_MOVETO:
            yield points
            points = []
        points.append(_point(segment, matrix))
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


def _are_bars(paints: Sequence[Paint], text_middles: NDArray[np.float64]) -> bool:
    """Whether filled boxes are the bars of a chart: of one thickness, from one baseline, and of different lengths."""

    def holds_text(box: Box) -> bool:
        return bool(((text_middles >= box[:2]) & (text_middles <= box[2:])).all(axis=1).any())

    upright = defaultdict(list)
    lying = defaultdict(list)
    for box, _, colour, _, is_box in paints:
        if is_box and not (colour and is_white(colour)):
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
