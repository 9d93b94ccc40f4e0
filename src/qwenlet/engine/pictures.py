"""Pictures in prompts: where their tokens lie, and encoding them between the steps of other requests."""

import bisect
import hashlib
from collections.abc import Generator, Sequence

import numpy as np

from qwenlet.core.batch import Span
from qwenlet.core.recent import Recent
from qwenlet.core.tensors import Floats, Ints
from qwenlet.core.vision import Picture, positions_around
from qwenlet.model.vision import VisionTower

KEPT_BYTES = 128 << 20  # of embeddings, for a picture that comes again after another prefix


class PromptPictures:
    def __init__(self, tower: VisionTower, placed: Sequence[tuple[int, Picture]], length: int) -> None:
        self.tower, self._placed = tower, placed
        self._ends = [start + picture.num_tokens for start, picture in placed]
        self.embeddings: dict[Picture, Floats] = {}  # of the pictures about to be read
        self._positions, self.shift = positions_around(placed, length)

    def distinguished(self, prompt: Sequence[int]) -> Ints:
        """The prompt with each placeholder replaced by a negative number drawn from its picture's hash, so that
        the prefix cache tells pictures apart as it does words."""
        ids = np.array(prompt, np.int32)
        for (start, picture), end in zip(self._placed, self._ends):
            ids[start:end] = np.frombuffer(
                hashlib.shake_128(self.tower.identity + picture.key).digest(4 * (end - start)), "<i4"
            ) | np.int32(-(2**31))
        return ids

    def within(self, first: int, last: int) -> Sequence[tuple[int, Picture]]:
        return self._placed[
            bisect.bisect_right(self._ends, first) : bisect.bisect_left(self._placed, last, key=lambda pair: pair[0])
        ]

    def apply(self, span: Span) -> None:
        first, last = span.state.length, span.state.length + len(span.tokens)
        span.state.position_shift = self.shift
        if first < len(self._positions):
            later = np.arange(len(self._positions), last)[:, None].repeat(3, 1) + self.shift
            span.positions = np.vstack((self._positions[first:last], later), dtype=np.int32)
            span.tokens = [max(token, 0) for token in span.tokens]
            span.embeddings = [
                (max(start - first, 0), self.embeddings[picture][max(first - start, 0) : last - start])
                for start, picture in self.within(first, last)
            ]


class Encoder:
    """Works on one picture at a time, a slice per step."""

    def __init__(self) -> None:
        self.num_encoded = 0
        self._done = Recent[bytes, Floats](KEPT_BYTES)
        self._current: tuple[bytes, Generator[None, None, Floats]] | None = None

    def missing(self, pictures: PromptPictures, first: int, last: int) -> Picture | None:
        """Gives the prompt the embeddings for these tokens, or names a picture that it has to wait for."""
        held, pictures.embeddings = pictures.embeddings, {}
        for _, picture in pictures.within(first, last):
            if (embeddings := held.get(picture, self._done.get(picture.key))) is None:
                return picture
            pictures.embeddings[picture] = embeddings
        return None

    def work(self, tower: VisionTower, picture: Picture) -> None:
        if not self._current or self._current[0] != picture.key:
            self._current = picture.key, tower.encode(picture)
        (key, steps), self._current = self._current, None
        try:
            next(steps)
            self._current = key, steps
        except StopIteration as finished:
            self._done.put(key, finished.value, finished.value.nbytes)
            self.num_encoded += 1

    def drop(self) -> None:
        self._current = None
