"""The screen that a request shows: its size, the model's coordinates on it, and which screenshots the model sees."""

import io
import math
from collections.abc import Sequence
from typing import Annotated

from qwenlet.chat.messages import read_part
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import counted
from qwenlet.core.validation import Between
from qwenlet.media.sources import Attachment, inline_bytes
from qwenlet.protocols.bodies import Part

LAST_COORDINATE = 999  # the model's, at the right and the bottom edge
LEAST_KEPT = 3  # screenshots
DROPPED_AT_ONCE = 4
DROPPED = "(An earlier screenshot.)"

Point = tuple[int, int]  # in the client's pixels
Side = Annotated[int, Between(1, 100_000)]  # of a screen, in pixels


class Screen:
    """Follows a conversation from its start, so it always has the size that the screen had at that point."""

    def __init__(self, declared_size: tuple[int, int] | None = None) -> None:
        """A declared size counts even if screenshots have another, as on a display with doubled pixels."""
        self._declared_size = declared_size
        self._latest: Attachment | None = None
        self._latest_size: tuple[int, int] | None = None  # read when it is first needed
        self._screenshots: list[Json] = []  # the very parts that the messages hold

    def with_screenshots(self, parts: Sequence[Part]) -> list[Part]:
        """The parts of an action's result, whose images show the whole screen."""
        return [self._seen(part, is_screenshot=True) for part in parts]

    def with_user_images(self, parts: Sequence[Part]) -> list[Part]:
        """The parts of a user's message. Its images are never dropped, and stand for the screen until it is shown."""
        return [self._seen(part, is_screenshot=False) for part in parts]

    def _seen(self, part: Part, is_screenshot: bool) -> Part:
        image = read_part("A message", part)
        if isinstance(part, str) or isinstance(image, str) or image.kind != "image":
            return part
        detailed = part | {"detail": "original"} if part.get("detail") in (None, "auto") else dict(part)
        if is_screenshot or not self._screenshots:
            self._latest = image
            self._latest_size = None
        if is_screenshot:
            self._screenshots.append(detailed)
        return detailed

    def drop_old_screenshots(self) -> list[str]:
        """Replaces them by a few words in their messages, and returns a notice of that.

        Dropping one changes the prompt from there on. So they go in groups, and between two groups each prompt begins
        with the one before it.
        """
        num_groups = max(len(self._screenshots) - LEAST_KEPT, 0) // DROPPED_AT_ONCE
        dropped = self._screenshots[: num_groups * DROPPED_AT_ONCE]
        for part in dropped:
            part.clear()
            part.update(type="text", text=DROPPED)
        if not dropped:
            return []
        return [f"The oldest {counted(len(dropped), 'screenshot')} were left out. The model still sees every action."]

    def size(self) -> tuple[int, int] | None:
        """The width and height in pixels, if they were declared or the screen has been shown."""
        if self._declared_size:
            return self._declared_size
        if self._latest and not self._latest_size:
            self._latest_size = _size_of(self._latest)
        return self._latest_size

    def to_pixels(self, coordinate: Sequence[float]) -> Point | None:
        """The pixel that the model means, or None while the size is not known."""
        size = self.size()
        if not size:
            return None
        x, y = (min(int(value * side / LAST_COORDINATE), side - 1) for value, side in zip(coordinate, size))
        return x, y

    def from_pixels(self, point: Point) -> list[int] | None:
        """The least coordinates that reach a pixel, or None while the size is not known."""
        size = self.size()
        if not size:
            return None
        return [math.ceil(min(max(value, 0), side) * LAST_COORDINATE / side) for value, side in zip(point, size)]


def _size_of(image: Attachment) -> tuple[int, int]:
    from qwenlet.media.images import image_errors, open_image, upright_size  # Pillow is slow to import

    if not (isinstance(image.source, str) and image.source.startswith("data:")):
        raise RequestError("The computer tool declares no size, so that is read from the screenshot. Send it inline.")
    with image_errors("The screenshot"):
        return upright_size(open_image(io.BytesIO(inline_bytes(image.source, "The screenshot"))))
