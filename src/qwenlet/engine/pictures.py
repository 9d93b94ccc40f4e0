"""Pictures in prompts: where their tokens lie, and encoding them between the steps of other requests."""

import bisect
import hashlib
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from propcache import cached_property

from qwenlet.core.batch import Span
from qwenlet.core.lru_cache import LruCache
from qwenlet.core.tensors import Floats, Ints
from qwenlet.core.vision import Picture, positions_around
from qwenlet.model.vision import VisionTower

KEPT_BYTES = 128 << 20  # of embeddings, for a picture that comes again after another prefix
SIGN_BIT = np.int32(-(2**31))


class PromptPictures:
    """The pictures of one prompt. It never changes, so the requests for that prompt can share it."""

    def __init__(self, tower: VisionTower, placed: Sequence[tuple[int, Picture]], length: int) -> None:
        """`placed` has each picture with the index of its first token, and `length` is the prompt's."""
        self.tower = tower
        self._placed = placed
        self._length = length
        self._starts = [start for start, _ in placed]
        self._ends = [start + picture.num_tokens for start, picture in placed]

    def distinguished(self, prompt: Sequence[int]) -> Ints:
        """The prompt with each placeholder replaced by a negative number drawn from its picture's hash.

        The prefix cache then tells pictures apart as it does words.
        """
        ids = np.array(prompt, np.int32)
        for start, picture in self._placed:
            digest = hashlib.shake_128(self.tower.identity + picture.key).digest(4 * picture.num_tokens)
            ids[start : start + picture.num_tokens] = np.frombuffer(digest, "<i4") | SIGN_BIT
        return ids

    def within(self, first: int, last: int) -> Sequence[tuple[int, Picture]]:
        """The pictures that have a token from `first` up to, but not including, `last`."""
        return self._placed[bisect.bisect_right(self._ends, first) : bisect.bisect_left(self._starts, last)]

    def apply(self, span: Span, embeddings: Mapping[Picture, Floats]) -> None:
        """Gives a span of this prompt, or of its reply, its positions and its pictures' embeddings."""
        positions, shift = self._positions_and_shift
        first = span.state.length
        last = first + len(span.tokens)
        span.state.position_shift = shift
        if first >= len(positions):
            return
        after_prompt = np.arange(len(positions), last)[:, None].repeat(3, 1) + shift
        span.positions = np.vstack((positions[first:last], after_prompt), dtype=np.int32)
        span.tokens = [max(token, 0) for token in span.tokens]
        span.embeddings = [
            (max(start - first, 0), embeddings[picture][max(first - start, 0) : last - start])
            for start, picture in self.within(first, last)
        ]

    @cached_property
    def _positions_and_shift(self) -> tuple[Ints, int]:
        return positions_around(self._placed, self._length)


class _Work(NamedTuple):
    key: bytes  # of the picture
    slices: Generator[None, None, Floats]


class Encoder:
    """Encodes one picture at a time, a slice per step, and keeps the latest results."""

    def __init__(self) -> None:
        self.num_encoded = 0
        self._done = LruCache[bytes, Floats](KEPT_BYTES)
        self._work: _Work | None = None

    def gather(self, wanted: Sequence[Picture], held: dict[Picture, Floats]) -> Picture | None:
        """Makes `held` hold the embeddings of these pictures and no others, or returns the first that has none yet."""
        for picture in held.keys() - wanted:
            del held[picture]
        for picture in wanted:
            embeddings = held.get(picture, self._done.get(picture.key))
            if embeddings is None:
                return picture
            held[picture] = embeddings
        return None

    def has_begun(self, picture: Picture) -> bool:
        return self._work is not None and self._work.key == picture.key

    def work(self, tower: VisionTower, picture: Picture) -> None:
        """Encodes the next slice of a picture. Work on any other picture is lost."""
        work = self._work
        if work is None or work.key != picture.key:
            work = _Work(picture.key, tower.encode(picture))
        self._work = None  # in case this slice fails
        try:
            next(work.slices)
            self._work = work
        except StopIteration as finished:
            self._done.put(work.key, finished.value, finished.value.nbytes)
            self.num_encoded += 1

    def drop(self) -> None:
        """Abandons the picture in progress."""
        self._work = None
