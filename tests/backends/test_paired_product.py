"""The 8-bit product of encoders, whose 16-bit sums on AVX2 must never overflow."""

import gguf
import numpy as np
import pytest

from qwenlet.backends.native import NativeBackend, _core
from qwenlet.backends.native.quantizer import in_paired_8_bits
from qwenlet.core.tensors import StoredTensor


@pytest.mark.parametrize("instruction_set", _core.instruction_sets())
@pytest.mark.parametrize("num_tokens", [1, 3, 40])
@pytest.mark.parametrize("pattern", [[1, 1], [-1, -1], [1, -1], [1, 0], [0.5, 0.5, 1, 0], None])
def test_it_errs_only_by_rounding_the_activations(instruction_set, num_tokens, pattern):
    rng = np.random.default_rng(num_tokens)
    weights = rng.standard_normal((40, 288), np.float32)
    weights[0] = 1
    weights[1] = -1
    x = rng.standard_normal((num_tokens, 288), np.float32)
    if pattern:
        x[:] = np.resize(pattern, 288)
    stored = in_paired_8_bits(StoredTensor.of(weights))
    exact_weights = gguf.dequantize(stored.read(0, 40), gguf.GGMLQuantizationType.Q8_0).astype(float)
    backend = NativeBackend(2, instruction_set)
    [matrix] = backend.matrices([stored])
    [result] = backend.compile(lambda ops, x: [ops.linear(x, matrix)], 1, 0)([], [x], [])

    # A block's step is at most twice its largest value over 127, and rounding errs by half a step.
    half_steps = np.abs(x).reshape(num_tokens, -1, 32).max(2).repeat(32, 1) / 127
    error = np.abs(result - x @ exact_weights.T)
    assert (error <= 1.001 * half_steps @ np.abs(exact_weights).T).all()
    if not pattern:
        assert np.linalg.norm(error) < 0.01 * np.linalg.norm(result)
