"""Videos as people have them."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media_files import LIMITS, UPRIGHT, saved, video
from PIL import Image

import qwenlet
from qwenlet.media.sizing import PictureLimits
from qwenlet.media.video import choose_frames, video_pairs


def read_video(file, name, limits):
    return list(video_pairs(name, limits, file))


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
    assert choose_frames(np.arange(num_frames) / fps, PictureLimits((1, 1), (4096, 25165824), 2))[:count] == expected


def test_a_video_cannot_name_other_files(tmp_path, monkeypatch):
    (tmp_path / "own.mp4").write_bytes(video("mp4", "mpeg4", range(5)))
    monkeypatch.chdir(tmp_path)
    for playlist in (
        "ffconcat version 1.0\nfile own.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nown.mp4\n#EXT-X-ENDLIST\n",
    ):
        with pytest.raises(qwenlet.Error, match="cannot be read as an MP4"):
            read_video(io.BytesIO(playlist.encode()), "it", LIMITS)


def test_a_decoder_that_takes_over_a_video_gives_the_same_pairs():
    data = video("mp4", "libx264", range(120), shades=range(0, 240, 2))
    whole = read_video(io.BytesIO(data), "it", LIMITS)
    rest = video_pairs("it", LIMITS, io.BytesIO(data), num_skipped=7)
    assert [(pair.seconds, pair.key) for pair in rest] == [(pair.seconds, pair.key) for pair in whole[7:]]
