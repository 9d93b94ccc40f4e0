"""Where guesses at the next tokens come from."""

from array import array
from collections.abc import Sequence

import numpy as np

from qwenlet.core.batch import MAX_DRAFTS
from qwenlet.core.ops import PANEL_ROWS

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
                return length, (following * MAX_DRAFTS)[:MAX_DRAFTS]  # a match near the end is a repetition
            end = found + len(ending) - 1
    return 0, []


class DraftVocabulary:
    """The part of the output head that drafts are chosen from. It follows the text.

    Within a language, common tokens have low ids, but each script has its own ranges. So panels are ranked by how
    often recent text used them and their neighbours, and by a prior that favours low ids.
    """

    SIZE = 49152  # tokens: a fifth of Qwen3.5's head
    REFRESH = 32  # tokens between rankings

    def __init__(self, num_tokens: int) -> None:
        num_panels = -(-num_tokens // PANEL_ROWS)
        self._uses = np.zeros(num_panels)
        self._prior = 1 / (np.arange(num_panels) + 8.0)
        self._prior /= self._prior.sum()
        self._fresh: list[int] = []
        self._panels: list[int] = []

    def observe(self, tokens: Sequence[int]) -> None:
        self._fresh += tokens
        del self._fresh[:-4096]

    def panels(self) -> list[int]:
        if len(self._fresh) >= self.REFRESH or not self._panels:
            self._uses *= 0.9995 ** len(self._fresh)
            self._uses += np.bincount(np.array(self._fresh, np.intp) // PANEL_ROWS, minlength=len(self._uses))
            self._fresh = []
            total = np.concatenate(([0], np.cumsum(np.pad(np.minimum(self._uses, 2), 64))))
            nearby = (total[129:] - total[:-129]) / 129
            rank = self._uses + nearby + 30 * self._prior
            rank[-2:] = np.inf  # the tokens that end thoughts, calls and turns
            self._panels = np.sort(np.argsort(-rank, kind="stable")[: self.SIZE // PANEL_ROWS]).tolist()
        return self._panels
