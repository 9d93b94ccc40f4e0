"""Still images, upright and on white."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.tensors import Bytes
from qwenlet.core.vision import Picture
from qwenlet.media.sizing import Limits, fitted

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")  # and no others: some start programs
MAX_PIXELS = 64_000_000  # decoded. A larger JPEG is decoded at a fraction of its size.

pi_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@contextmanager
def _opened(source: "BinaryIO | Image.Image | str | os.PathLike[str]", name: str) -> Iterator[Image.Image]:
    try:
        if isinstance(source, Image.Image):
            yield source
        else:
            with Image.open(source, formats=FORMATS) as image:
                yield image
    except (Error, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:  # the decoders raise all kinds
        reason = "it is of none of these kinds" if isinstance(error, UnidentifiedImageError) else str(error)[:200]
        raise RequestError(
            f"{name} cannot be read as JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC: {reason}. Save it again."
        ) from error


def _too_large(name: str) -> RequestError:
    return RequestError(f"{name} has over {MAX_PIXELS // 10**6} million pixels. Scale it down.")


def _upright_size(image: Image.Image) -> tuple[int, int]:
    turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (
        5,
        6,
        7,
        8,
    )  # TIFF's size is upright
    return (image.height, image.width) if turned else image.size


def resized(image: Image.Image, size: tuple[int, int]) -> Bytes:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        top = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray((values * (255 / top)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image, layer = Image.new("RGB", image.size, "white"), image.convert("RGBA")
        image.paste(layer, mask=layer)
    return np.asarray((image if image.mode == "RGB" else image.convert("RGB")).resize(size, Image.Resampling.BICUBIC))


def read_image(source: BinaryIO | Image.Image, name: str, limits: Limits) -> Picture:
    with _opened(source, name) as image:
        if image is not source and image.width * image.height > MAX_PIXELS and image.format not in ("JPEG", "MPO"):
            raise _too_large(name)
        size = fitted(*_upright_size(image), limits.image_pixels)
        if image is not source and image.width * image.height > MAX_PIXELS // 4:
            image.draft(None, (2 * min(size),) * 2)
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(name)
        return Picture(resized(ImageOps.exif_transpose(image), size)[None])


def box_to_pixels(box: Sequence[float], image: "str | os.PathLike[str] | BinaryIO | Image.Image") -> tuple[int, ...]:
    """The model's (left, top, right, bottom) or (x, y), from 0 to 1000, as pixels of the image when it is upright."""
    with _opened(image, "The image") as opened:
        size = _upright_size(opened)
    return tuple(round(min(max(value, 0), 1000) * size[index % 2] / 1000) for index, value in enumerate(box))
