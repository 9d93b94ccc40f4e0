"""Still images, upright and on white."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from pillow_heif import HeifImageFile

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.tensors import Bytes
from qwenlet.core.vision import Picture
from qwenlet.media.formats import HEIF, head_of, media_type
from qwenlet.media.sizing import PictureLimits, fitted

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # and no others: some start programs
MAX_PIXELS = 64_000_000  # decoded. A larger JPEG is decoded at a fraction of its size.
LARGE_PIXELS = 16_000_000  # a larger image is shrunk before anything copies it
STRIP_ROWS = 256
SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


@contextmanager
def image_errors(name: str) -> Iterator[None]:
    """Explains what goes wrong while an image is opened or decoded."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name) from None
    except Exception as error:  # the decoders raise all kinds
        reason = "it is of none of these kinds" if isinstance(error, UnidentifiedImageError) else str(error)[:200]
        raise RequestError(
            f"{name} cannot be read as JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC: {reason}. Save it again."
        ) from error


def _too_large(name: str) -> RequestError:
    return RequestError(f"{name} has over {MAX_PIXELS // 10**6} million pixels. Scale it down.")


def open_image(file: BinaryIO) -> Image.Image:
    """Reads an image's header. Its pixels are decoded when they are first used."""
    if media_type(head_of(file)) == HEIF:
        # The plugin is not registered, since that would change Pillow for the caller's program too.
        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    return Image.open(file, formats=FORMATS)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The width and height once the EXIF orientation is applied."""
    if image.format in ("TIFF", "HEIF"):  # their sizes are upright already
        return image.size
    if image.format == "PNG" and "exif" not in image.info and image.width * image.height > MAX_PIXELS:
        return image.size  # Pillow would decode it, to look for EXIF behind the pixels
    if image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS:
        return image.height, image.width
    return image.size


def _white_level(image: Image.Image) -> float:
    """The value that is white in an image of integers or floats, which Pillow would clip at 255."""
    if image.mode.startswith("I;16"):
        return 65535
    brightest = image.getextrema()[1]
    assert not isinstance(brightest, tuple)
    if brightest > 255:
        return 65535
    return 255 if brightest > 1 else 1


def _on_white(image: Image.Image, whole: Image.Image) -> Image.Image:
    """An image, or a part of a `whole` one, in 8-bit RGB."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32)) * (255 / _white_level(whole))
        image = Image.fromarray(values.clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def resized(image: Image.Image, size: tuple[int, int]) -> Bytes:
    """An image's RGB pixels at a size, [height, width, 3]."""
    return np.asarray(_on_white(image, image).resize(size, Image.Resampling.BICUBIC))


def _shrunk(image: Image.Image, factor: int) -> Image.Image:
    """Divides an image's sides by a factor, strip by strip, so that it is never copied whole."""
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    num_rows = factor * math.ceil(STRIP_ROWS / factor)
    for top in range(0, image.height, num_rows):
        strip = image.crop((0, top, image.width, min(top + num_rows, image.height)))
        small.paste(_on_white(strip, image).reduce(factor), (0, top // factor))
    small.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return small


def upright_pixels(image: Image.Image, size: tuple[int, int], name: str) -> Bytes:
    """Decodes an image that `open_image` gave, and returns its pixels upright, at a size."""
    if image.width * image.height > LARGE_PIXELS:
        image.draft(None, (2 * min(size), 2 * min(size)))
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    image.load()
    num_pixels = image.width * image.height
    excess = math.sqrt(num_pixels / math.prod(size))
    if num_pixels > LARGE_PIXELS and excess > 1.5:
        image = _shrunk(image, max(2, int(excess / 2)))
    ImageOps.exif_transpose(image, in_place=True)
    return resized(image, size)


def read_image(source: BinaryIO | Image.Image, name: str, limits: PictureLimits) -> Picture:
    """An image file or a Pillow image, as the model sees it."""
    with image_errors(name):
        if not isinstance(source, Image.Image):
            image = open_image(source)
            size = fitted(*upright_size(image), limits.image_pixels)
            return Picture(upright_pixels(image, size, name)[None])
        if source.width * source.height > MAX_PIXELS:
            raise _too_large(name)
        size = fitted(*upright_size(source), limits.image_pixels)
        return Picture(resized(ImageOps.exif_transpose(source), size)[None])


def box_to_pixels(box: Sequence[float], image: "str | os.PathLike[str] | BinaryIO | Image.Image") -> tuple[int, ...]:
    """The model's (left, top, right, bottom) or (x, y), from 0 to 1000, as pixels of the image when it is upright."""
    with image_errors("The image"):
        if isinstance(image, Image.Image):
            size = upright_size(image)
        elif isinstance(image, str | os.PathLike):
            with Path(image).open("rb") as file:
                size = upright_size(open_image(file))
        else:
            size = upright_size(open_image(image))
    within = [min(max(value, 0), 1000) for value in box]
    return tuple(round(value * size[index % 2] / 1000) for index, value in enumerate(within))
