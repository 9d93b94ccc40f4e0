"""Runs batches of spans through the layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from qwenlet.core.batch import SequenceState, Shortlist, Span
from qwenlet.core.config import ModelConfig
from qwenlet.core.ops import Backend, Indices, Ops, Tensor, Traceable
from qwenlet.core.tensors import Floats, Ints, StoredTensor
from qwenlet.model.layers import Layers
from qwenlet.model.lora import AdaptedOps, LowRank
from qwenlet.model.rope import Rope

DRAFT_HEAD_ROWS = 49152  # a fifth of Qwen3.5's output head
ONLY_THE_BEST = Shortlist(1, np.empty(0, np.int32))
EVERY_LOGIT = Shortlist(0, np.empty(0, np.int32))

LowRankTensors = Mapping[str, tuple[StoredTensor, StoredTensor]]


class SpanOutput(NamedTuple):
    """What the model gave for a span. It is valid until the next `forward`."""

    logits: Floats  # [num_logits, vocab]
    hidden: Floats  # [tokens, width]; no rows if nothing in the batch needed them


def sequence_bytes(backend: Backend, config: ModelConfig, kv_type: str) -> tuple[int, int]:
    """Returns the sizes of a page of the KV cache and of a recurrent state."""
    page_bytes = backend.attention_bytes(config.attention, kv_type) * _num_attention_layers(config)
    if not config.delta:
        return page_bytes, 0
    return page_bytes, backend.delta_bytes(config.delta) * config.recurrent.count(True)


def mirror_bytes(backend: Backend, config: ModelConfig, kv_type: str) -> int:
    """What a running sequence takes for each of its pages, besides the page."""
    return backend.mirror_bytes(config.attention, kv_type) * _num_attention_layers(config)


def _num_attention_layers(config: ModelConfig) -> int:
    return config.recurrent.count(False) + int(config.has_mtp)


def _load_changes(backend: Backend, layers: Layers, low_rank: LowRankTensors) -> dict[int, LowRank]:
    """Loads an adapter's matrices, by the `id` of the matrix that each pair changes."""
    if not low_rank:
        return {}
    loaded = backend.matrices([tensor for pair in low_rank.values() for tensor in pair])
    return {id(layers.matrix(name)): LowRank(a, b) for name, a, b in zip(low_rank, loaded[::2], loaded[1::2])}


