"""Images as documents: each frame of a TIFF is a page, and any other image is one page."""

from functools import partial
from typing import BinaryIO

from PIL import ExifTags, Image

from qwenlet.documents.pages import PICTURE_LEFT_OUT, Figure, LazyPage, Page, ReadOptions
from qwenlet.documents.ranges import page_numbers
from qwenlet.media.images import SIDEWAYS, image_errors, open_image, upright_pixels, upright_size
from qwenlet.media.sizing import fitted

MAX_FRAMES = 20_000
THUMBNAIL = 1  # the bit of a TIFF frame's NewSubfileType that marks a smaller copy of another frame


def open_scan(file: BinaryIO, reading: ReadOptions) -> list[LazyPage]:
    """The chosen pages of an image file."""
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
