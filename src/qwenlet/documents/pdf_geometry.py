"""Boxes on a PDF page, and the frames of reference in which its text stands upright."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from qwenlet.documents.pages import PageBox

Point = tuple[float, float]


class Box(NamedTuple):
    """A rectangle in the page's own coordinates: in points, with y upwards."""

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

    @property
    def corners(self) -> list[Point]:
        return [(self.left, self.bottom), (self.right, self.bottom), (self.right, self.top), (self.left, self.top)]

    @classmethod
    def around(cls, points: Sequence[Point]) -> "Box":
        xs, ys = zip(*points)
        return cls(min(xs), min(ys), max(xs), max(ys))

    def within(self, other: "Box") -> "Box":
        """The part that lies in another box. Its width or height is negative if there is none."""
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))


class Frame(NamedTuple):
    """Coordinates in which some text is upright: x runs along its lines, and y from one line down to the next."""

    along: Point
    down: Point

    @classmethod
    def turned(cls, degrees: float, is_mirrored: bool) -> "Frame":
        cosine = math.cos(math.radians(degrees))
        sine = math.sin(math.radians(degrees))
        return cls((cosine, sine), (-sine, cosine) if is_mirrored else (sine, -cosine))

    def from_page(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Takes numbers or arrays."""
        return x * self.along[0] + y * self.along[1], x * self.down[0] + y * self.down[1]

    def to_page(self, x: float, y: float) -> Point:
        return x * self.along[0] + y * self.down[0], x * self.along[1] + y * self.down[1]

    def flipped(self) -> "Frame":
        """The frame in which x runs the other way, as right-to-left text does."""
        return Frame((-self.along[0], -self.along[1]), self.down)


def upright_box(box: Box, crop: Box, rotation: int) -> PageBox:
    """A box from 0 to 1000 of the page as it is shown: cropped, and turned clockwise by `rotation` degrees."""
    xs = [(x - crop.left) / max(crop.width, 1) for x in (box.left, box.right)]
    ys = [(crop.top - y) / max(crop.height, 1) for y in (box.top, box.bottom)]
    for _ in range(rotation // 90):
        xs, ys = [1 - y for y in ys], xs
    left, top, right, bottom = (round(1000 * min(max(side, 0), 1)) for side in (min(xs), min(ys), max(xs), max(ys)))
    return left, top, right, bottom
