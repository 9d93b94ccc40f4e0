"""Pictures as the model sees them, and the vision tower's dimensions."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from qwenlet.core.tensors import Bytes, Floats

PATCH = 16  # pixels on a side
TOKEN_SIDE = 2 * PATCH  # a token is 2 x 2 patches


@dataclass(frozen=True, eq=False)
class Picture:
    """A still image, or two frames of a video, resized to whole tokens."""

    pixels: Bytes  # [1 or 2, height, width, 3]
    seconds: float | None = None  # where in its video

    @property
    def grid(self) -> tuple[int, int]:
        return self.pixels.shape[1] // TOKEN_SIDE, self.pixels.shape[2] // TOKEN_SIDE

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).digest()


@dataclass(frozen=True)
class VisionCheckpoint:
    width: int
    ffn_size: int
    num_heads: int
    num_layers: int
    # Reads a tensor by its name in an mmproj file, without `v.`. `patch_embd.weight` is [width, 1536], whole.
    read: Callable[[str], Floats]
    # The publisher's least and most pixels, in an image and in all the frames of a video.
    image_pixels: tuple[int, int] = (65536, 16777216)
    video_pixels: tuple[int, int] = (4096, 25165824)
