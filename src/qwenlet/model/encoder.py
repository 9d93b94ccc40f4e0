"""A BERT-type encoder, run on batches of texts that are packed end to end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qwenlet.checkpoint.embedder_tokenizer import Encoded
from qwenlet.checkpoint.encoder import Affine, EncoderCheckpoint, EncoderLayer
from qwenlet.core.batch import SequenceState, Span
from qwenlet.core.cancellation import raise_if_cancelled
from qwenlet.core.ops import AttentionLayer, Backend, Matrix, Ops, Tensor, Vector
from qwenlet.core.tensors import Q8_0, Floats, Quantize, StoredTensor
from qwenlet.model.packing import ReusedPages, WordTable, batches

BATCH_TOKENS = 1056  # four of the products' groups of tokens; the activations stay in the last cache
BATCH_PAGES = 32
MPNET_MAX_DISTANCE = 128


@dataclass(frozen=True)
class _Linear:
    weight: Matrix
    bias: Vector


@dataclass(frozen=True)
class _Norm:
    weight: Vector
    bias: Vector
    epsilon: float

    def __call__(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return [ops.norm(x, self.weight, self.epsilon, self.bias)]


@dataclass(frozen=True)
class _Layer:
    """A layer in two steps, because every key must be written before any query reads.

    Keys and values have no bias here. The keys' adds the same to all of a query's scores, which softmax ignores, and
    the values' passes through the weighted mean unchanged, so it is folded into the output's.
    """

    attention: AttentionLayer
    activation: str
    query: _Linear
    key: Matrix
    value: Matrix
    output: _Linear
    attention_norm: _Norm
    up: _Linear
    down: _Linear
    ffn_norm: _Norm

    def write(self, ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        k, v = ops.linears(x, self.key, self.value)
        ops.attention(self.attention, None, k, v, rotation)
        return []

    def read(self, ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        q = ops.linear(x, self.query.weight, bias=self.query.bias)
        attended = ops.attention(self.attention, q, None, None, rotation)
        [x] = self.attention_norm(ops, ops.linear(attended, self.output.weight, x, self.output.bias))
        up = ops.linear(x, self.up.weight, bias=self.up.bias, activation=self.activation)
        return self.ffn_norm(ops, ops.linear(up, self.down.weight, x, self.down.bias))


class Encoder:
    """Gives the hidden states of texts. It serves one caller at a time."""

    def __init__(
        self, backend: Backend, checkpoint: EncoderCheckpoint, quantize: Quantize | None, first_only: bool
    ) -> None:
        """With `quantize`, products run in 8 bits. With `first_only`, the last layer runs only on first tokens."""
        self._backend = backend
        self._checkpoint = checkpoint
        self._quantize = quantize
        self._first_only = first_only
        self._words = WordTable(checkpoint.words)
        self._positions = checkpoint.positions + checkpoint.segments[0]
        self._to_second_segment = checkpoint.segments[:2][-1] - checkpoint.segments[0]
        self._pages = ReusedPages(backend, backend.attention_bytes(checkpoint.attention, "f32"), BATCH_PAGES)
        self.size_bytes = self._pages.size_bytes + checkpoint.words.size_bytes

        attention = AttentionLayer(checkpoint.attention, checkpoint.epsilon, "f32", 0)
        steps: dict[str, tuple[Callable[..., list[Tensor]], int]] = {"norm": (self._norm(checkpoint.embedding_norm), 1)}
        for index, stored in enumerate(checkpoint.layers):
            layer = self._layer(stored, attention)
            steps[f"write {index}"] = layer.write, 2
            steps[f"read {index}"] = layer.read, 2
        self._programs = backend.compile_family(steps)

    def _layer(self, stored: EncoderLayer, attention: AttentionLayer) -> _Layer:
        folded = np.einsum("oi,i->o", stored.output.weight.floats(), stored.value.bias.floats())
        output = Affine(stored.output.weight, StoredTensor.of(stored.output.bias.floats() + folded))
        return _Layer(
            attention=attention,
            activation=self._checkpoint.activation,
            query=self._linear(stored.query),
            key=self._matrix(stored.key.weight),
            value=self._matrix(stored.value.weight),
            output=self._linear(output),
            attention_norm=self._norm(stored.attention_norm),
            up=self._linear(stored.up),
            down=self._linear(stored.down),
            ffn_norm=self._norm(stored.ffn_norm),
        )

    def _matrix(self, stored: StoredTensor) -> Matrix:
        if self._quantize:
            stored = stored.quantized(Q8_0, self._quantize)
        self.size_bytes += stored.size_bytes
        return self._backend.matrices([stored])[0]

    def _linear(self, stored: Affine) -> _Linear:
        return _Linear(self._matrix(stored.weight), self._backend.vector(stored.bias.floats()))

    def _norm(self, stored: Affine) -> _Norm:
        weight = self._backend.vector(stored.weight.floats())
        bias = self._backend.vector(stored.bias.floats())
        return _Norm(weight, bias, self._checkpoint.epsilon)

    def hidden_states(self, texts: Sequence[Encoded]) -> Iterator[Floats]:
        """Yields each text's [tokens, width], or with `first_only` its [1, width]."""
        for batch in batches(texts, BATCH_TOKENS, BATCH_PAGES):
            yield from self._run(batch)

    def _run(self, texts: Sequence[Encoded]) -> list[Floats]:
        lengths = [len(text.ids) for text in texts]
        starts = np.cumsum([0, *lengths[:-1]])
        pages = self._pages.lend(lengths)
        empty = [SequenceState(0, own) for own in pages]
        written = [SequenceState(length, own) for length, own in zip(lengths, pages)]
        writing = [Span(state, range(length)) for state, length in zip(empty, lengths)]
        reading = [Span(state, range(length)) for state, length in zip(written, lengths)]

        x = self._embeddings(texts, starts.tolist())
        no_rotation = np.tile(np.array([1, 0], np.float32), (len(x), 1))
        [x[:]] = self._programs["norm"](writing, [x], ())
        num_layers = len(self._checkpoint.layers)
        for index in range(num_layers):
            raise_if_cancelled()
            self._programs[f"write {index}"](writing, [x, no_rotation], ())
            if self._first_only and index == num_layers - 1:
                x = x[starts]
                starts = np.arange(len(texts))
                reading = [Span(state, range(1)) for state in written]
            [x[:]] = self._programs[f"read {index}"](reading, [x, no_rotation[: len(x)]], ())
        return np.split(x, starts[1:])

    def _embeddings(self, texts: Sequence[Encoded], starts: Sequence[int]) -> Floats:
        x = self._words[np.concatenate([text.ids for text in texts])]
        for text, start in zip(texts, starts):
            rows = x[start : start + len(text.ids)]
            rows += self._positions[: len(rows)]
            if text.second_start is not None:
                rows[text.second_start :] += self._to_second_segment
        return x
