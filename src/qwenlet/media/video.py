"""A video to pairs of frames. Only the chosen frames are kept, and only once they are small."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO, NoReturn

import av
import numpy as np
from numpy.typing import NDArray

from qwenlet.core.errors import RequestError
from qwenlet.core.vision import TOKEN_SIDE, Picture
from qwenlet.media.images import resized
from qwenlet.media.sizing import Limits, fitted

# Playlists and scripts, which name other files or URLs, are not among these.
CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,gif,avi,mpegts,ogg", "protocol_whitelist": "none"}
MAX_FRAME_PIXELS = 8192 * 4352
LEAST_FRAMES, MOST_FRAMES = 4, 768
LEAST_PAIR_TOKENS = 32  # a long video gets fewer frames before it gets smaller ones than this


def _refuse(*_: Any) -> NoReturn:
    raise OSError("a video may not open other files")


def _open(source: BinaryIO) -> Any:
    source.seek(0)
    limit = {"max_pixels": str(MAX_FRAME_PIXELS)}
    container = av.open(source, "r", options=CONTAINER_OPTIONS | limit, io_open=_refuse, metadata_errors="ignore")
    for stream in container.streams.video[:1]:
        if stream.codec_context:
            stream.codec_context.options, stream.thread_type = limit, "AUTO"
    return container


def choose_frames(times: NDArray[np.float64], limits: Limits) -> list[int]:
    """Evenly in time, an even number of them. At a constant rate these are the reference's."""
    seconds = times[-1] * len(times) / max(len(times) - 1, 1)
    affordable = max(8, limits.video_pixels[1] // (LEAST_PAIR_TOKENS * TOKEN_SIDE**2))
    count = min(max(int(seconds * limits.fps + 0.01), LEAST_FRAMES), MOST_FRAMES, affordable, len(times))
    places = np.interp(np.linspace(0, times[-1], count), times, np.arange(len(times)))
    chosen: list[int] = places.round(6).round().astype(int).tolist()
    return chosen + chosen[-1:] * (count % 2)


def _decoded(container: Any, wanted: list[int], keyframes: list[int]) -> Iterator[Any]:
    """The frame for each wanted timestamp. It seeks whenever a keyframe lies between here and there."""
    stream = container.streams.video[0]
    frames, frame = container.decode(stream), None
    for timestamp in wanted:
        keyframe = max((key for key in keyframes if key <= timestamp), default=None)
        if frame is not None and keyframe is not None and keyframe > frame.pts + 2 / stream.time_base:
            container.seek(keyframe, stream=stream)
            frames = container.decode(stream)
        while (frame is None or frame.pts < timestamp) and (following := next(frames, None)) is not None:
            frame = following if following.pts is not None else frame
        if frame is None:
            raise ValueError("it has no frames")
        yield frame


def read_video(source: BinaryIO, name: str, limits: Limits) -> list[Picture]:
    try:
        with _open(source) as container:  # headers often lack the length, so the packets are counted
            stream = container.streams.video[0]
            packets = [
                (p.pts, p.is_keyframe) for p in container.demux(stream) if p.pts is not None and not p.is_discard
            ]
            stamps, unit = sorted({stamp for stamp, _ in packets}), Fraction(stream.time_base)
            times = (np.array(stamps, np.float64) - stamps[0]) * unit.numerator / unit.denominator
            stretch = min(max(float(stream.sample_aspect_ratio or 1), 0.25), 4)
        chosen, frames, size = choose_frames(times, limits), [], None
        with _open(source) as container:
            for frame in _decoded(container, [stamps[i] for i in chosen], [stamp for stamp, key in packets if key]):
                if size is None:
                    sides = [round(frame.width * stretch), frame.height][:: -1 if frame.rotation % 180 else 1]
                    width, height = (int(side * max(1, TOKEN_SIDE / min(sides))) for side in sides)
                    most = min(limits.video_pixels[1], limits.image_pixels[1] * len(chosen))
                    size = fitted(width, height, (limits.video_pixels[0], most), len(chosen))
                frames.append(resized(frame.to_image().rotate(frame.rotation, expand=True), size))
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError, IndexError, TypeError) as error:
        reason = "it has no frames" if isinstance(error, IndexError) else getattr(error, "strerror", None) or error
        raise RequestError(
            f"{name} cannot be read as an MP4, MOV, WebM or GIF video of up to 8K: {reason}. Export it again."
        ) from error
    return [
        Picture(np.stack(frames[i : i + 2]), float(times[chosen[i : i + 2]].sum() / 2))
        for i in range(0, len(chosen), 2)
    ]
