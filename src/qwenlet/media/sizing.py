"""How large a picture is made, by the rules of Qwen's own preprocessors."""

import math
from dataclasses import dataclass

from qwenlet.core.errors import RequestError
from qwenlet.core.vision import TOKEN_SIDE, VisionCheckpoint

DEFAULT_IMAGE_TOKENS = 1024
DETAIL_TOKENS = {"low": 256, "high": 2560, "original": 8192}  # enough for 512 x 512, 1920 x 1200 and 3840 x 2160
IMAGES_PER_CONTEXT = 8  # however detailed, this many fit
DEFAULT_VIDEO_TOKENS = 4096
DEFAULT_FPS = 2.0
MAX_ASPECT = 200
TOKEN_PIXELS = TOKEN_SIDE**2


@dataclass(frozen=True)
class PictureLimits:
    """The least and the most pixels that pictures are given, and how often a video is sampled."""

    image_pixels: tuple[int, int]
    video_pixels: tuple[int, int]  # over all frames
    fps: float

    @classmethod
    def of(
        cls, tower: VisionCheckpoint, image_tokens: int | None, video_tokens: int | None, fps: float | None
    ) -> "PictureLimits":
        """The limits that a request chose, and for the rest the defaults, within what the tower's publisher allows."""
        image = _bounds(tower.image_pixels, image_tokens, DEFAULT_IMAGE_TOKENS, TOKEN_PIXELS)
        video = _bounds(tower.video_pixels, video_tokens, DEFAULT_VIDEO_TOKENS, 2 * TOKEN_PIXELS)
        return cls(image, video, fps or DEFAULT_FPS)


def _bounds(published: tuple[int, int], tokens: int | None, default: int, pixels_per_token: int) -> tuple[int, int]:
    published_least, published_most = published
    most = tokens * pixels_per_token if tokens else min(default * pixels_per_token, published_most)
    return min(published_least, most // 4), most


def tokens_for_detail(detail: str, image_tokens: int | None, context: int) -> int:
    """The most tokens of an image with a `detail`. That can lower `image_tokens`, and never raises it."""
    if image_tokens:
        return min(DETAIL_TOKENS[detail], image_tokens) if detail == "low" else image_tokens
    return min(DETAIL_TOKENS[detail], max(context // IMAGES_PER_CONTEXT, DEFAULT_IMAGE_TOKENS))


def default_image_pixels(image_tokens: int | None) -> tuple[int, int]:
    """The least and the most pixels of an image for the released Qwen3.5 models, for use with no model at hand."""
    if image_tokens is not None and not (isinstance(image_tokens, int) and 4 <= image_tokens <= 16384):
        raise RequestError(f"image_tokens must be a whole number from 4 to 16384, not {image_tokens!r:.40}.")
    return _bounds(VisionCheckpoint.image_pixels, image_tokens, DEFAULT_IMAGE_TOKENS, TOKEN_PIXELS)


def fitted(width: int, height: int, pixels: tuple[int, int], num_frames: int = 1) -> tuple[int, int]:
    """Returns a size of whole tokens on each side, with no padding, and the pixels of all frames within the bounds."""
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"A picture of {width} x {height} is over {MAX_ASPECT} times as long as it is wide. Crop it."
        )
    least, most = pixels
    area = num_frames * width * height
    columns = round(width / TOKEN_SIDE)
    rows = round(height / TOKEN_SIDE)
    rounded_area = num_frames * columns * rows * TOKEN_PIXELS
    if rounded_area > most:
        excess = math.sqrt(area / most)
        columns = max(1, math.floor(width / excess / TOKEN_SIDE))
        rows = max(1, math.floor(height / excess / TOKEN_SIDE))
    elif rounded_area < least:
        shortfall = math.sqrt(least / area)
        columns = math.ceil(width * shortfall / TOKEN_SIDE)
        rows = math.ceil(height * shortfall / TOKEN_SIDE)
    return columns * TOKEN_SIDE, rows * TOKEN_SIDE


def fitted_tokens(width: int, height: int, pixels: tuple[int, int]) -> int:
    """How many tokens an image of this size becomes."""
    return math.prod(fitted(width, height, pixels)) // TOKEN_PIXELS
