"""A batch's spans as numbers, so that kernels find each sequence's memory by themselves."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from qwenlet.backends.torch.memory import DeviceMemory
from qwenlet.core.batch import MAX_DRAFTS, Span, pages_for

# A span's row. After these come the addresses of its pages.
FIRST, COUNT, DRAFTS, PENDING, LENGTH, STATE, PAGES = range(7)


def only_decodes(spans: Sequence[Span]) -> bool:
    """Whether no span is longer than a token with its drafts."""
    return bool(spans) and all(len(span.tokens) <= MAX_DRAFTS + 1 for span in spans)


def span_table(spans: Sequence[Span]) -> NDArray[np.int64]:
    """Returns a row for each span. The width goes up in large steps, since each shape is a CUDA graph of its own."""
    room = 64
    while any(pages_for(span.state.length + len(span.tokens)) > room for span in spans):
        room *= 16
    table = np.zeros((len(spans), PAGES + room), np.int64)
    first = 0
    for row, span in zip(table, spans):
        state = span.state
        held = cast(list[DeviceMemory | None], [state.recurrent, *state.pages[:room]])
        row[:STATE] = first, len(span.tokens), span.num_drafts, state.num_pending, state.length
        row[STATE : STATE + len(held)] = [memory.address if memory else 0 for memory in held]
        first += len(span.tokens)
    return table