class Decoder:
    """Runs prefill, decode and the verifying of drafts as one kind of step, and drafts with the MTP head.

    The MTP layer keeps the pair (output for token p - 1, token p) at position p, so that a page depends on no later
    token and can be shared like any other.
    """

    def __init__(
        self,
        backend: Backend,
        config: ModelConfig,
        stored: Mapping[str, StoredTensor],
        kv_type: str,
        low_rank: LowRankTensors | None = None,
    ) -> None:
        """Loads the weights. `low_rank` has, for some matrices, LoRA's A and B."""
        self.backend = backend
        self.config = config
        self.page_bytes, self.state_bytes = sequence_bytes(backend, config, kv_type)
        self._rope = Rope(config.rope, config.attention.rotary_size)
        self._no_hidden = np.zeros(config.hidden_size, np.float32)
        # The token in each row of the draft head, or -1 until one is chosen.
        self.draft_tokens = np.full(min(DRAFT_HEAD_ROWS, config.vocab_size), -1, np.int32)

        # The programs refer to these and not to the decoder, which avoids a cycle.
        stored = {**stored, config.head_name: backend.as_head(stored[config.head_name])}
        layers = Layers(backend, config, stored, kv_type)
        draft_head = backend.empty_matrix(stored[config.head_name], len(self.draft_tokens))
        changes = _load_changes(backend, layers, low_rank or {})

        def adapted(ops: Ops) -> Ops:
            return cast(Ops, AdaptedOps(ops, changes)) if changes else ops

        def fill(ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
            layers.fill_caches(adapted(ops), x, rotation)
            return []

        def step(
            ops: Ops, x: Tensor, rotation: Tensor, carried: Tensor, wanted: Indices, before: Indices, lists: Indices
        ) -> list[Tensor]:
            ops = adapted(ops)
            hidden = layers.trunk(ops, x, rotation)
            if config.has_mtp:
                layers.fill_mtp(ops, x, ops.take_rows((carried, hidden), before), rotation)
            logits = ops.logits(ops.take_rows((hidden,), wanted), layers.head, lists)
            return [logits, hidden]

        def draft(ops: Ops, x: Tensor, rotation: Tensor, previous: Tensor, lists: Indices) -> list[Tensor]:
            hidden = layers.mtp(ops, x, previous, rotation)
            return [ops.logits(hidden, draft_head, lists), hidden]

        self._layers = layers
        self.embedding = layers.embedding
        self._draft_head = draft_head
        programs = backend.compile_family({"fill": Traceable(fill, 2), "step": Traceable(step, 3, 3)})
        self._fill = programs["fill"]
        self._step = programs["step"]
        self._draft = backend.compile(draft, 3, 1) if config.has_mtp else None

    def forward(self, spans: Sequence[Span]) -> list[SpanOutput]:
        """Runs one step. Each span must then be committed before its sequence is used again."""
        wanted: list[int] = []  # the rows whose logits are computed
        before: list[int] = []  # each token's predecessor, among the spans' carried outputs and then this batch's
        logit_rows = []
        hidden_rows = []
        for index, span in enumerate(spans):
            first = len(before)
            last = first + len(span.tokens)
            logit_rows.append(slice(len(wanted), len(wanted) + span.num_logits))
            hidden_rows.append(slice(first, last))
            wanted += range(last - span.num_logits, last)
            before.append(index)
            before += range(len(spans) + first, len(spans) + last - 1)
        x, rotation = self._inputs(spans)
        if not wanted and not self.config.has_mtp and not self.backend.is_gpu:
            self._fill(spans, (x, rotation), ())
            nothing = SpanOutput(np.empty((0, self.config.vocab_size), np.float32), x[:0])
            return [nothing] * len(spans)
        carried = self._carried([span.state for span in spans])
        logits, hidden = self._step(spans, (x, rotation, carried), (wanted, before, self._shortlists(spans)))
        return [SpanOutput(logits[some], hidden[rows]) for some, rows in zip(logit_rows, hidden_rows)]

    def commit(self, span: Span, output: SpanOutput, num_accepted: int = 0) -> None:
        """Advances the span's sequence by its tokens, of the drafts only the first `num_accepted`."""
        count = len(span.tokens) - span.num_drafts + num_accepted
        span.state.length += count
        span.state.num_pending = num_accepted
        if self.config.has_mtp:
            span.state.hidden = output.hidden[count - 1].copy()

    def choose_draft_tokens(self, tokens: Ints) -> None:
        """Sets the tokens that can be drafted, as many as `draft_tokens` has. Only the new ones' rows are copied."""
        places = np.flatnonzero(~np.isin(self.draft_tokens, tokens))
        new = np.sort(tokens[~np.isin(tokens, self.draft_tokens)])
        self.backend.copy_rows(self._draft_head, places.tolist(), self._layers.head, new.tolist())
        self.draft_tokens[places] = new

    def draft(self, states: Sequence[SequenceState], tokens: Sequence[int], depth: int) -> list[list[int]]:
        """Returns the MTP head's drafts of the `depth` tokens after each sequence's next. Its pages need room."""
        assert self._draft
        previous = self._carried(states)
        steps = []
        for ahead in range(depth):
            spans = [
                Span(replace(state, length=state.length + ahead), [token], num_logits=1, shortlist=ONLY_THE_BEST)
                for state, token in zip(states, tokens)
            ]
            x, rotation = self._inputs(spans)
            logits, hidden = self._draft(spans, (x, rotation, previous), (self._shortlists(spans),))
            tokens = [int(self.draft_tokens[row.argmax()]) for row in logits]
            previous = hidden.copy()
            steps.append(tokens)
        return [list(drafts) for drafts in zip(*steps)]

    def _shortlists(self, spans: Sequence[Span]) -> list[int]:
        """What `Ops.logits` takes for the spans' rows of logits."""
        if self.backend.is_gpu:  # its recorded steps need inputs of a fixed size
            return []
        numbers = []
        for span in spans:
            for allowed in span.masks or [None] * span.num_logits:
                numbers += (span.shortlist or EVERY_LOGIT).numbers(allowed)
        return numbers

    def _inputs(self, spans: Sequence[Span]) -> tuple[Floats, Floats]:
        """Returns the embeddings and the rotation of the spans' tokens."""
        x = self.backend.embed(self.embedding, [token for span in spans for token in span.tokens])
        positions = np.empty((len(x), 3), np.int32)
        first = 0
        for span in spans:
            count = len(span.tokens)
            if span.positions is None:
                start = span.state.length + span.state.position_shift
                positions[first : first + count] = np.arange(start, start + count)[:, None]
            else:
                positions[first : first + count] = span.positions
            for offset, rows in span.embeddings:
                x[first + offset : first + offset + len(rows)] = rows
            first += count
        return x, self._rope(positions)

    def _carried(self, states: Sequence[SequenceState]) -> Floats:
        """The model's output for each sequence's last token, or zeros for one that has none."""
        return np.array([self._no_hidden if state.hidden is None else state.hidden for state in states])
