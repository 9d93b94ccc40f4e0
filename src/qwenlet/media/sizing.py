"""How large a picture is made, by the rules of Qwen's own preprocessors."""

import math
from dataclasses import dataclass

from qwenlet.core.errors import RequestError
from qwenlet.core.vision import TOKEN_SIDE, VisionCheckpoint

DEFAULT_IMAGE_TOKENS, DEFAULT_VIDEO_TOKENS, DEFAULT_FPS = 1024, 4096, 2.0
MAX_ASPECT = 200


@dataclass(frozen=True)
class Limits:
    image_pixels: tuple[int, int]  # the least and the most
    video_pixels: tuple[int, int]  # over all frames
    fps: float

    @classmethod
    def of(
        cls, tower: VisionCheckpoint, image_tokens: int | None, video_tokens: int | None, fps: float | None
    ) -> "Limits":
        def between(
            published: tuple[int, int], tokens: int | None, default: int, pixels_per_token: int
        ) -> tuple[int, int]:
            most = tokens * pixels_per_token if tokens else min(default * pixels_per_token, published[1])
            return min(published[0], most // 4), most

        image = between(tower.image_pixels, image_tokens, DEFAULT_IMAGE_TOKENS, TOKEN_SIDE**2)
        return cls(
            image,
            between(tower.video_pixels, video_tokens, DEFAULT_VIDEO_TOKENS, 2 * TOKEN_SIDE**2),
            fps or DEFAULT_FPS,
        )


def fitted(width: int, height: int, pixels: tuple[int, int], num_frames: int = 1) -> tuple[int, int]:
    """Whole tokens on each side, with no padding, and the pixels of all frames within the bounds."""
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"A picture of {width} x {height} is over {MAX_ASPECT} times as long as it is wide. Crop it."
        )
    sides, area = [round(side / TOKEN_SIDE) for side in (width, height)], num_frames * width * height
    rounded = num_frames * sides[0] * sides[1] * TOKEN_SIDE**2
    if rounded > pixels[1]:
        sides = [max(1, math.floor(side / math.sqrt(area / pixels[1]) / TOKEN_SIDE)) for side in (width, height)]
    elif rounded < pixels[0]:
        sides = [math.ceil(side * math.sqrt(pixels[0] / area) / TOKEN_SIDE) for side in (width, height)]
    return sides[0] * TOKEN_SIDE, sides[1] * TOKEN_SIDE
