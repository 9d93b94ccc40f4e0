"""What the models that embed text share: batches with no padding, reused pages, and word embeddings read on demand."""

from collections.abc import Iterator, Sequence

import numpy as np

from qwenlet.checkpoint.embedder_tokenizer import EncodedInput
from qwenlet.core.batch import Memory, pages_for
from qwenlet.core.errors import ModelError
from qwenlet.core.ops import Backend
from qwenlet.core.tensors import Floats, Ints, StoredTensor, to_floats


def batches(texts: Sequence[EncodedInput], max_tokens: int, max_pages: int) -> Iterator[list[EncodedInput]]:
    """Groups consecutive texts. One that is past a limit by itself is a batch of its own."""
    batch: list[EncodedInput] = []
    num_tokens = 0
    num_pages = 0
    for text in texts:
        length = len(text.ids)
        if batch and (num_tokens + length > max_tokens or num_pages + pages_for(length) > max_pages):
            yield batch
            batch = []
            num_tokens = 0
            num_pages = 0
        batch.append(text)
        num_tokens += length
        num_pages += pages_for(length)
    if batch:
        yield batch


class ReusedPages:
    """Lends the same pages to every batch. Attention reads only what the batch wrote, so they are never cleared."""

    def __init__(self, backend: Backend, page_bytes: int, num_kept: int) -> None:
        self._backend = backend
        self._page_bytes = page_bytes
        self._num_kept = num_kept
        self._pages: list[Memory] = []

    def lend(self, lengths: Sequence[int]) -> list[list[Memory]]:
        """Returns the pages for sequences of these lengths, which are valid until the next call."""
        counts = [pages_for(length) for length in lengths]
        pages = self._pages + [self._backend.allocate(self._page_bytes) for _ in range(sum(counts) - len(self._pages))]
        self._pages = pages[: self._num_kept]
        free = iter(pages)
        return [[next(free) for _ in range(count)] for count in counts]


class WordTable:
    """Reads a token's embedding from the file at its first use.

    The table is nine tenths of a small multilingual model, and any one language uses little of it.
    """

    def __init__(self, stored: StoredTensor) -> None:
        self._stored = stored
        self._places = np.full(stored.num_rows, -1, np.int32)
        self._rows = np.empty((stored.num_rows, stored.row_bytes), np.uint8)  # resident only as far as it is filled
        self._num_read = 0

    def __getitem__(self, ids: Ints) -> Floats:
        if ids.max() >= len(self._places):
            raise ModelError("The model's tokenizer has more tokens than its weights. Download the model again.")
        for token in np.unique(ids[self._places[ids] < 0]).tolist():
            self._rows[self._num_read] = self._stored.read(token, token + 1)[0]
            self._places[token] = self._num_read
            self._num_read += 1
        return to_floats(self._rows[self._places[ids]], self._stored.type)
