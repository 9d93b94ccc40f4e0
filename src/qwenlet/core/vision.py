"""Pictures as the model sees them, and the vision tower's dimensions."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from propcache import cached_property

from qwenlet.core.tensors import Bytes, Floats, Ints, StoredTensor

PATCH = 16  # pixels on a side
TOKEN_SIDE = 2 * PATCH  # a token is 2 x 2 patches


@dataclass(frozen=True, eq=False)
class Picture:
    """A still image, or two frames of a video, resized to whole tokens."""

    pixels: Bytes  # [1 or 2, height, width, 3]
    seconds: float | None = None  # where in its video

    @property
    def grid(self) -> tuple[int, int]:
        """Its rows and columns of tokens."""
        return self.pixels.shape[1] // TOKEN_SIDE, self.pixels.shape[2] // TOKEN_SIDE

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    def patches(self) -> Bytes:
        """[4 x tokens, 1536]: token by token, and within a token row by row. A still image fills both frames."""
        rows, cols = self.grid
        frames = np.broadcast_to(self.pixels, (2, *self.pixels.shape[1:]))
        blocks = frames.reshape(2, rows, 2, PATCH, cols, 2, PATCH, 3)
        # To: the token's row and column, the patch's row and column in it, colour, frame, the pixel's row and column.
        return blocks.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(4 * rows * cols, -1)

    @cached_property
    def key(self) -> bytes:
        """A hash of the pixels, by which the caches know the picture."""
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).digest()


def positions_around(placed: Sequence[tuple[int, Picture]], length: int) -> tuple[Ints, int]:
    """Returns a prompt's positions, [length, 3], and by how much those of later tokens differ from their indices.

    Each picture comes with its first token's index. A picture's tokens have a position each for time, row and column,
    and the text after it goes on from the largest.
    """
    positions = np.arange(length, dtype=np.int32)[:, None].repeat(3, axis=1)
    shift = 0
    next_starts = [start for start, _ in placed[1:]] + [length]
    for (start, picture), next_start in zip(placed, next_starts):
        end = start + picture.num_tokens
        within_picture = np.indices((1, *picture.grid)).reshape(3, -1).T
        positions[start:end] = start + shift + within_picture
        shift += max(picture.grid) - picture.num_tokens
        positions[end:next_start] += shift
    return positions, shift


@dataclass(frozen=True)
class VisionCheckpoint:
    """A vision tower as its files describe it."""

    width: int
    ffn_size: int
    num_heads: int
    num_layers: int
    # Finds a tensor by its name in an mmproj file, without `v.`. `patch_embd.weight` is [width, 1536], whole.
    stored: Callable[[str], StoredTensor]
    # The publisher's least and most pixels, in an image and in all the frames of a video.
    image_pixels: tuple[int, int] = (65536, 16777216)
    video_pixels: tuple[int, int] = (4096, 25165824)

    def read(self, name: str) -> Floats:
        """Reads and decodes a whole tensor."""
        return self.stored(name).floats()
