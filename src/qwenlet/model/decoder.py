"""Runs batches of spans through the layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from qwenlet.core.batch import SequenceState, Span
from qwenlet.core.config import ModelConfig
from qwenlet.core.ops import Backend, Indices, Ops, Tensor
from qwenlet.core.tensors import Floats, Ints, StoredTensor
from qwenlet.model.layers import Layers
from qwenlet.model.lora import AdaptedOps
from qwenlet.model.rope import Rope

DRAFT_HEAD_ROWS = 49152  # a fifth of Qwen3.5's output head


class SpanOutput(NamedTuple):
    """Valid until the next `forward`."""

    logits: Floats  # [num_logits, vocab]
    hidden: Floats  # [tokens, width]


def sequence_bytes(backend: Backend, config: ModelConfig, kv_type: str) -> tuple[int, int]:
    """The sizes of a page and of a recurrent state."""
    page = backend.attention_bytes(config.attention, kv_type) * (config.recurrent.count(False) + config.has_mtp)
    return page, backend.delta_bytes(config.delta) * sum(config.recurrent) if config.delta else 0


class Decoder:
    """The MTP layer keeps the pair (output for token p - 1, token p) at position p, so that a page depends
    on no later token and can be shared like any other."""

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        stored: Mapping[str, StoredTensor],
        kv_type: str,
        low_rank: Mapping[str, tuple[StoredTensor, StoredTensor]] | None = None,
    ) -> None:
        """`low_rank` has, for some matrices, two more whose product is added."""
        self.backend, self.config = backend, config
        self.page_bytes, self.state_bytes = sequence_bytes(backend, config, kv_type)
        self._layers = layers = Layers(backend, config, stored, kv_type)
        self._rope = Rope(config.rope, config.attention.rotary_size)
        self.draft_tokens = np.zeros(min(DRAFT_HEAD_ROWS, config.vocab_size), np.int32) - 1  # in each row of that head
        self._draft_head = draft_head = backend.empty_matrix(stored[config.head_name], len(self.draft_tokens))
        self._nothing = np.zeros(config.hidden_size, np.float32)
        pairs = iter(backend.matrices([t for pair in low_rank.values() for t in pair]) if low_rank else ())
        changes = {id(layers.matrix(name)): (next(pairs), next(pairs)) for name in low_rank or ()}

        def step(
            ops: Ops, x: Tensor, rotation: Tensor, carried: Tensor, wanted: Indices, before: Indices
        ) -> list[Tensor]:
            ops = cast(Ops, AdaptedOps(ops, changes)) if changes else ops
            hidden = layers.trunk(ops, x, rotation)
            if config.has_mtp:
                layers.fill_mtp(ops, x, ops.take_rows((carried, hidden), before), rotation)
            return [ops.linear(ops.take_rows((hidden,), wanted), layers.head), hidden]

        def draft(ops: Ops, x: Tensor, rotation: Tensor, previous: Tensor) -> list[Tensor]:
            hidden = layers.mtp(ops, x, previous, rotation)
            return [ops.linear(hidden, draft_head), hidden]

        self._step = backend.compile(step, 3, 2)
        self._draft = backend.compile(draft, 3, 0) if config.has_mtp else None

    def forward(self, spans: Sequence[Span]) -> list[SpanOutput]:
        """Each span must then be committed before its sequence is used again."""
        wanted: list[int] = []
        before: list[int] = []  # each token's predecessor, among the spans' carried outputs and then this batch's
        slices = []
        for index, span in enumerate(spans):
            first, last = len(before), len(before) + len(span.tokens)
            slices.append((slice(len(wanted), len(wanted) + span.num_logits), slice(first, last)))
            wanted += range(last - span.num_logits, last)
            before += [index, *range(len(spans) + first, len(spans) + last - 1)]
        inputs = self._inputs(spans)
        logits, hidden = self._step(spans, (*inputs, self._carried([span.state for span in spans])), (wanted, before))
        return [SpanOutput(logits[logit_rows], hidden[rows]) for logit_rows, rows in slices]

    def commit(self, span: Span, output: SpanOutput, num_accepted: int = 0) -> None:
        """Advances the span's sequence by its tokens, of the drafts only the first `num_accepted`."""
        count = len(span.tokens) - span.num_drafts + num_accepted
        span.state.length += count
        span.state.num_pending = num_accepted
        if self.config.has_mtp:
            span.state.hidden = output.hidden[count - 1].copy()

    def choose_draft_tokens(self, tokens: Ints) -> None:
        """Drafts come from a copy of these rows of the output head, as many as `draft_tokens` has."""
        places, new = (
            np.flatnonzero(~np.isin(self.draft_tokens, tokens)),
            np.sort(tokens[~np.isin(tokens, self.draft_tokens)]),
        )
        self.backend.copy_rows(self._draft_head, places.tolist(), self._layers.head, new.tolist())
        self.draft_tokens[places] = new

    def draft(self, states: Sequence[SequenceState], tokens: Sequence[int], depth: int) -> list[list[int]]:
        """The MTP head's guesses at the `depth` tokens after each sequence's next. Its pages need room for them."""
        assert self._draft
        previous, steps = self._carried(states), []
        for ahead in range(depth):
            spans = [Span(replace(state, length=state.length + ahead), [token]) for state, token in zip(states, tokens)]
            logits, hidden = self._draft(spans, (*self._inputs(spans), previous), ())
            tokens, previous = [int(self.draft_tokens[row.argmax()]) for row in logits], hidden.copy()
            steps.append(tokens)
        return [list(guesses) for guesses in zip(*steps)]

    def _inputs(self, spans: Sequence[Span]) -> tuple[Floats, Floats]:
        """The embeddings and the rotation."""
        x = self.backend.embed(self._layers.embedding, [token for span in spans for token in span.tokens])
        positions, first = np.empty((len(x), 3), np.int32), 0
        for span in spans:
            start, count = span.state.length + span.state.position_shift, len(span.tokens)
            positions[first : first + count] = (
                np.arange(start, start + count)[:, None] if span.positions is None else span.positions
            )
            for offset, rows in span.embeddings:
                x[first + offset : first + offset + len(rows)] = rows
            first += count
        return x, self._rope(positions)

    def _carried(self, states: Sequence[SequenceState]) -> Floats:
        return np.array([self._nothing if state.hidden is None else state.hidden for state in states])
