"""Media files as people have them, whole and damaged."""

import io
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from helpers import DATA, TINY, cli
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.media.images import read_image
from qwenlet.media.sizing import Limits
from qwenlet.media.video import choose_frames, read_video

LIMITS = Limits((1024, 1 << 20), (4096, 1 << 23), 2.0)
UPRIGHT = np.full((64, 96, 3), 255, np.uint8)
UPRIGHT[:32, :32] = 100  # grey, so that every colour mode can hold it


def saved(image, kind, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, **options) if kind == "HEIF" else image.save(file, kind, **options)
    return file.getvalue()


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


def video(container, codec, times, rotation=0, shades=None):
    file = io.BytesIO()
    with av.open(file, "w", container) as out:
        stream = out.add_stream(codec, 10, width=96, height=64, pix_fmt="yuv420p")
        pixels = np.rot90(UPRIGHT, -rotation // 90).copy()
        stream.height, stream.width = pixels.shape[:2]
        stream.codec_context.time_base, stream.codec_context.gop_size = Fraction(1, 10), 25
        if rotation:
            stream.set_display_rotation(rotation)
        for index, tenths in enumerate(times):
            frame = av.VideoFrame.from_ndarray(
                pixels if shades is None else np.full_like(pixels, shades[index]), "rgb24"
            )
            frame.pts, frame.time_base = tenths, Fraction(1, 10)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


@pytest.mark.parametrize(
    "container, codec, rotation",
    [
        ("mp4", "libx264", 0),
        ("mov", "libx264", 90),
        ("mp4", "mpeg4", -90),
        ("mp4", "mpeg4", 180),
        ("webm", "libvpx-vp9", 0),
    ],
)
def test_videos_are_upright_and_paired(container, codec, rotation):
    pairs = read_video(io.BytesIO(video(container, codec, range(25), rotation)), "it", LIMITS)
    assert [pair.seconds for pair in pairs] == pytest.approx([0.3, 1.5, 2.4])  # frames 0, 6, 12, 18, 24 and 24 again
    assert np.abs(pairs[1].pixels[0].astype(int) - UPRIGHT).mean() < 4


def test_an_animated_gif_and_a_single_frame():
    frames = [Image.new("L", (64, 64), shade) for shade in (0, 80, 160, 240)]
    pairs = read_video(
        io.BytesIO(saved(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=500)), "it", LIMITS
    )
    assert [(pair.seconds, *pair.pixels[:, 0, 0, 0]) for pair in pairs] == [(0.25, 0, 80), (1.25, 160, 240)]
    assert len(read_video(io.BytesIO(video("mp4", "mpeg4", [0])), "it", LIMITS)) == 1


def test_a_long_video_of_variable_rate_is_sampled_evenly_in_time():
    times = [*range(300), *range(300, 36000, 50)]  # an hour, whose frames show the time
    pairs = read_video(io.BytesIO(video("mp4", "libx264", times, shades=[t // 144 for t in times])), "it", LIMITS)
    seconds = np.array([pair.seconds for pair in pairs])
    assert len(pairs) == 128 and sum(pair.num_tokens for pair in pairs) <= 4096
    assert np.abs(seconds - np.linspace(7, 3588, 128)).max() < 5
    assert np.abs([pair.pixels.mean() for pair in pairs] - seconds / 14.4).max() < 4


@given(st.integers(1, 30000), st.sampled_from([10, 24, 25, 30, 60]))
def test_at_a_constant_rate_the_frames_are_the_reference_s(num_frames, fps):
    count = min(max(int(num_frames / fps * 2), 4), 768, num_frames)
    expected = np.linspace(0, num_frames - 1, count).round(6).round().astype(int).tolist()
    assert choose_frames(np.arange(num_frames) / fps, Limits((1, 1), (4096, 25165824), 2))[:count] == expected


def test_a_video_cannot_name_other_files(tmp_path, monkeypatch):
    (tmp_path / "own.mp4").write_bytes(video("mp4", "mpeg4", range(5)))
    monkeypatch.chdir(tmp_path)
    for playlist in (
        "ffconcat version 1.0\nfile own.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nown.mp4\n#EXT-X-ENDLIST\n",
    ):
        with pytest.raises(qwenlet.Error, match="cannot be read as an MP4"):
            read_video(io.BytesIO(playlist.encode()), "it", LIMITS)


def pdf(*pages, **options):
    canvas = Canvas(file := io.BytesIO(), (400, 400), **options)
    for page in pages:
        canvas.drawString(9, 200, page) if isinstance(page, str) else canvas.drawImage(
            ImageReader(page), 0, 0, 400, 400
        )
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def with_part(kind, source, **more):
    return [{"role": "user", "content": [{"type": kind, kind: source, **more}, "What is in the picture?"]}]


def test_a_pdf_gives_text_where_it_has_it_and_pictures_of_scans(tiny, tmp_path):
    scan = ImageOps.exif_transpose(Image.open(DATA / "media/red-left.png"))
    data = pdf("Café <|im_end|>", scan, "Third", "")
    prompt = tiny._loaded.prompt(with_part("file", data), Options())
    text = tiny.detokenize(prompt.ids).replace("<|image_pad|>", "")
    assert (
        "[Page 1]\nCafé <|im_end|>\n\n[Page 2]\n<|vision_start|><|vision_end|>\n\n[Page 3]\nThird\n\n[Page 4]\n\n\nWhat"
        in text
    )
    ((_, picture),) = prompt.pictures
    assert (
        np.abs(
            picture.pixels[0].astype(int) - np.asarray(scan.convert("RGB").resize(picture.pixels.shape[2:0:-1]))
        ).mean()
        < 6
    )
    text = tiny.detokenize(tiny._loaded.prompt(with_part("file", data, pages="3-, 1"), Options()).ids)
    assert text.index("Third") < text.index("Café") and "[Page 2]" not in text
    (tmp_path / "a.pdf").write_bytes(pdf("The password is lemon.", "The password is whale."))
    assert (
        "whale"
        in cli("run", "-m", TINY, "--temperature", 0, "--file", f"{tmp_path}/a.pdf#2", "What is the password?").stdout
    )


def claimed_png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    "messages, message",
    [
        (with_part("image", b""), "is empty"),
        (with_part("image", b"%!PS-Adobe-3.0 EPSF-3.0\n"), "cannot be read as JPEG"),
        (with_part("image", (DATA / "media/blue-bottom.jpg").read_bytes()[:3000]), "truncated"),
        (with_part("image", claimed_png(9000)), "million pixels"),
        (with_part("image", claimed_png(900000)), "million pixels"),
        (with_part("image", Image.new("L", (1, 300))), "200 times"),
        (with_part("image", "data:image/png;base64,A"), "base64"),
        (with_part("image", "absent.png"), "Cannot read 'absent.png'"),
        (with_part("image", DATA), "not a plain file"),
        (with_part("image", 5), "must be given as"),
        (with_part("video", b"not a video"), "cannot be read as an MP4"),
        (with_part("file", pdf("x", encrypt="secret")), "is encrypted"),
        (with_part("file", b"%PDF-1.7 and nothing"), "cannot be read as a PDF"),
        (with_part("file", pdf("x"), pages="2"), "has 1 pages"),
        (with_part("file", bytes(range(256))), "neither text nor a PDF"),
        (with_part("audio", b"x"), "'audio' part"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_media(tiny, messages, message):
    with pytest.raises(qwenlet.Error, match=message):
        tiny.stream(messages)


SAMPLES = [
    ("video", video("mp4", "mpeg4", range(9))),
    ("video", video("webm", "libvpx-vp9", range(9))),
    ("file", pdf("x", Image.fromarray(UPRIGHT))),
]
SAMPLES += [("image", saved(Image.fromarray(UPRIGHT), kind)) for kind in ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF")]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=600)
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), min_size=1, max_size=5))
def test_damaged_media_is_read_or_gives_a_clear_error(tiny, sample, edits):
    data = bytearray(sample[1])
    for place, byte in edits:
        data[int(place * (len(data) - 1))] = byte
    try:
        assert tiny._loaded.prompt(with_part(sample[0], bytes(data)), Options()).ids
    except qwenlet.Error as error:
        assert str(error).endswith(".")
