"""The arithmetic of prefill, which may round further than that of decode: by how much, and never by its batch."""

import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import random_matrix

from qwenlet.backends.native import NativeBackend, _core
from qwenlet.core import tensors
from qwenlet.core.batch import SequenceState, Span, pages_for
from qwenlet.core.config import AttentionConfig
from qwenlet.core.ops import AttentionLayer

QUANTIZED = [type_ for type_ in tensors.TUNED_TYPES if type_.block_values > 1]
each_type = pytest.mark.parametrize("type_", QUANTIZED, ids=lambda type_: type_.name)
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module", params=_core.instruction_sets())
def backend(request):
    return NativeBackend(3, request.param)


def spans_of(num_decoded, num_prefilled):
    counts = {False: num_decoded, True: num_prefilled}
    return [Span(SequenceState(), range(count), prefill=prefill) for prefill, count in counts.items() if count]


def product(backend, stored):
    [matrix] = backend.matrices([stored])
    program = backend.compile(lambda ops, x: [ops.linear(x, matrix)], 1, 0)
    return lambda x, num_decoded=0: program(spans_of(num_decoded, len(x) - num_decoded), [x], [])[0].copy()


def half_steps(values):
    """What rounding to bytes moves a value by at most, with one scale for 128 columns."""
    return np.abs(values).reshape(len(values), -1, 128).max(2).repeat(128, 1) / 254


@each_type
@settings(max_examples=5)
@given(seeds, st.integers(1, 20) | st.just(300), st.integers(1, 170), st.integers(1, 3))
def test_a_product_errs_only_by_rounding_to_bytes(backend, type_, seed, num_tokens, num_rows, num_chunks):
    rng = np.random.default_rng(seed)
    stored, weights = random_matrix(rng, type_, num_rows, 256 * num_chunks)
    x = rng.standard_normal((num_tokens, 256 * num_chunks), np.float32)
    error = product(backend, stored)(x) - x @ weights.T
    # Each rounding is uniform within half a step, so this is six standard deviations of their sum.
    variance = (half_steps(x) ** 2 @ weights.T**2 + x**2 @ half_steps(weights).T ** 2) / 3
    assert (np.abs(error) <= 6 * np.sqrt(variance)).all()


@each_type
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_sums_do_not_overflow_at_their_extremes(backend, type_, byte):
    stored, weights = random_matrix(np.random.default_rng(byte), type_, 32, 512, byte)
    x = np.ones((4, 512), np.float32) * np.float32([[1], [-1], [1e20], [0]])
    error = product(backend, stored)(x) - x @ weights.T
    assert (np.abs(error) <= 2 * np.abs(x) @ half_steps(weights).T + 1e-6).all()


@each_type
@settings(max_examples=3)
@given(seeds, st.integers(0, 12), st.integers(1, 20) | st.just(300))
def test_a_token_s_product_does_not_depend_on_its_batch(backend, type_, seed, num_decoded, num_prefilled):
    rng = np.random.default_rng(seed)
    multiply = product(backend, random_matrix(rng, type_, 70, 512)[0])
    x = rng.standard_normal((num_decoded + num_prefilled, 512), np.float32)
    together = multiply(x, num_decoded)
    for row in {0, max(num_decoded - 1, 0), num_decoded, len(x) - 1}:
        assert np.array_equal(multiply(x[row : row + 1], int(row < num_decoded))[0], together[row])


def test_fused_products_take_each_row_s_own_residuals(backend):
    rng = np.random.default_rng(0)
    gate, up = backend.matrices([random_matrix(rng, type_, 64, 256)[0] for type_ in (tensors.Q4_K, tensors.Q8_0)])

    def function(ops, x, first, second):
        return [ops.swiglu(x, gate, up, (first, second)), ops.linear(x, gate, first), *ops.linears(x, up, gate)]

    program = backend.compile(function, 3, 0)
    inputs = [rng.standard_normal((9, width), np.float32) / 100 for width in (256, 64, 64)]
    together = [out.copy() for out in program(spans_of(2, 7), inputs, [])]
    for spans, rows in ((spans_of(2, 0), slice(0, 2)), (spans_of(0, 7), slice(2, 9))):
        for apart, whole in zip(program(spans, [x[rows] for x in inputs], []), together, strict=True):
            assert np.array_equal(apart, whole[rows])


