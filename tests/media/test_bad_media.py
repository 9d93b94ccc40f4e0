"""Damaged and hostile files get an error that names a cause and a fix."""

import re

import pytest
from helpers import DATA, prompt_of
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import DOCUMENTS, UPRIGHT, claimed_png, pdf, saved, video, with_part, zipped
from PIL import Image

import qwenlet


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
        (with_part("file", zipped({"mimetype": "x"})), "is an archive.*Unpack it"),
        (with_part("file", b"PK\x03\x04 and nothing"), "damaged archive"),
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
SAMPLES += [
    ("file", (DOCUMENTS / name).read_bytes())
    for name in ("filled-form.pdf", "ledger.xlsx", "deck.pptx", "invoice.eml", "letter.rtf", "three-page-fax.tif")
]

# What damage can lead to: each cause with the fix that belongs to it.
CLEAR_ERRORS = [
    r"cannot be read as JPEG, .* or HEIC: \S.*\. Save it again\.",
    r"cannot be read as an MP4, .* video of up to 8K: \S.*\. Export it again\.",
    r"cannot be read as a PDF\. Export it again\.",
    r"cannot be read as a Word, .* file: \S.*\. Save it again\.",
    r"is a damaged archive: \S.*\. Save it again\.",
    r"is an archive, and not a Word, .*\. Unpack it, or export it as a PDF\.",
    r"is too large once it is unpacked.*\. Split it, or save a sheet as CSV\.",
    r"is neither text nor a PDF .*\. Save it as one of those first, or give --encoding if it is text\.",
    r"is not all UTF-8, and its encoding is not sure\. .* give --encoding, .*\.",
    r"has over 64 million pixels\. Scale it down\.",
    r"is over 200 times as long as it is wide\. Crop it\.",
]
PYTHON_LEAKS = r"NoneType|not subscriptable|has no attribute|index out of range|to unpack|by zero|Error\(|: '\w+'\."


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400)
@given(st.sampled_from(SAMPLES), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), min_size=1, max_size=5))
def test_damaged_media_is_read_or_gives_a_cause_and_a_fix(tiny, sample, edits):
    kind, whole = sample
    data = bytearray(whole)
    for place, byte in edits:
        data[int(place * (len(data) - 1))] = byte
    try:
        assert prompt_of(tiny, with_part(kind, bytes(data))).ids
    except qwenlet.Error as error:
        assert any(re.search(f"{pattern}$", str(error), re.DOTALL) for pattern in CLEAR_ERRORS), error
        assert not re.search(PYTHON_LEAKS, str(error))
