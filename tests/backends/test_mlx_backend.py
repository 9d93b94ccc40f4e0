"""The whole engine on the MLX backend. Its ops are tested with the others, in test_kernels.py."""

import threading
from concurrent.futures import ThreadPoolExecutor

import gguf
import mlx.core as mx
import numpy as np
import pytest
from helpers import CASES, DATA, MMPROJ, TINY, TINY_FUSED, TINY_GGUF, as_raw, ask, assembled, assert_close, parts_of
from stepping import finish, generating

import qwenlet
from qwenlet.backends.mlx import MlxBackend
from qwenlet.backends.mlx.attention import must_fuse
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.backends.opening import open_device
from qwenlet.core import tensors
from qwenlet.core.batch import Span

DEVICES = ["mlx-cpu", "mlx"] if mx.metal.is_available() else ["mlx-cpu"]
QUANTIZED = [tensors.Q4_0, tensors.Q5_0, tensors.Q8_0, tensors.Q4_K, tensors.Q5_K, tensors.Q6_K]
each_device = pytest.mark.parametrize("device", DEVICES)


def stored_matrix(type_, values):
    """The quantized tensor, and its values according to the gguf package."""
    rows = quantize_rows(type_, values.astype(np.float32))
    stored = tensors.StoredTensor(type_, values.shape, lambda first, last: rows[first:last])
    return stored, gguf.dequantize(rows, gguf.GGMLQuantizationType(type_.code))


@each_device
def test_the_tiny_model_s_text_tool_and_image_replies_at_once(device):
    cases = [CASES[name] for name in ("fact", "tool-call", "tool-result")]
    with qwenlet.load(TINY_GGUF, device=device, mmproj=MMPROJ) as model, ThreadPoolExecutor(3) as pool:
        replies = pool.map(lambda case: as_raw(ask(model, case)).strip(), cases)
        parts = [{"image": str(DATA / "media/red-left.png")}, "What is in the picture?"]
        seen = model.chat([{"role": "user", "content": parts}], temperature=0, image_tokens=16)
        assert seen.content == "A red disc at the left."
        assert list(replies) == [case["raw"].strip() for case in cases]
        assert parts_of(model).engine.speculator.num_accepted


@each_device
@pytest.mark.parametrize("path, quant, share", [(TINY, "none", 1e-4), (TINY_FUSED, None, 0.02)])
def test_logits_are_the_cpu_s(device, path, quant, share):
    ids = list(range(200, 230))
    with qwenlet.load(path, quant, device=device) as model, qwenlet.load(path, quant) as cpu:
        assert_close(model.logits(ids), cpu.logits(ids), share)


@each_device
def test_a_saved_prefix_comes_back(device, tmp_path):
    replies = []
    for _ in range(2):
        with qwenlet.load(TINY_GGUF, device=device, cache_dir=tmp_path) as model:
            replies.append(ask(model, CASES["needle"]))
    assert replies[0].content == replies[1].content == CASES["needle"]["raw"]
    assert replies[0].usage.cached_tokens == 0 < replies[1].usage.cached_tokens


@each_device
def test_a_step_waits_once_and_leaves_the_kv_cache_where_it_is(device, monkeypatch):
    engine = assembled(TINY_GGUF, device=device).engine
    state = engine.pool.new_sequence()
    engine.pool.grow(state, 600)
    waits, addresses = [], set()
    evaluate = mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: (waits.append(1), evaluate(*arrays)))
    for count in (9, 1, 1, 3, 1):
        span = Span(state, [5] * count, num_logits=1)
        engine.decoder.commit(span, *engine.decoder.forward([span]))
        (mirror,) = engine.decoder.backend._mirrors._mirrors.values()
        addresses.add(tuple(np.asarray(array).ctypes.data for layer in mirror.layers.values() for array in layer))
    assert len(waits) == 5 and len(addresses) == 1