def test_spans_of_prefill_must_come_last(backend):
    program = backend.compile(lambda ops, x: [x], 1, 0)
    with pytest.raises(ValueError, match="must come last"):
        program(spans_of(1, 1)[::-1], [np.zeros((2, 16), np.float32)], [])


def attended(backend, q, k, v, kv_type, cuts=None):
    """One head of causal attention in spans that end at the cuts, or with no cuts an encoder's."""
    config = AttentionConfig(1, 1, q.shape[1], 2, False, False)
    layer = AttentionLayer(config, 1e-6, kv_type, 0)
    pages = [backend.allocate(backend.attention_bytes(config, kv_type)) for _ in range(pages_for(len(k)))]
    for page in pages:
        page.bytes()[:] = 0xFF  # what a page holds past its tokens counts for nothing, even if it is no number
    no_rotation = np.tile(np.float32([1, 0]), (len(q), 1))

    def run(function, start, *inputs):
        span = Span(SequenceState(start, pages), range(len(inputs[0])), prefill=True)
        return backend.compile(function, len(inputs), 0)([span], inputs, [])

    if cuts is None:
        run(lambda ops, *inputs: ops.attention(layer, None, *inputs) and [], 0, k, v, no_rotation)
        return run(lambda ops, q, turn: [ops.attention(layer, q, None, None, turn)], len(k), q, no_rotation)[0]
    outputs = []
    for first, last in zip([0, *cuts], [*cuts, len(q)]):
        inputs = [x[first:last] for x in (q, k, v, no_rotation)]
        outputs += run(lambda ops, *inputs: [ops.attention(layer, *inputs)], first, *inputs)
    return np.vstack(outputs)


def by_definition(q, k, v, causal):
    scores = q.astype(float) @ k.T / np.sqrt(q.shape[1])
    if causal:
        scores[np.triu_indices(len(q), 1)] = -np.inf
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True) @ v


def test_attention_with_a_sink_keeps_the_small_weights(backend):
    """Real models give most of the weight to the first token, whose value is next to nothing."""
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 700, 64)).astype(np.float16).astype(np.float32)
    q[:, 0] = 4
    k[0, 0] = 24
    v[0] = 0
    v[5] *= 100
    expected = by_definition(q, k, v, causal=True)
    error = attended(backend, q, k, v, "f16", [300]) - expected
    assert (np.linalg.norm(error, axis=1) <= 2e-3 * np.linalg.norm(expected, axis=1) + 1e-30).all()


@settings(max_examples=5)
@given(seeds, st.sets(st.integers(1, 399), max_size=4), st.sampled_from(["f16", "q8"]))
def test_integer_attention_does_not_depend_on_spans_or_threads(backend, seed, cuts, kv_type):
    if backend.instruction_set in ("portable", "neon", "dotprod", "i8mm"):
        pytest.skip("floats are as fast there")
    q, k, v = np.random.default_rng(seed).standard_normal((3, 400, 32), np.float32)
    whole = attended(NativeBackend(1, backend.instruction_set), q, k, v, kv_type, [])
    assert np.array_equal(attended(backend, q, k, v, kv_type, sorted(cuts)), whole)


@pytest.mark.parametrize("kv_type, bound", [("f16", 1e-3), ("q8", 2e-2)])
@pytest.mark.parametrize("length", [1, 63, 64, 330])
def test_an_encoder_s_attention(backend, kv_type, bound, length):
    q, k, v = np.random.default_rng(length).standard_normal((3, length, 64), np.float32)
    assert_close(attended(backend, q, k, v, kv_type), by_definition(q, k, v, causal=False), bound)
