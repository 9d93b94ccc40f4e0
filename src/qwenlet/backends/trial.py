"""Runs the same made-up layers on a device and on the CPU, and compares their results and their speed."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.core.batch import PAGE_TOKENS, SequenceState, Span, pages_for
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.ops import AttentionLayer, Backend, DeltaLayer, Ops, Tensor
from qwenlet.core.tensors import Q4_K, Q5_K, Q6_K, Q8_0, Floats, StoredTensor, TensorType

EPSILON = 1e-6
TOLERANCE = 0.02  # of the results' range. The CPU's 8-bit activations alone account for 0.3 to 0.8%.
DISTINCT_ROWS = 67  # of a matrix; they are repeated, since quantizing them all would take long
DECODE_STEPS = 9


@dataclass(frozen=True)
class Size:
    """The shapes of a trial. The defaults are the 4B's."""

    width: int = 2560
    ffn_size: int = 9216
    attention: AttentionConfig = AttentionConfig(16, 4, 256, 64, True, True)  # noqa: RUF009
    delta: DeltaConfig = DeltaConfig(16, 32, 128, 128, 4)  # noqa: RUF009
    prefill_tokens: int = 128
    num_pairs: int = 3  # of layers. They share their weights, which are larger than a processor's cache anyway.
    # Of the long context. From 4,096 keys on MLX uses other kernels, and past 2,048 each of Triton's programs loops.
    long_pages: int = 17


SMALL = Size(256, 512, AttentionConfig(4, 2, 64, 16, True, True), DeltaConfig(2, 4, 64, 64, 4), 70, 2, 3)


@dataclass(frozen=True)
class Outcome:
    """What one backend made of the trial."""

    results: Floats
    prefill_seconds: float
    decode_seconds: float  # of one step


@dataclass(frozen=True)
class Comparison:
    """A device beside the CPU."""

    error: float  # the largest difference in the results, as a share of their range
    prefill_speedup: float
    decode_speedup: float

    @property
    def agrees(self) -> bool:
        return self.error < TOLERANCE

    @property
    def is_faster(self) -> bool:
        return min(self.prefill_speedup, self.decode_speedup) > 1


def compare(device: Backend, cpu: Backend, size: Size) -> Comparison:
    """Runs the trial on both."""
    theirs = _run(device, size)
    ours = _run(cpu, size)
    pairs = [(theirs.results, ours.results), *zip(_attend_far(device, size), _attend_far(cpu, size))]
    return Comparison(
        error=float(np.max([np.abs(got - expected).max() / np.ptp(expected) for got, expected in pairs])),
        prefill_speedup=ours.prefill_seconds / theirs.prefill_seconds,
        decode_speedup=ours.decode_seconds / theirs.decode_seconds,
    )