@pytest.mark.parametrize("kv_type", ["f16", "q8"])
def test_the_budget_counts_a_running_sequence_s_mirror_and_only_while_it_runs(kv_type):
    engine = assembled(TINY_GGUF, device="mlx-cpu", kv_cache=kv_type).engine
    pool = engine.pool
    mirrors = engine.decoder.backend._mirrors._mirrors
    request = generating([5, 6, 7], 50)
    engine.submit(request)
    engine.step()
    mirrored = sum(array.nbytes for mirror in mirrors.values() for layer in mirror.layers.values() for array in layer)
    assert pool.used_bytes == pool.state_bytes + pool.page_bytes + mirrored == pool.bytes_for(4)
    request.cancelled = True
    finish(engine)
    assert not mirrors and pool.used_bytes == pool.state_bytes + pool.page_bytes


@pytest.mark.parametrize(
    "num_queries, num_keys, head_size, on_gpu, fused",
    [
        (256, 30_000, 256, True, True),
        (256, 30_000, 256, False, False),
        (256, 300, 256, True, False),
        (8, 30_000, 256, True, False),
        (256, 30_000, 48, True, False),
    ],
)
def test_only_a_long_prefill_on_a_gpu_insists_on_the_fused_kernel(num_queries, num_keys, head_size, on_gpu, fused):
    queries = mx.zeros((1, 16, num_queries, head_size), mx.float16)
    assert must_fuse(queries, mx.zeros((1, 4, num_keys, head_size), mx.float16), on_gpu) == fused


def test_the_gpu_s_share_of_the_memory_is_kept_resident(monkeypatch):
    limits = []
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 5 << 30})
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    MlxBackend(on_gpu=True, threads=1)
    assert limits == [5 << 30]


def test_a_thread_clears_its_own_streams_when_it_ends(monkeypatch):
    cleared = []
    clear = mx.clear_streams
    monkeypatch.setattr(mx, "clear_streams", lambda: (cleared.append(threading.get_ident()), clear()))
    double = open_device("mlx-cpu", 1).compile(lambda ops, x: [x + x], 1, 0)
    thread = threading.Thread(target=lambda: [double([], [np.ones(2, np.float32)], []) for _ in range(2)])
    thread.start()
    thread.join()
    assert cleared == [thread.ident]
    assert double([], [np.ones(2, np.float32)], [])[0].tolist() == [2, 2]


@pytest.mark.parametrize("type_", QUANTIZED, ids=lambda type_: type_.name)
@pytest.mark.parametrize("weight_size, input_size", [(1, 1), (1e3, 1e6), (1e-3, 1e-9)])
def test_products_in_16_bits_neither_overflow_nor_vanish(type_, weight_size, input_size):
    """As on a GPU."""
    backend = open_device("mlx-cpu", 1)
    backend.product_type = mx.float16
    rng = np.random.default_rng(0)
    stored, weights = stored_matrix(type_, weight_size * rng.standard_normal((8, 256)))
    x = (input_size * rng.standard_normal((3, 256))).astype(np.float32)
    (matrix,) = backend.matrices([stored])
    (result,) = backend.compile(lambda ops, x: [ops.linear(x, matrix)], 1, 0)([], [x], [])
    assert_close(result, x @ weights.T, 0.01)
    assert sum(array.nbytes for array in matrix.arrays) == backend.matrix_bytes(stored)


def test_widening_q6_k_adds_little_to_its_own_error():
    values = np.random.default_rng(0).standard_normal((64, 512))
    stored, weights = stored_matrix(tensors.Q6_K, values)
    backend = open_device("mlx-cpu", 1)
    widened = backend.embed(backend.matrices([stored])[0], range(64))
    print(np.std(widened - weights), np.std(weights - values), np.std(widened - values))
    assert np.std(widened - weights) < 0.005 and np.std(widened - values) < 1.04 * np.std(weights - values)


@pytest.mark.skipif("mlx" in DEVICES, reason="this machine has the GPU")
def test_a_missing_gpu_is_explained():
    with pytest.raises(qwenlet.Error, match="no Apple GPU"):
        qwenlet.load(TINY, device="mlx")
