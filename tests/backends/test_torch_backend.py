"""The whole engine on the PyTorch backend. Its ops are tested with the others, in test_kernels.py."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    CASES,
    DATA,
    MMPROJ,
    TINY,
    TINY_GGUF,
    as_raw,
    ask,
    assembled,
    assert_close,
    gpus,
    parts_of,
    random_experts,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import qwenlet
from qwenlet.backends.torch import TorchBackend, require_triton_driver
from qwenlet.core.batch import Span
from qwenlet.core.errors import ResourceError

DEVICES = ["torch-cpu", *(gpu for gpu in gpus() if gpu != "mlx")]


@pytest.mark.parametrize("device", DEVICES)
def test_the_tiny_model_s_replies(device):
    with qwenlet.load(TINY_GGUF, device=device, threads=1, mmproj=MMPROJ) as model:
        for case in list(CASES.values())[:: 4 if device == "torch-cpu" else 1]:
            assert as_raw(ask(model, case)).strip() == case["raw"].strip(), case["id"]
        parts = [{"image": str(DATA / "media/red-left.png")}, "What is in the picture?"]
        reply = model.chat([{"role": "user", "content": parts}], temperature=0, image_tokens=16)
        assert reply.content == "A red disc at the left."


def test_no_layer_waits_for_the_device(tmp_path):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            calls.add(op.__name__.split(".")[0])
            return op(*arguments, **keywords or {})

    engine, calls = assembled(random_experts(tmp_path), device="torch-cpu").engine, set()
    states = [engine.pool.new_sequence() for _ in range(2)]
    for state in states:
        engine.pool.grow(state, 256)
    with Watch():
        for count in (1, 90):
            engine.decoder.forward([Span(states[0], [5] * count, num_logits=1), Span(states[1], [6, 7], 1, 2)])
    assert {"topk", "searchsorted"} <= calls
    assert not calls & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal"}


def test_a_rule_with_flash_linear_attention_s_signature_takes_long_spans():
    """transformers has a twin of that function for machines without it."""
    ids, lengths = list(range(200, 500)), []

    def rule(q, *others, **more):
        lengths.append(q.shape[1])
        return torch_chunk_gated_delta_rule(q, *others, **more)

    with qwenlet.load(TINY, device="torch-cpu") as model:
        expected, parts_of(model).engine.decoder.backend.chunk_rule = model.logits(ids), rule
        assert_close(model.logits(ids), expected, 0.02)  # its inputs have 8 bits of precision
    assert set(lengths) == {64} and np.ptp(expected) > 10


def test_a_device_that_is_missing_or_small_is_explained(monkeypatch):
    for device, message in {"cuda": "no CUDA device", "mps": "no MPS device", "tpu": "must be one of"}.items():
        if device not in DEVICES:
            with pytest.raises(qwenlet.Error, match=message):
                qwenlet.load(TINY, device=device)
    monkeypatch.setattr(TorchBackend, "is_gpu", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(TorchBackend, "free_bytes", lambda self: 10**6)
    with pytest.raises(qwenlet.Error, match="and 1 MB are free"):
        qwenlet.load(TINY, device="torch-cpu")


@pytest.mark.parametrize("device", gpus())
def test_many_streams_on_a_gpu_give_the_lone_replies(device):
    """Their steps have many shapes, so graphs are captured, replayed and dropped."""
    cases = list(CASES.values()) * 3
    with qwenlet.load(TINY, device=device, max_streams=6) as model, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda case: as_raw(ask(model, case)).strip(), cases))
    assert replies == [case["raw"].strip() for case in cases]


def test_a_missing_c_compiler_is_named_with_its_fix(tmp_path, monkeypatch):
    build = pytest.importorskip("triton.runtime.build")

    class Driver:
        """Like Triton's for CUDA, it compiles a module when it is first used."""

        @property
        def active(self):
            return build.compile_module_from_src("int unused;", "stub")

    monkeypatch.setattr("triton.runtime.driver", Driver())
    monkeypatch.setenv("CC", str(tmp_path / "gcc"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(ResourceError, match=r"apt install gcc python3-dev.*No such file"):
        require_triton_driver()
