"""Pictures as a document's figures: the pages of an image file, and the images that a document embeds."""

import io
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import BinaryIO

from PIL import ExifTags, Image

from qwenlet.core.errors import RequestError
from qwenlet.documents.pages import (
    PICTURE_LEFT_OUT,
    SMALL_PICTURE_LEFT_OUT,
    Figure,
    LazyPage,
    Page,
    ReadOptions,
    page_numbers,
)
from qwenlet.documents.seen.looks import with_marks
from qwenlet.media.images import SIDEWAYS, image_errors, open_image, upright_pixels, upright_size
from qwenlet.media.sizing import MAX_ASPECT, fitted

MAX_FRAMES = 20_000
THUMBNAIL = 1  # the bit of a TIFF frame's NewSubfileType that marks a smaller copy of another frame
LEAST_PIXELS = 40_000  # a picture with fewer is taken for a logo or an icon
LEAST_SIDE = 32
MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use
LINKED_PICTURE = "A picture that is only linked is left out, since a document may not open anything else."
UNREADABLE_PICTURE = (
    "A drawing or an embedded object that cannot be shown (such as EMF, WMF or SVG) is left out. "
    "Export the file as a PDF to include it."
)


@dataclass
class PageBuilder:
    """Collects one page's figures and notices while its Markdown is written."""

    reading: ReadOptions
    notices: list[str] = field(default_factory=list)
    _figures: list[Figure] = field(default_factory=list)
    _labels: dict[bytes, str] = field(default_factory=dict)  # of the pictures so far, so that each is given once
    _needs_picture: bool = False

    def picture(self, data: bytes | None, description: str) -> str:
        """Returns the text that stands for a picture. `data` is None if the document only links to it."""
        description = " ".join(description.split())
        described = f"[Picture: {description}]" if description else ""
        if data is None:
            self.notices.append(LINKED_PICTURE)
            return described
        if data in self._labels:
            return self._labels[data]
        self._labels[data] = described
        try:
            figure = self._figure(data)
        except RequestError:
            self.notices.append(UNREADABLE_PICTURE)
            return described
        if not figure:
            return described
        self._figures.append(figure)
        number = len(self._figures)
        self._labels[data] = f"[Picture {number}: {description}]" if description else f"[Picture {number}]"
        return self._labels[data] + MARK

    def has_seen(self, data: bytes) -> bool:
        """Whether this picture is already on the page, or was left out of it."""
        return data in self._labels

    def _figure(self, data: bytes) -> Figure | None:
        with image_errors("It"):
            image = open_image(io.BytesIO(data))
            short, long = sorted(upright_size(image))
            is_line = short < 4 or long > MAX_ASPECT * short
            is_small = short * long < LEAST_PIXELS or short < LEAST_SIDE
            if is_line:
                return None
            if is_small and self.reading.mode in ("auto", "text"):
                self.notices.append(SMALL_PICTURE_LEFT_OUT)
                return None
            self._needs_picture = True
            if self.reading.mode == "text":
                self.notices.append(PICTURE_LEFT_OUT)
                return None
            return figure_of(image, self.reading)

    def page(self, markdown: str, number: int | None = None) -> Page:
        """Makes the page. Each figure follows the paragraph or table that holds its label."""
        content: list[str | Figure] = []
        figures = iter(self._figures)
        paragraphs = []
        for paragraph in with_marks(markdown).strip("\n").split("\n\n"):
            paragraphs.append(paragraph.replace(MARK, ""))
            if own_figures := list(islice(figures, paragraph.count(MARK))):
                content += ["\n\n".join(paragraphs), *own_figures]
                paragraphs = []
        rest = "\n\n".join(paragraphs)
        if rest.strip():
            content.append(rest)
        content += figures
        return Page(content, number, list(dict.fromkeys(self.notices)), self._needs_picture)


def open_scan(file: BinaryIO, reading: ReadOptions) -> list[LazyPage]:
    """The chosen pages of an image file: each frame of a TIFF is a page, and any other image is one."""
    with image_errors(reading.subject):
        image = open_image(file)
        frames = _page_frames(image) if image.format == "TIFF" else [0]
    numbers = page_numbers(reading.pages, len(frames), reading.subject)
    if len(frames) == 1:
        return [partial(_page, image, frames[0], None, reading)]
    return [partial(_page, image, frames[number - 1], number, reading) for number in numbers]


def _page_frames(image: Image.Image) -> list[int]:
    frames: list[int] = []
    for index in range(MAX_FRAMES):
        try:
            image.seek(index)
        except EOFError:
            return frames or [0]
        if not image.getexif().get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL:
            frames.append(index)
    raise ValueError(f"it has over {MAX_FRAMES:,} pages")


def _page(image: Image.Image, frame: int, number: int | None, reading: ReadOptions) -> Page:
    if reading.mode == "text":
        return Page([], number, [PICTURE_LEFT_OUT], needs_picture=True)
    with image_errors(reading.subject):
        if image.format == "TIFF":
            image.seek(frame)
        figure = figure_of(image, reading, whole_page=True)
        animated = image.format in ("GIF", "WEBP", "PNG", "AVIF") and getattr(image, "is_animated", False)
    notices = ["Only the first frame of the animation is given."] if animated else []
    return Page([figure], number, notices, needs_picture=True)


def figure_of(image: Image.Image, reading: ReadOptions, whole_page: bool = False) -> Figure:
    """Measures an image that is not yet decoded, and draws it if the reading asks for that."""
    width, height = upright_size(image)
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) not in SIDEWAYS:
        across, down = map(float, image.info.get("dpi", (1, 1)))
        if down > 0 and 0.25 <= across / down <= 4:  # a fax has half as many lines to the inch as dots
            height = max(1, round(height * across / down))
    if not reading.pixels:
        return Figure(width, height, whole_page=whole_page)
    pixels = upright_pixels(image, fitted(width, height, reading.pixels), reading.subject)
    return Figure(width, height, pixels, whole_page)
