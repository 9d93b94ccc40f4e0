"""A GGUF file with a damaged header runs, or is refused with its cause and a fix."""

import re
import struct

import gguf
import pytest
from helpers import TINY_FUSED, rewrite_gguf
from hypothesis import given, settings
from hypothesis import strategies as st

import qwenlet

# Each names the setting, the tensor or the byte that is at fault. An exception's own words match none.
CAUSES = [
    r"is cut off or corrupt: (it does not start|its GGUF version is \d+|it claims \d|its header runs past byte \d)",
    r"is cut off or corrupt: (it has a setting of the unknown type \d|it has two tensors called)",
    r"is cut off or corrupt: .* (claims \d+ dimensions|has the shape \(|ends at byte \d)",
    r"has tensors of GGUF type \d",
    r"holds a model of the kind ['\"]",
    r"lacks the (setting '[\w.]+'|tensor [\w.]+)\.",
    r"has a bad setting: ([a-z_.]+ is |tokenizer\.ggml\.\w+ |-?\d+ layers)",
    r"sets .* to .*, which changes what the model computes",
    r"has the tensor .*, which qwenlet cannot apply",
    r", [\w.]+ has the shape \(.* and should have \(",
    r"^The model's (\w+ is |\w+ sizes do not fit|rope settings|number of layers or its norm epsilon)",
    r"^The model's tokenizer is of the kind ['\"]",
]
# It ends by saying what to do, or what would be accepted.
FIX = r"[.;] (Delete it and download it again|Download (it|the whole model) again|Use |qwenlet (runs|reads) )[^\n]*$"


def is_clear(message):
    return any(re.search(cause, message, re.DOTALL) for cause in CAUSES) and bool(re.search(FIX, message))


@pytest.mark.parametrize(
    "message",
    [
        "Something went wrong.",
        "m.gguf lacks the tensor output_norm.",
        "m.gguf has a bad setting: list index out of range. Download it again.",
        "m.gguf has a bad setting: 'int' object is not subscriptable. Download it again.",
    ],
)
def test_a_message_without_a_cause_or_a_fix_is_not_clear(message):
    assert not is_clear(message)


def assert_runs_or_is_refused_clearly(path):
    try:
        with qwenlet.load(path, threads=1) as model:
            assert 1 <= model.chat("Count to 3.", max_tokens=2).usage.completion_tokens <= 2
    except qwenlet.Error as error:
        assert is_clear(str(error)), str(error)


WHOLE = TINY_FUSED.read_bytes()
HEADER_END = int(gguf.GGUFReader(TINY_FUSED).data_offset)
# The settings and the tensor table lie at the header's two ends, with the vocabulary between them.
places = st.integers(0, 1800) | st.integers(HEADER_END - 3000, HEADER_END) | st.integers(0, HEADER_END)
patches = st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 8, bytes(8), struct.pack("<Q", 1 << 40)])


@settings(max_examples=300)
@given(st.lists(st.tuples(places, patches), min_size=1, max_size=3), st.none() | st.none() | places)
def test_a_fuzzed_gguf_file_runs_or_gives_a_clear_error(tmp_path, edits, cut):
    data = bytearray(WHOLE)
    for place, patch in edits:
        data[place : place + len(patch)] = patch
    (tmp_path / "fuzzed.gguf").write_bytes(data[:cut])
    assert_runs_or_is_refused_clearly(tmp_path / "fuzzed.gguf")


KEYS = [key for key in gguf.GGUFReader(TINY_FUSED).fields if key.startswith(("qwen35.", "tokenizer.ggml."))]


@settings(max_examples=40)
@given(st.sampled_from(KEYS), st.sampled_from([None, 0, -1, 10**6, 0.5, "x", [0], ["x"]]))
def test_so_does_a_sound_file_with_one_odd_value(tmp_path, key, value):
    assert_runs_or_is_refused_clearly(rewrite_gguf(TINY_FUSED, tmp_path / "odd.gguf", {key: value}))
