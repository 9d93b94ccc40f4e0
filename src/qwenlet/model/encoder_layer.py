"""One layer of a BERT-type encoder: its ops, and how its weights are prepared for them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qwenlet.checkpoint.encoder import EncoderCheckpoint, EncoderLayer, WeightAndBias
from qwenlet.core.ops import AttentionLayer, Backend, Matrix, Ops, Tensor, Vector
from qwenlet.core.tensors import Floats, StoredTensor

Compress = Callable[[StoredTensor], StoredTensor]

SMOOTHING = 0.6  # the power of a channel's size that moves into the weights; 0.55 to 0.7 are alike on all-MiniLM-L6-v2
MAX_BUCKETED_DISTANCE = 128  # MPNet's
KEY_BLOCK = 64  # attention reads the biases of this many keys at a time, even past the last


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Vector


@dataclass(frozen=True)
class Norm:
    weight: Vector
    bias: Vector
    epsilon: float

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.epsilon, self.bias)

    def alone(self, ops: Ops, x: Tensor) -> list[Tensor]:
        """The norm as a whole program."""
        return [self(ops, x)]


@dataclass(frozen=True)
class Layer:
    """A layer in two steps, because every key must be written before any query reads.

    It takes the state before the previous layer's last norm, and returns the state before its own, so that each norm
    can be applied twice: as it is for the residual, and smoothed for the products.

    Keys and values have no bias here. The keys' adds the same to all of a query's scores, which softmax ignores, and
    the values' passes through the weighted mean unchanged, so it is folded into the output's.
    """

    writing: AttentionLayer
    reading: AttentionLayer
    activation: str
    input_norm: Norm
    smoothed_input_norm: Norm
    query: Linear
    key: Matrix
    value: Matrix
    output: Linear
    attention_norm: Norm
    smoothed_attention_norm: Norm
    up: Linear
    down: Linear

    def write(self, ops: Ops, state: Tensor, rotation: Tensor) -> list[Tensor]:
        k, v = ops.linears(self.smoothed_input_norm(ops, state), self.key, self.value)
        ops.attention(self.writing, None, k, v, rotation)
        return []

    def read(self, ops: Ops, state: Tensor, rotation: Tensor) -> list[Tensor]:
        return [self._feed_forward(ops, self._attend(ops, state, rotation))]

    def read_and_show(self, ops: Ops, state: Tensor, rotation: Tensor) -> list[Tensor]:
        """Like `read`, and also returns what the two norms give."""
        attended = self._attend(ops, state, rotation)
        return [self._feed_forward(ops, attended), self.input_norm(ops, state), self.attention_norm(ops, attended)]

    def _attend(self, ops: Ops, state: Tensor, rotation: Tensor) -> Tensor:
        x = self.input_norm(ops, state)
        q = ops.linear(x, self.query.weight, bias=self.query.bias)
        attended = ops.attention(self.reading, q, None, None, rotation)
        return ops.linear(attended, self.output.weight, residual=x, bias=self.output.bias)

    def _feed_forward(self, ops: Ops, state: Tensor) -> Tensor:
        smoothed = self.smoothed_attention_norm(ops, state)
        up = ops.linear(smoothed, self.up.weight, bias=self.up.bias, activation=self.activation)
        return ops.linear(up, self.down.weight, residual=self.attention_norm(ops, state), bias=self.down.bias)


@dataclass(frozen=True)
class Smoothing:
    """Factors that divide a norm's channels and multiply the next product's columns, which leaves the result as it is.

    A few channels of a BERT are up to 50 times the others, and would take all the levels of their 8-bit blocks.
    """

    input: Floats
    attention: Floats

    @staticmethod
    def measured(inputs: Floats, attended: Floats) -> "Smoothing":
        """Takes what the two norms gave for some sample text."""
        return Smoothing(_factors(inputs), _factors(attended))


def _factors(x: Floats) -> Floats:
    size = np.sqrt(np.square(x).mean(axis=0))
    factors: Floats = np.maximum(size / (np.median(size) + 1e-6), 1) ** SMOOTHING
    return factors


class LayerBuilder:
    """Puts an encoder's weights on a backend."""

    def __init__(self, backend: Backend, checkpoint: EncoderCheckpoint, compress: Compress | None) -> None:
        self._backend = backend
        self._checkpoint = checkpoint
        self._compress = compress
        self._writing = AttentionLayer(checkpoint.attention, checkpoint.epsilon, "f32", 0)
        self._reading = self._writing
        if checkpoint.relative_bias is not None:
            bias = distance_bias(checkpoint.relative_bias, len(checkpoint.positions) + KEY_BLOCK)
            self._reading = replace(self._writing, distance_bias=backend.vector(bias))

    def layer(self, stored: EncoderLayer, input_norm: WeightAndBias, smoothing: Smoothing | None = None) -> Layer:
        input_factors = smoothing.input if smoothing else None
        attention_factors = smoothing.attention if smoothing else None
        value_bias = np.einsum("oi,i->o", stored.output.weight.floats(), stored.value.bias.floats())
        output_bias = StoredTensor.of(stored.output.bias.floats() + value_bias)
        return Layer(
            writing=self._writing,
            reading=self._reading,
            activation=self._checkpoint.activation,
            input_norm=self.norm(input_norm),
            smoothed_input_norm=self.norm(input_norm, input_factors),
            query=self._linear(stored.query),
            key=self._matrix(stored.key.weight, input_factors),
            value=self._matrix(stored.value.weight, input_factors),
            output=self._linear(WeightAndBias(stored.output.weight, output_bias)),
            attention_norm=self.norm(stored.attention_norm),
            smoothed_attention_norm=self.norm(stored.attention_norm, attention_factors),
            up=self._linear(stored.up, attention_factors),
            down=self._linear(stored.down),
        )

    def norm(self, stored: WeightAndBias, factors: Floats | None = None) -> Norm:
        divisors = np.float32(1) if factors is None else factors
        weight = self._backend.vector(stored.weight.floats() / divisors)
        bias = self._backend.vector(stored.bias.floats() / divisors)
        return Norm(weight, bias, self._checkpoint.epsilon)

    def _linear(self, stored: WeightAndBias, factors: Floats | None = None) -> Linear:
        return Linear(self._matrix(stored.weight, factors), self._backend.vector(stored.bias.floats()))

    def _matrix(self, stored: StoredTensor, factors: Floats | None) -> Matrix:
        if factors is not None:
            stored = StoredTensor.of(stored.floats() * factors)
        if self._compress:
            stored = self._compress(stored)
        return self._backend.matrices([stored])[0]


def distance_bias(table: Floats, reach: int) -> Floats:
    """Spreads MPNet's [buckets, heads] to [heads, 2 x reach], by a key's position less the query's.

    Each direction has half of the buckets. Half of those are for one distance each, and the rest grow geometrically.
    """
    offsets = np.arange(-reach, reach)
    distances = np.abs(offsets)
    num_buckets = len(table) // 2
    num_exact = num_buckets // 2
    ratios = np.maximum(distances, num_exact) / num_exact
    grown = np.log2(ratios) * (num_buckets - num_exact) / np.log2(MAX_BUCKETED_DISTANCE / num_exact)
    far = np.minimum(num_exact + grown.astype(int), num_buckets - 1)
    buckets = np.where(distances < num_exact, distances, far) + np.where(offsets > 0, num_buckets, 0)
    return np.ascontiguousarray(table[buckets].T)
