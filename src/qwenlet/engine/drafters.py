"""Two sources of draft tokens: a lookup in the context, and the part of the vocabulary that the MTP head scores."""

from array import array
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from propcache import cached_property

from qwenlet.core.batch import MAX_DRAFTS
from qwenlet.core.tensors import Bytes, Floats, Ints

LOOKUP_LENGTHS = (8, 4, 2)
LOOKUP_WINDOW = 65536  # tokens searched, to bound the cost per step

NUM_SCRIPTS = 16
CELL_IDS = 8192  # the width of a range of ids
REFRESH_TOKENS = 64  # between two choices of the draft vocabulary
MOST_FRESH_TOKENS = 4096  # that one choice takes into account
USE_DECAY = 0.9995  # per token
LEAST_USE = 0.02  # below this, a token counts as forgotten
HALF_USE_TOKENS = 2000  # a script's first tokens, which make half of its use
LAST_TOKENS = 320  # hold those that end reasoning, calls and turns


class Guess(NamedTuple):
    """A token that may become a draft."""

    token: int
    kind: Hashable  # guesses of one kind are taken to be right equally often


def match_class(length: int) -> int:
    """The length of a match, rounded down to one of LOOKUP_LENGTHS."""
    return max(each for each in LOOKUP_LENGTHS if each <= length)


def look_up(tokens: "array[int]") -> list[Guess]:
    """Finds the latest earlier occurrence of the last few tokens, and returns what followed it."""
    window = tokens[-LOOKUP_WINDOW:]
    data = window.tobytes()
    token_bytes = window.itemsize
    for length in LOOKUP_LENGTHS:
        ending = data[-length * token_bytes :]
        found = data.rfind(ending, 0, -token_bytes)
        while found > 0 and found % token_bytes:  # the bytes match across the tokens' edges
            found = data.rfind(ending, 0, found + len(ending) - 1)
        if found < 0:
            continue
        first = found // token_bytes + length
        following = window[first : first + MAX_DRAFTS].tolist()
        if min(following) < 0:  # part of a picture
            return []
        following = (following * MAX_DRAFTS)[:MAX_DRAFTS]  # a match near the end is a repetition
        return [Guess(token, ("context", match_class(length + ahead))) for ahead, token in enumerate(following)]
    return []


class Cells(NamedTuple):
    """The vocabulary, divided by range of ids and by script."""

    of_token: NDArray[np.intp]  # [vocabulary]: an index into the other two, flattened
    sizes: Floats  # [ranges, scripts]: the number of tokens
    shares: Floats  # [ranges, scripts]: the expected share of the script's use


class DraftVocabulary:
    """Chooses the tokens that MTP drafts come from, to suit the recent text.

    Within a script, common tokens have low ids, but the scripts are mixed over the whole range. So tokens fall into
    cells by script and range of ids, and a token is as likely as recent text makes its cell, plus its own uses.
    """

    def __init__(self, size: int, vocab_size: int, scripts: Callable[[], Bytes]) -> None:
        """`scripts` gives a number below NUM_SCRIPTS for each token."""
        self._size = size
        self._vocab_size = vocab_size
        self._scripts = scripts
        self._uses = np.zeros(vocab_size, np.float32)  # decaying counts
        self._chosen = np.empty(0, np.int32)
        self._fresh: list[int] = []  # seen since the last choice

    def observe(self, tokens: Iterable[int]) -> None:
        """Takes note of tokens that went through the model."""
        self._fresh += (token for token in tokens if token >= 0)
        del self._fresh[:-MOST_FRESH_TOKENS]

    def update(self) -> Ints | None:
        """Chooses the tokens anew and returns them, or returns None if the last choice stands."""
        if len(self._chosen) and (len(self._fresh) < REFRESH_TOKENS or self._size == self._vocab_size):
            return None
        self._uses *= USE_DECAY ** len(self._fresh)
        np.add.at(self._uses, np.array(self._fresh, np.intp), 1)
        self._fresh = []
        self._chosen = np.argpartition(-self._scores(), self._size - 1)[: self._size].astype(np.int32)
        return self._chosen

    def _scores(self) -> Floats:
        """How much each token deserves a place."""
        cells = self._cells
        seen = np.flatnonzero(self._uses > LEAST_USE)
        cell_uses = np.bincount(cells.of_token[seen], np.minimum(self._uses[seen], 1), cells.sizes.size)
        cell_uses = cell_uses.reshape(cells.sizes.shape)
        cell_uses[0, 0] += 10  # markup, code and English turn up in any text
        expected_uses = cell_uses + 2 * cells.shares * cell_uses.sum(0)
        cell_scores = (expected_uses / np.maximum(cells.sizes, 1)).astype(np.float32)
        scores: Floats = cell_scores.reshape(-1)[cells.of_token]
        scores *= np.linspace(1.01, 1, len(scores), dtype=np.float32)  # lower ids win ties
        scores[self._chosen] *= 1.3  # changing a row costs something
        scores[seen] += 1
        scores[-LAST_TOKENS:] += 1
        return scores

    @cached_property
    def _cells(self) -> Cells:
        scripts = np.zeros(self._vocab_size, np.intp)
        known = self._scripts()[: self._vocab_size]
        scripts[: len(known)] = known
        ranges = np.arange(self._vocab_size) // CELL_IDS
        of_token = ranges * NUM_SCRIPTS + scripts
        sizes = np.bincount(of_token, minlength=(ranges[-1] + 1) * NUM_SCRIPTS)
        by_range = sizes.reshape(-1, NUM_SCRIPTS).astype(np.float32)
        share_after = HALF_USE_TOKENS / (HALF_USE_TOKENS + by_range.cumsum(0))
        return Cells(of_token, by_range, -np.diff(share_after, axis=0, prepend=1))
