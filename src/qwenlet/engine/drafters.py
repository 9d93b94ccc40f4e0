"""Where guesses at the next tokens come from."""

from array import array
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from qwenlet.core.batch import MAX_DRAFTS
from qwenlet.core.tensors import Bytes, Floats, Ints

LOOKUP_LENGTHS = (8, 4, 2)
LOOKUP_WINDOW = 65536  # tokens searched, to bound the cost per step


def look_up(tokens: "array[int]") -> tuple[int, list[int]]:
    """What followed the latest earlier occurrence of the last few tokens, and how many of them matched."""
    window = tokens[-LOOKUP_WINDOW:]
    data, size = window.tobytes(), window.itemsize
    for length in LOOKUP_LENGTHS:
        ending, end = data[-length * size :], len(data) - size
        while end > 0 and (found := data.rfind(ending, 0, end)) >= 0:
            if found % size == 0:
                following = window[found // size + length :][:MAX_DRAFTS].tolist()
                if min(following) < 0:  # part of a picture
                    return 0, []
                return length, (following * MAX_DRAFTS)[:MAX_DRAFTS]  # a match near the end is a repetition
            end = found + len(ending) - 1
    return 0, []


class DraftVocabulary:
    """Chooses the tokens that MTP drafts come from, to suit the text.

    Within a script, common tokens have low ids, but the scripts are mixed over the whole range. So tokens fall into
    cells by script and range of ids, and a token is as likely as recent text makes its cell, plus its own uses.
    """

    CELL_IDS = 8192
    REFRESH = 64  # tokens between choices

    def __init__(self, size: int, vocab_size: int, scripts: Callable[[], Bytes]) -> None:
        """`scripts` gives a number below 16 for each token."""
        self._size, self._vocab_size, self._scripts = size, vocab_size, scripts
        self._uses, self._chosen = np.zeros(vocab_size, np.float32), np.empty(0, np.int32)
        self._fresh: list[int] = []

    def observe(self, tokens: Iterable[int]) -> None:
        self._fresh += (token for token in tokens if token >= 0)
        del self._fresh[:-4096]

    @cached_property
    def _cells(self) -> tuple[NDArray[np.intp], Floats, Floats]:
        """Each token's cell; and [ranges, scripts] of cell sizes, and of the share of a script's use to expect."""
        scripts = np.zeros(self._vocab_size, np.intp)
        known = self._scripts()[: self._vocab_size]
        scripts[: len(known)] = known
        cells = np.arange(self._vocab_size) // self.CELL_IDS * 16 + scripts
        sizes = np.bincount(cells, minlength=cells[-1] // 16 * 16 + 16).reshape(-1, 16).astype(np.float32)
        after = 2000 / (2000 + sizes.cumsum(0))
        return cells, sizes, -np.diff(after, axis=0, prepend=1)

    def update(self) -> Ints | None:
        """The tokens, when they have been chosen anew."""
        if len(self._chosen) and (len(self._fresh) < self.REFRESH or self._size == self._vocab_size):
            return None
        self._uses *= 0.9995 ** len(self._fresh)
        np.add.at(self._uses, np.array(self._fresh, np.intp), 1)
        self._fresh = []
        cells, sizes, expected = self._cells
        seen = np.flatnonzero(self._uses > 0.02)
        used = np.bincount(cells[seen], np.minimum(self._uses[seen], 1), sizes.size).reshape(sizes.shape)
        used[0, 0] += 10  # markup, code and English turn up in any text
        rank = ((used + 2 * expected * used.sum(0)) / np.maximum(sizes, 1)).astype(np.float32).reshape(-1)[cells]
        rank *= np.linspace(1.01, 1, len(rank), dtype=np.float32)
        rank[self._chosen] *= 1.3  # changing a row costs something
        rank[seen] += 1
        rank[-320:] += 1  # the tokens that end thoughts, calls and turns
        self._chosen = np.argpartition(-rank, self._size - 1)[: self._size].astype(np.int32)
        return self._chosen
