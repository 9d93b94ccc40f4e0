"""Each op, on every instruction set and device that this machine has, against slow and obvious numpy."""

import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import assert_close, gpus
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import decoded, exact_in_8_bits, random_matrix
from torch.nn.functional import gelu

from qwenlet.backends.devices import open_backend
from qwenlet.backends.native import NativeBackend, _core
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.core import tensors
from qwenlet.core.batch import MAX_DRAFTS, SequenceState, Span
from qwenlet.core.config import AttentionConfig, DeltaConfig, ExpertConfig
from qwenlet.core.ops import AttentionLayer, DeltaLayer, ExpertLayer

seeds = st.integers(0, 2**32)
each_type = pytest.mark.parametrize("type_", tensors.TUNED_TYPES, ids=lambda type_: type_.name)

INTERPRETED = ["triton"] if find_spec("triton") and "cuda" not in gpus() else []


@pytest.fixture(scope="module", params=[*_core.instruction_sets(), "torch-cpu", "mlx-cpu", *gpus(), *INTERPRETED])
def backend(request):
    if request.param in _core.instruction_sets():
        return NativeBackend(3, request.param)
    backend = open_backend("torch-cpu" if request.param == "triton" else request.param, 1)
    if request.param == "triton":
        backend.use_triton()
    return backend


@pytest.fixture(scope="module")
def compiled(backend):
    if interpreted(backend):
        pytest.skip("the interpreter gets a few chosen cases")
    return backend


def interpreted(backend):
    """That is slow, and gets smaller work."""
    return not backend.is_gpu and getattr(backend, "has_triton", False)


def rounding(backend):
    """A GPU multiplies with 10 bits of precision."""
    return 2e-3 if backend.is_gpu else 0


def widening(backend, type_):
    """MLX rounds some types to this many steps over the range of each 32 weights, which is half a step off at most."""
    steps = {"Q2_K": 15, "Q3_K": 31, "Q6_K": 255}
    return 1 / steps[type_.name] if backend.layout == "mlx" and type_.name in steps else 0


def product(backend, stored, x):
    (matrix,) = backend.matrices([stored])
    return backend.compile(lambda ops, x: [ops.linear(x, matrix)], 1, 0)([], [x], [])[0].copy()


@each_type
@settings(max_examples=12)
@given(seeds, st.integers(1, 20) | st.just(300), st.integers(1, 170), st.integers(1, 3))
def test_products_and_rows(backend, type_, seed, num_tokens, num_rows, width):
    if interpreted(backend):
        num_tokens, num_rows, width = min(num_tokens, 70), num_rows % 40, min(width, 2)
    rng, num_cols = np.random.default_rng(seed), width * (256 if type_.block_values == 256 else 96)
    stored, weights = random_matrix(rng, type_, num_rows + 1, num_cols)
    x = exact_in_8_bits(rng, num_tokens, num_cols)
    result = product(backend, stored, x)
    assert (
        np.abs(result - x @ weights.T).max()
        <= (1e-6 + rounding(backend) + widening(backend, type_)) * (np.abs(x) @ np.abs(weights).T).max()
    )
    if isinstance(backend, NativeBackend):
        assert np.array_equal(product(backend, stored, x[-1:]), result[-1:]), "a token's result depends on its batch"
    for table in (stored, *backend.matrices([stored])):
        assert_close(
            backend.embed(table, [num_rows, 0]),
            weights[[num_rows, 0]],
            1e-6 + rounding(backend) + widening(backend, type_),
        )


@each_type
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_integer_sums_do_not_overflow_at_their_extremes(backend, type_, byte):
    stored, weights = random_matrix(np.random.default_rng(byte), type_, 32, 512, byte)
    for num_tokens in (2, 14):
        x = np.ones((num_tokens, 512), np.float32) * np.resize([1, -1], (num_tokens, 1)).astype(np.float32)
        assert_close(product(backend, stored, x), x @ weights.T, 1e-5 + rounding(backend))


