"""A video to pairs of frames. Only the chosen frames are kept, and only once they are small."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, BinaryIO, NoReturn

import av
import numpy as np
from numpy.typing import NDArray

from qwenlet.core.errors import RequestError
from qwenlet.core.vision import TOKEN_SIDE, Picture
from qwenlet.media.images import resized
from qwenlet.media.sizing import TOKEN_PIXELS, PictureLimits, fitted

# Playlists and scripts, which name other files or URLs, are not among these.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,gif,avi,mpegts,ogg", "protocol_whitelist": "none"}
MAX_FRAME_PIXELS = 8192 * 4352
LEAST_FRAMES = 4
MOST_FRAMES = 768
SEEK_SECONDS = 2  # a keyframe that is nearer than this is reached by decoding
NUM_THREADS = 4  # each holds frames of its own
LEAST_PAIR_TOKENS = 32  # a long video gets fewer frames before it gets smaller ones than this


@dataclass(frozen=True)
class _Timeline:
    """When a video's frames are shown."""

    timestamps: list[int]  # ascending, in the stream's own unit
    keyframes: list[int]  # the timestamps at which decoding can begin
    seconds: NDArray[np.float64]  # of each frame, from the first
    stretch: float  # a pixel's width over its height


def _refuse(*_: Any) -> NoReturn:
    raise OSError("a video may not open other files")


def _open(source: BinaryIO) -> Any:
    source.seek(0)
    limit = {"max_pixels": str(MAX_FRAME_PIXELS)}
    container = av.open(source, "r", options=CONTAINER_OPTIONS | limit, io_open=_refuse, metadata_errors="ignore")
    for stream in container.streams.video[:1]:
        if stream.codec_context:
            stream.codec_context.options = limit
            stream.codec_context.thread_count = NUM_THREADS
            stream.thread_type = "AUTO"
    return container


def _timeline(source: BinaryIO) -> _Timeline:
    """Goes through the packets, since headers often lack the length."""
    timestamps = set()
    keyframes = set()
    with _open(source) as container:
        stream = container.streams.video[0]
        for packet in container.demux(stream):
            if packet.pts is None or packet.is_discard:
                continue
            timestamps.add(packet.pts)
            if packet.is_keyframe:
                keyframes.add(packet.pts)
        unit = Fraction(stream.time_base)
        stretch = min(max(float(stream.sample_aspect_ratio or 1), 0.25), 4)
    ordered = sorted(timestamps)
    seconds = (np.array(ordered, np.float64) - ordered[0]) * unit.numerator / unit.denominator
    return _Timeline(ordered, sorted(keyframes), seconds, stretch)


def choose_frames(times: NDArray[np.float64], limits: PictureLimits) -> list[int]:
    """Picks an even number of frames, evenly in time. At a constant rate these are the reference's."""
    seconds = times[-1] * len(times) / max(len(times) - 1, 1)
    wanted = max(int(seconds * limits.fps + 0.01), LEAST_FRAMES)
    affordable = max(8, limits.video_pixels[1] // (LEAST_PAIR_TOKENS * TOKEN_PIXELS))
    count = min(wanted, MOST_FRAMES, affordable, len(times))
    places = np.interp(np.linspace(0, times[-1], count), times, np.arange(len(times)))
    chosen: list[int] = places.round(6).round().astype(int).tolist()
    if count % 2:
        chosen.append(chosen[-1])
    return chosen


def _frames_at(container: Any, wanted: list[int], timeline: _Timeline) -> Iterator[Any]:
    """The frame for each wanted timestamp. It seeks whenever a keyframe lies well between here and there."""
    stream = container.streams.video[0]
    frames = container.decode(stream)
    frame = None
    for timestamp in wanted:
        here = timeline.timestamps[0] if frame is None else frame.pts
        num_before = bisect.bisect_right(timeline.keyframes, timestamp)
        if num_before and timeline.keyframes[num_before - 1] > here + SEEK_SECONDS / stream.time_base:
            container.seek(timeline.keyframes[num_before - 1], stream=stream)
            frames = container.decode(stream)
        while frame is None or frame.pts < timestamp:
            following = next(frames, None)
            if following is None:
                break
            if following.pts is not None:
                frame = following
        if frame is None:
            raise ValueError("it has no frames")
        yield frame


def _frame_size(frame: Any, stretch: float, num_frames: int, limits: PictureLimits) -> tuple[int, int]:
    width = round(frame.width * stretch)
    height = frame.height
    if frame.rotation % 180:
        width, height = height, width
    growth = max(1, TOKEN_SIDE / min(width, height))
    least, most = limits.video_pixels
    most = min(most, limits.image_pixels[1] * num_frames)
    return fitted(int(width * growth), int(height * growth), (least, most), num_frames)


def _pairs(source: BinaryIO, limits: PictureLimits, num_skipped: int) -> Iterator[Picture]:
    timeline = _timeline(source)
    chosen = choose_frames(timeline.seconds, limits)
    remaining = chosen[2 * num_skipped :]
    size = None
    with _open(source) as container:
        frames = _frames_at(container, [timeline.timestamps[index] for index in remaining], timeline)
        for first, second in zip(remaining[::2], remaining[1::2]):
            pixels = []
            for _ in range(2):
                frame = next(frames)
                size = size or _frame_size(frame, timeline.stretch, len(chosen), limits)
                pixels.append(resized(_upright(frame, size), size))
            yield Picture(np.stack(pixels), float(timeline.seconds[first] + timeline.seconds[second]) / 2)


def _upright(frame: Any, size: tuple[int, int]) -> Any:
    """A frame as a Pillow image. One past 4K is first shrunk by FFmpeg, since its RGB copies would be large."""
    if frame.width * frame.height > MAX_FRAME_PIXELS // 4 and size[0] * size[1] < frame.width * frame.height // 4:
        image = frame.to_image(width=frame.width // 2, height=frame.height // 2, interpolation="AREA")
    else:
        image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def video_pairs(name: str, limits: PictureLimits, source: BinaryIO, num_skipped: int = 0) -> Iterator[Picture]:
    """Yields a video's pairs of frames, each with its time."""
    try:
        yield from _pairs(source, limits, num_skipped)
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError, IndexError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, IndexError):
            reason = "it has no frames"
        raise RequestError(
            f"{name} cannot be read as an MP4, MOV, WebM or GIF video of up to 8K: {reason}. Export it again."
        ) from error
