"""Images as people have them."""

import io

import numpy as np
import pytest
from media_files import LIMITS, UPRIGHT, saved
from PIL import Image, ImageOps

import qwenlet
from qwenlet.media import images
from qwenlet.media.images import open_image, read_image


def assert_upright(pixels):
    assert pixels.shape == UPRIGHT.shape and np.abs(pixels.astype(int) - UPRIGHT).mean() < 2


@pytest.mark.parametrize(
    "kind, mode",
    [
        *((kind, "RGB") for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")),
        ("JPEG", "CMYK"),
        ("JPEG", "L"),
        ("PNG", "P"),
        ("PNG", "LA"),
    ],
)
def test_formats_and_modes(kind, mode):
    image = Image.fromarray(UPRIGHT).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert_upright(read_image(io.BytesIO(saved(image, kind)), "it", LIMITS).pixels[0])


def test_transparency_is_white_and_16_bits_are_scaled():
    clear = np.dstack((np.where(UPRIGHT == 255, 7, UPRIGHT), (UPRIGHT[:, :, 0] != 255) * 255)).astype(np.uint8)
    palette = saved(Image.fromarray(clear[:, :, 0]).convert("P"), "GIF", transparency=7, optimize=False)
    deep = Image.fromarray(UPRIGHT[:, :, 0].astype(np.uint16) * 257)
    for data in (saved(Image.fromarray(clear), "PNG"), palette, saved(deep, "PNG"), saved(deep, "TIFF")):
        assert_upright(read_image(io.BytesIO(data), "it", LIMITS).pixels[0])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation, degrees", [(3, 180), (6, 90), (8, 270)])
def test_exif_rotation_and_boxes(kind, orientation, degrees):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(Image.fromarray(UPRIGHT).rotate(degrees, expand=True), kind, exif=exif.tobytes())
    assert_upright(read_image(io.BytesIO(data), "it", LIMITS).pixels[0])
    assert qwenlet.box_to_pixels([0, 0, 333, 500], io.BytesIO(data)) == (0, 0, 32, 32)


def test_a_phone_photo_keeps_to_the_token_limit():
    picture = read_image(io.BytesIO(saved(Image.new("RGB", (8064, 6048)), "JPEG")), "it", LIMITS)
    assert picture.grid == (27, 36)


def gradient(width, height):
    across, down = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([across, down, 255 - across]).astype(np.uint8))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("size, tile_size", [((29, 101), 0), ((300, 200), 128)])
def test_heic_is_put_together_cropped_turned_and_mirrored(size, tile_size, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = saved(gradient(*size), "HEIF", exif=exif.tobytes(), tile_size=tile_size, quality=90, chroma=444)
    assert (b"grid" in data) == bool(tile_size)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(gradient(*size), "PNG", exif=exif))))
    pixels = images.upright_pixels(open_image(io.BytesIO(data)), expected.size, "it")
    assert np.abs(pixels.astype(int) - np.asarray(expected)).mean() < 1


def test_a_transparent_heic_is_put_on_white():
    clear = np.dstack((np.full_like(UPRIGHT, 100), (UPRIGHT[:, :, 0] != 255) * 255)).astype(np.uint8)
    assert_upright(read_image(io.BytesIO(saved(Image.fromarray(clear), "HEIF", quality=95)), "it", LIMITS).pixels[0])


@pytest.mark.parametrize("kind, mode", [("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB"), ("HEIF", "RGB")])
def test_a_large_image_is_shrunk_to_the_same_picture(monkeypatch, kind, mode):
    monkeypatch.setattr(images, "LARGE_PIXELS", 1000)
    monkeypatch.setattr(images, "STRIP_ROWS", 16)
    original = gradient(640, 384).convert(mode)
    exif = Image.Exif()
    exif[274] = 6
    data = saved(original, kind, exif=exif.tobytes())
    expected = original.rotate(-90, expand=True).convert("RGB").resize((96, 160), Image.Resampling.BICUBIC)
    pixels = images.upright_pixels(open_image(io.BytesIO(data)), (96, 160), "it")
    assert np.abs(pixels.astype(int) - np.asarray(expected)).mean() < 2