def test_fused_products(backend):
    rng = np.random.default_rng(0)
    k_quant = tensors.Q5_K if widening(backend, tensors.Q6_K) else tensors.Q6_K
    stored, weights = zip(*(random_matrix(rng, t, 96, 256) for t in (tensors.Q8_0, k_quant, tensors.BF16)))
    a, b, c = backend.matrices(stored)
    x, residual = exact_in_8_bits(rng, 11, 256) / 512, rng.standard_normal((11, 96), np.float32)

    bias = rng.standard_normal(96, np.float32)
    vector, copy = backend.vector(bias), backend.empty_matrix(stored[1], 2)
    backend.copy_rows(copy, [1, 0], b, [70, 3])

    def function(ops, x, residual):
        return [
            *ops.linears(x, a, b, c),
            ops.swiglu(x, a, b),
            ops.swiglu(x, a, b, (residual, ops.linear(x, c))),
            ops.linear(x, c, residual),
            ops.linear(x, copy),
            ops.linear(x, a, bias=vector, activation="gelu"),
            ops.linear(x, a, activation="gelu_tanh"),
            ops.norm(residual, vector, 1e-6, vector),
        ]

    pa, pb, pc = (x @ w.T for w in weights)
    expected = pa, pb, pc, silu(pa) * pb, silu(pa + residual) * (pb + pc), pc + residual, pb[:, [3, 70]]
    expected += (gelu(torch.tensor(pa + bias)).numpy(), gelu(torch.tensor(pa), approximate="tanh").numpy())
    expected += (rms_norm(residual - residual.mean(1, keepdims=True), bias) + bias,)
    for actual, wanted in zip(backend.compile(function, 2, 0)([], [x, residual], []), expected, strict=True):
        assert_close(actual, wanted, 1e-5 + rounding(backend))


@pytest.mark.parametrize(
    "type_, bound",
    [("Q8_0", 0.00534), ("Q6_K", 0.01765), ("Q5_K", 0.03586), ("Q4_K", 0.07125), ("Q5_0", 0.0426), ("Q4_0", 0.0858)],
)
@pytest.mark.parametrize("instruction_set", _core.instruction_sets())
def test_encoders_write_what_the_gguf_package_reads(instruction_set, type_, bound):
    """The bounds are the errors of llama.cpp's encoders on the same values."""
    type_ = getattr(tensors, type_)
    encode = partial(quantize_rows, instruction_set=instruction_set)
    values = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    assert np.std(decoded(encode(type_, values), type_) - values) < bound
    important = np.arange(512) % 16 == 3
    weighted = encode(type_, values, np.where(important, 100, 1).astype(np.float32))
    assert type_ == tensors.Q8_0 or np.std((decoded(weighted, type_) - values)[:, important]) < 0.7 * bound
    awkward = np.array(
        [np.zeros(256), np.full(256, 0.5), np.full(256, -3), np.eye(256)[7], np.full(256, 1e-35)], np.float32
    )
    assert_close(decoded(encode(type_, awkward), type_), awkward, 0.005)


def silu(x):
    return x / (1 + np.exp(-x))


