"""The vision tower's product: 12-bit weights, with 16-bit activations whose sums must never overflow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwenlet.backends.native import NativeBackend, _core
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.core.tensors import Q12, StoredTensor


@pytest.fixture(scope="module", params=_core.instruction_sets())
def backend(request):
    return NativeBackend(3, request.param)


def loaded(backend, weights):
    blocks = quantize_rows(Q12, weights, instruction_set=backend.instruction_set)
    return backend.matrices([StoredTensor(Q12, weights.shape, lambda first, last: blocks[first:last])])[0]


def product(backend, matrix, x):
    return backend.compile(lambda ops, x: ops.linears(x, matrix, matrix), 1, 0)([], [x], [])[1].copy()


def block_maxima(values):
    return np.abs(values).reshape(len(values), -1, 128).max(2).repeat(128, 1).astype(float)


@pytest.mark.parametrize("size", [0, 1e-20, 1e-4, 1, 1e20])
def test_a_weight_moves_by_half_a_step_at_most(backend, size):
    weights = size * np.random.default_rng(0).standard_normal((40, 384), np.float32)
    decoded = backend.embed(loaded(backend, weights), range(40))
    half_steps = block_maxima(weights) / 2047 / 2
    assert (np.abs(decoded - weights) <= (1 + 2**-7) * half_steps).all()  # a scale is rounded up to BF16


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.integers(1, 26) | st.just(300), st.integers(1, 170), st.integers(1, 5))
def test_it_errs_only_by_rounding_and_ignores_the_batch(backend, seed, num_tokens, num_rows, num_blocks):
    rng = np.random.default_rng(seed)
    matrix = loaded(backend, rng.standard_normal((num_rows, 128 * num_blocks), np.float32))
    weights = backend.embed(matrix, range(num_rows)).astype(float)
    x = rng.standard_t(3, (num_tokens, 128 * num_blocks)).astype(np.float32)
    result = product(backend, matrix, x)
    block_means = np.abs(x).reshape(num_tokens, -1, 128).mean(2).repeat(128, 1)
    half_steps = np.maximum(block_maxima(x) / 32767, block_means / 8190) / 2
    assert (np.abs(result - x @ weights.T) <= half_steps @ np.abs(weights).T).all()
    assert np.array_equal(product(backend, matrix, x[-1:]), result[-1:])


def test_the_largest_sums_and_zeros(backend):
    weights = np.float32([[2047], [-2047], [0]]).repeat(256, 1)
    x = np.float32([np.resize(pattern, 256) for pattern in ([1], [-1], [0], [1, 0, 0, 0], [-1, 0, 0, 0, 0])])
    np.testing.assert_allclose(product(backend, loaded(backend, weights), x), x @ weights.T, rtol=1e-6)
