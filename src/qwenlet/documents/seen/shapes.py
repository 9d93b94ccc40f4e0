"""How the shapes of a slide lie over each other. Lengths are in points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qwenlet.documents.seen.looks import Color

COVERED_SHARE = 0.95
LEAST_BAR_POINTS = 8  # a dark box that is thinner is a rule, and hides no word
MOST_BAR_BRIGHTNESS = 32


class Box(NamedTuple):
    left: float
    top: float
    width: float
    height: float

    def share_within(self, other: "Box") -> float:
        """How much of this box lies in another."""
        width = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        height = min(self.top + self.height, other.top + other.height) - max(self.top, other.top)
        return width * height / (self.width * self.height) if width > 0 and height > 0 else 0.0


@dataclass(frozen=True)
class Shape:
    """A shape, a picture or a table."""

    box: Box | None  # None if it is unknown, turned or animated
    is_painted: bool
    fill: Color | None = None  # if it is one opaque colour
    is_rectangle: bool = False
    has_text: bool = False


def ground_of(shape: Shape, below: Sequence[Shape], page: Color | None) -> Color | None:
    """The colour behind a shape's text, if it is known to be one."""
    if shape.is_painted:
        return shape.fill
    for other in reversed(below):
        if not other.is_painted:
            continue
        if not (shape.box and other.box):
            return None
        if share := shape.box.share_within(other.box):
            return other.fill if other.is_rectangle and share >= COVERED_SHARE else None
    return page


def is_out_of_sight(shape: Shape, above: Sequence[Shape], slide: Box | None) -> bool:
    """Whether a shape is off its slide or under an opaque box.

    A black bar within a text counts too: which of its words the bar hides cannot be told without laying them out.
    """
    box = shape.box
    if not (box and box.width > 0 and box.height > 0):
        return False
    if slide and not box.share_within(slide):
        return True
    for other in above:
        if not (other.box and other.fill and other.is_rectangle):
            continue
        if box.share_within(other.box) >= COVERED_SHARE:
            return True
        is_bar = max(other.fill) <= MOST_BAR_BRIGHTNESS and min(other.box[2:]) >= LEAST_BAR_POINTS
        if is_bar and shape.has_text and not other.has_text and other.box.share_within(box) > 0.5:
            return True
    return False