def rms_norm(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight


def in_random_spans(rng, program, state, inputs, prefill=False):
    """Feeds the rows in spans with drafts, of which the rejected ones hold noise. Returns the kept outputs."""
    outputs, total = [], len(inputs[0])
    while state.length < total:
        kept = min(int(rng.choice([1, 1, 2, 5, 13, 70, 200])), total - state.length)
        accepted = int(rng.integers(0, min(kept - 1, MAX_DRAFTS) + 1))
        rejected = int(rng.integers(0, MAX_DRAFTS - accepted + 1))
        rows = [np.vstack((x[state.length :][:kept], rng.standard_normal((rejected, x.shape[1])))) for x in inputs]
        span = Span(state, [0] * (kept + rejected), accepted + rejected, prefill=prefill)
        outputs.append(program([span], [x.astype(np.float32) for x in rows], [])[0][:kept].copy())
        state.length, state.num_pending = state.length + kept, accepted
    return np.vstack(outputs)


@settings(max_examples=12)
@given(
    seeds, st.sampled_from([16, 64, 96, 256]), st.integers(1, 4), st.booleans(), st.sampled_from(["f32", "f16", "q8"])
)
def test_attention(compiled, seed, size, group, gated, kv_type):
    check_attention(compiled, seed, size, group, gated, kv_type, 600)


@settings(max_examples=8)
@given(
    seeds, st.sampled_from([16, 64, 96, 256]), st.integers(1, 4), st.booleans(), st.sampled_from(["f32", "f16", "q8"])
)
@pytest.mark.parametrize("instruction_set", _core.instruction_sets())
def test_attention_in_prefill_keeps_the_same_bounds(instruction_set, seed, size, group, gated, kv_type):
    check_attention(NativeBackend(3, instruction_set), seed, size, group, gated, kv_type, 600, prefill=True)


def check_attention(backend, seed, size, group, gated, kv_type, length, prefill=False):
    rng, config = np.random.default_rng(seed), AttentionConfig(2 * group, 2, size, 16, gated, True)
    q = rng.standard_normal((length, 2 * group, 1 + gated, size))
    k, v = rng.standard_normal((2, length, 2, size))
    norms, angles = rng.uniform(0.5, 2, (2, size)).astype(np.float32), rng.uniform(0, 7, (length, 1, 8))

    def rotated(x):
        turned = (x[..., :8] + 1j * x[..., 8:16]) * np.exp(1j * angles)
        return np.concatenate((turned.real, turned.imag, x[..., 16:]), -1).swapaxes(0, 1)

    keys = rotated(rms_norm(k, norms[1])).repeat(group, 0)
    scores = rotated(rms_norm(q[:, :, 0], norms[0])) @ keys.swapaxes(1, 2) / np.sqrt(size)
    weights = np.tril(np.exp(scores))
    expected = (weights / weights.sum(-1, keepdims=True) @ v.swapaxes(0, 1).repeat(group, 0)).swapaxes(0, 1)
    expected = expected / (1 + np.exp(-q[:, :, 1])) if gated else expected

    layer = AttentionLayer(config, 1e-6, kv_type, 1, *map(backend.vector, norms))
    program = backend.compile(lambda ops, *inputs: [ops.attention(layer, *inputs)], 4, 0)
    state = SequenceState(pages=[backend.allocate(2 * backend.attention_bytes(config, kv_type)) for _ in range(3)])
    inputs = [x.reshape(length, -1) for x in (q, k, v, np.concatenate((np.cos(angles), np.sin(angles)), -1))]
    tolerance = {"f32": 1e-5, "f16": 1e-3, "q8": 2e-2}[kv_type] + rounding(backend)
    assert_close(in_random_spans(rng, program, state, inputs, prefill), expected.reshape(length, -1), tolerance)


@settings(max_examples=12)
@given(
    seeds, st.sampled_from([16, 128]), st.sampled_from([32, 48, 128]), st.integers(1, 2), st.sampled_from([0.01, 1, 60])
)
def test_gated_delta(compiled, seed, key_size, value_size, ratio, forgetting):
    check_gated_delta(compiled, seed, key_size, value_size, ratio, forgetting, 150)


def check_gated_delta(backend, seed, key_size, value_size, ratio, forgetting, length):
    rng, config = np.random.default_rng(seed), DeltaConfig(2, 2 * ratio, key_size, value_size, 4)
    heads = config.num_value_heads
    inputs = qkv, z, alpha, beta = [
        rng.standard_normal((length, n)) for n in (config.channels, config.value_width, heads, heads)
    ]
    conv, bias, norm = (rng.standard_normal(shape, np.float32) for shape in ((4, config.channels), heads, value_size))
    rate = -rng.uniform(0, forgetting, heads).astype(np.float32)

    padded, state, expected = (
        np.vstack((np.zeros((3, config.channels)), qkv)),
        np.zeros((heads, key_size, value_size)),
        [],
    )
    for t in range(length):
        q, k, v = np.split(silu((padded[t : t + 4] * conv).sum(0)), [config.key_width, 2 * config.key_width])
        q, k = (x / np.sqrt((x**2).sum(1, keepdims=True) + 1e-6) for x in (q.reshape(2, -1), k.reshape(2, -1)))
        for h in range(heads):
            state[h] *= np.exp(rate[h] * np.log1p(np.exp(alpha[t, h] + bias[h])))
            update = (v.reshape(heads, -1)[h] - k[h % 2] @ state[h]) / (1 + np.exp(-beta[t, h]))
            state[h] += np.outer(k[h % 2], update)
            expected.append(rms_norm(q[h % 2] / np.sqrt(key_size) @ state[h], norm) * silu(z[t].reshape(heads, -1)[h]))

    layer = DeltaLayer(config, 1e-6, 1, *map(backend.vector, (conv, rate, bias, norm)))
    program = backend.compile(lambda ops, *inputs: [ops.gated_delta(layer, *inputs)], 4, 0)
    sequence = SequenceState(recurrent=backend.allocate(2 * backend.delta_bytes(config)))
    assert_close(
        in_random_spans(rng, program, sequence, inputs),
        np.reshape(expected, (length, -1)),
        1e-4 + 10 * rounding(backend),
    )


@pytest.mark.skipif(not INTERPRETED, reason="there is no Triton, or a GPU has run them")
def test_attention_and_the_delta_net_in_triton_s_interpreter():
    backend = open_backend("torch-cpu", 1)
    backend.use_triton()
    check_attention(backend, 1, 96, 3, True, "q8", 300)
    check_attention(backend, 2, 16, 1, False, "f32", 90)
    check_gated_delta(backend, 1, 16, 48, 2, 1, 24)
    check_gated_delta(backend, 2, 16, 32, 1, 60, 24)


@settings(max_examples=6)
@given(seeds, st.sampled_from([1, 2, 9, 300]), st.integers(1, 3), st.sampled_from([tensors.F32, tensors.Q8_0]))
def test_experts(backend, seed, num_tokens, num_used, type_):
    num_tokens = min(num_tokens, 20) if interpreted(backend) else num_tokens
    rng, config = np.random.default_rng(seed), ExpertConfig(5, num_used, 32)
    stored, weights = zip(*(random_matrix(rng, type_, *shape) for shape in ((160, 64), (160, 64), (320, 32))))
    gate, up, down = (matrix.reshape(5, -1, matrix.shape[1]) for matrix in weights)
    x = exact_in_8_bits(rng, num_tokens, 64)
    scores, shared, shared_gate, residual = (rng.standard_normal((num_tokens, n), np.float32) for n in (5, 64, 1, 64))
    scores[:, 3] += 2  # one expert gets nearly every token, and another none
    scores[:, 1] -= 50
    size = np.abs(down).mean() * np.abs(gate).mean() ** 2 * 100
    shared, residual = np.float32(size) * shared, np.float32(size) * residual
    expected = (residual + shared / (1 + np.exp(-shared_gate))).astype(np.float64)
    for t in range(num_tokens):
        chosen = np.argsort(-scores[t])[:num_used]
        for e, share in zip(chosen, np.exp(scores[t, chosen]) / np.exp(scores[t, chosen]).sum()):
            expected[t] += (
                share * down[e] @ (torch.nn.functional.silu(torch.tensor(gate[e] @ x[t])).numpy() * (up[e] @ x[t]))
            )
    layer = ExpertLayer(config, *backend.matrices(stored))
    program = backend.compile(lambda ops, *inputs: [ops.experts(layer, *inputs)], 5, 0)
    rounded = type_ == tensors.Q8_0 and isinstance(backend, NativeBackend)  # the middle goes to 8 bits
    assert_close(
        program([], [x, scores, shared, shared_gate, residual], [])[0],
        expected,
        1e-5 + 0.01 * rounded + rounding(backend),
    )


@pytest.mark.skipif(not INTERPRETED, reason="there is no Triton, or a GPU has run them")
@pytest.mark.slow
def test_the_triton_kernels_compile_for_an_rtx_3060(tmp_path):
    """At the 4B's shapes, and within that card's shared memory. Each launch is turned into a compilation."""
    script = """
import torch, triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type
from qwenlet.backends.torch.blocks import Blocks
from qwenlet.backends.torch.kernels import paged, products, recurrence
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.ops import AttentionLayer, DeltaLayer
from qwenlet.core.tensors import TUNED_TYPES

def compile_only(kernel, *arguments, grid, warmup, **options):
    given = {p.name: a for p, a in zip(kernel.params, arguments) if p.is_constexpr or a is None}
    kinds = {name: "constexpr" if name in given else mangle_type(a) for name, a in zip(kernel.arg_names, arguments)}
    aligned = {(i,): [["tt.divisibility", 16]] for i, a in enumerate(arguments) if torch.is_tensor(a)}
    source = triton.compiler.ASTSource(kernel, kinds, given, aligned)
    assert triton.compile(source, GPUTarget("cuda", 86, 32), options).metadata.shared < 99 * 1024, given

JITFunction.run, x, spans = compile_only, torch.zeros(100, 2560), torch.zeros(1, 70, dtype=torch.int64)
for type_ in TUNED_TYPES:
    for count in (1, 16, 100):
        products.product(x[:count], Blocks(type_, torch.zeros(64, 8, dtype=torch.uint8), 2560))
for kv_type in paged.KV_TYPES:
    layer = AttentionLayer(AttentionConfig(16, 4, 256, 64, True, True), 1e-6, kv_type, 1, x, x)
    paged.attention(layer, spans, x, x, x, x)
recurrence.gated_delta(DeltaLayer(DeltaConfig(16, 32, 128, 128, 4), 1e-6, 1, *[x] * 4), spans, *[x] * 4)
"""
    subprocess.run(
        [sys.executable, "-c", script],
        check=True,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )


@settings(max_examples=40)
@given(
    seeds,
    st.sampled_from([0.3, 1, 2]),
    st.sampled_from([0, 1, 5, 20]),
    st.sampled_from([0.3, 0.9, 1]),
    st.sampled_from([0, 0.1]),
)
def test_sampling_follows_the_distribution_that_transformers_gives(seed, temperature, top_k, top_p, min_p):
    rng = np.random.default_rng(seed)
    logits, allowed = 3 * rng.standard_normal(333, np.float32), rng.random(352) < 0.8
    scores = torch.tensor(np.where(allowed[:333], logits, -np.inf))[None] / temperature
    for warper in (hf.TopKLogitsWarper(top_k or 333), hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    mask = np.packbits(allowed, bitorder="little").view(np.uint32)
    draws = [_core.sample(logits, mask, temperature, top_k, top_p, min_p, (i + 0.5) / 2000) for i in range(2000)]
    assert np.abs(np.bincount(draws, minlength=333) / 2000 - scores.softmax(1)[0].numpy()).max() < 1e-3


def test_misfits_raise_instead_of_crashing():
    backend, config = NativeBackend(1), AttentionConfig(1, 1, 16, 16, False, False)
    program = backend.compile(lambda ops, x: [ops.attention(AttentionLayer(config, 1e-6, "f16", 0), x, x, x, x)], 1, 0)
    x = np.zeros((1, 16), np.float32)
    for state, rows in [
        (SequenceState(), x),
        (SequenceState(pages=[backend.allocate(64)]), x),
        (SequenceState(), x[:, :8]),
    ]:
        with pytest.raises(ValueError, match=r"page|shape"):
            program([Span(state, [0])], [rows], [])
    with pytest.raises(MemoryError):
        backend.allocate(1 << 60)