class _Layers:
    """A DeltaNet layer and an attention layer with seeded weights, in the types that published files mix."""

    def __init__(self, backend: Backend, size: Size) -> None:
        self._backend = backend
        self._size = size
        self._rng = np.random.default_rng(0)
        delta = size.delta
        heads = delta.num_value_heads
        queries = size.attention.num_heads * size.attention.head_size
        keys = size.attention.num_kv_heads * size.attention.head_size
        self._norm = self._vector(size.width)
        self._head_norm = self._vector(size.attention.head_size)
        self._delta_inputs = [
            self._matrix(Q5_K, delta.channels, size.width),
            self._matrix(Q4_K, delta.value_width, size.width),
            self._matrix(Q8_0, heads, size.width),
            self._matrix(Q8_0, heads, size.width),
        ]
        self._delta_vectors = [
            self._vector(delta.conv_width, delta.channels),
            backend.vector(np.linspace(-0.01, -1, heads, dtype=np.float32)),
            self._vector(heads),
            self._vector(delta.value_size),
        ]
        self._delta_output = self._matrix(Q5_K, size.width, delta.value_width)
        self._attention_inputs = [self._matrix(Q4_K, rows, size.width) for rows in (2 * queries, keys, keys)]
        self._attention_output = self._matrix(Q4_K, size.width, queries)
        self._gate = self._matrix(Q4_K, size.ffn_size, size.width)
        self._up = self._matrix(Q4_K, size.ffn_size, size.width)
        self._down = self._matrix(Q6_K, size.width, size.ffn_size)

    def _vector(self, *shape: int) -> Tensor:
        return self._backend.vector(self._rng.uniform(0.5, 1, shape).astype(np.float32))

    def _matrix(self, type_: TensorType, num_rows: int, num_cols: int) -> Tensor:
        values = self._rng.standard_normal((DISTINCT_ROWS, num_cols), np.float32) * np.float32(0.5 / num_cols**0.5)
        blocks = quantize_rows(type_, values)
        order = self._rng.integers(0, DISTINCT_ROWS, num_rows)
        stored = StoredTensor(type_, (num_rows, num_cols), lambda first, last: blocks[order[first:last]])
        return self._backend.matrices([stored])[0]

    def step(self, ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        for index in range(self._size.num_pairs):
            delta = DeltaLayer(self._size.delta, EPSILON, index, *self._delta_vectors)
            inputs = ops.linears(ops.norm(x, self._norm, EPSILON), *self._delta_inputs)
            x = self._ffn(ops, ops.linear(ops.gated_delta(delta, *inputs), self._delta_output, x))
            attention = AttentionLayer(self._size.attention, EPSILON, "f16", index, self._head_norm, self._head_norm)
            q, k, v = ops.linears(ops.norm(x, self._norm, EPSILON), *self._attention_inputs)
            x = self._ffn(ops, ops.linear(ops.attention(attention, q, k, v, rotation), self._attention_output, x))
        return [x]

    def _ffn(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(ops.swiglu(ops.norm(x, self._norm, EPSILON), self._gate, self._up), self._down, x)


def _run(backend: Backend, size: Size) -> Outcome:
    """Runs a prompt, a step with drafts and some decode steps, twice. The first time may compile kernels."""
    program = backend.compile(_Layers(backend, size).step, 2, 0)
    for _ in range(2):
        rng = np.random.default_rng(1)
        page = backend.allocate(size.num_pairs * backend.attention_bytes(size.attention, "f16"))
        state = SequenceState(0, [page], backend.allocate(size.num_pairs * backend.delta_bytes(size.delta)))
        results = []
        seconds = []
        for count, num_drafts in [(size.prefill_tokens, 0), (4, 3), *[(1, 0)] * DECODE_STEPS]:
            x = rng.standard_normal((count, size.width), np.float32)
            rotation = _rotation(rng, count, size.attention)
            start = time.perf_counter()
            (out,) = program([Span(state, [0] * count, num_drafts)], [x, rotation], [])
            seconds.append(time.perf_counter() - start)
            results.append(out - x)
            state.length += count
            state.num_pending = num_drafts
    return Outcome(np.vstack(results), seconds[0], statistics.median(seconds[2:]))


def _attend_far(backend: Backend, size: Size) -> list[Floats]:
    """Attention alone, for a prompt, drafts and a decode step at the end of a long context that is only written."""
    config = size.attention
    norm = backend.vector(np.ones(config.head_size, np.float32))
    layer = AttentionLayer(config, EPSILON, "f16", 0, norm, norm)

    def only_write(ops: Ops, k: Tensor, v: Tensor, rotation: Tensor) -> list[Tensor]:
        ops.attention(layer, None, k, v, rotation)
        return []

    write = backend.compile(only_write, 3, 0)
    attend = backend.compile(lambda ops, q, k, v, rotation: [ops.attention(layer, q, k, v, rotation)], 4, 0)
    rng = np.random.default_rng(2)

    def keys_and_values(count: int) -> list[Floats]:
        k, v = rng.standard_normal((2, count, config.num_kv_heads * config.head_size), np.float32)
        return [k, v, _rotation(rng, count, config)]

    steps = [(size.prefill_tokens, 0), (4, 3), (1, 0)]
    num_pages = size.long_pages + pages_for(sum(count for count, _ in steps))
    state = SequenceState(0, [backend.allocate(backend.attention_bytes(config, "f16")) for _ in range(num_pages)])
    for _ in range(size.long_pages):
        write([Span(state, [0] * PAGE_TOKENS)], keys_and_values(PAGE_TOKENS), [])
        state.length += PAGE_TOKENS
    results = []
    for count, num_drafts in steps:
        q = rng.standard_normal((count, 2 * config.num_heads * config.head_size), np.float32)  # with its gates
        (out,) = attend([Span(state, [0] * count, num_drafts)], [q, *keys_and_values(count)], [])
        results.append(out.copy())
        state.length += count
    return results


def _rotation(rng: np.random.Generator, count: int, config: AttentionConfig) -> Floats:
    angles = rng.uniform(0, 6, (count, config.rotary_size // 2)).astype(np.float32)
    return np.hstack((np.cos(angles), np.sin(angles)))
