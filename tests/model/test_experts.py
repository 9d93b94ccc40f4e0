"""Mixtures of experts, from each way that they are stored."""

import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import TINY, assert_close, cli, gpus, parts_of, random_experts, rewrite_gguf

import qwenlet

IDS = np.random.default_rng(0).integers(0, 1100, 150).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = random_experts(tmp_path_factory.mktemp("experts"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return folder, model, model(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.parametrize("device", ["cpu", "torch-cpu", *gpus()])
@pytest.mark.parametrize("stacked", [True, False])
def test_logits_agree_with_transformers(saved, device, stacked, tmp_path):
    """The copy also gets an MTP head with experts of its own, which must not change what is generated."""
    folder, model, expected = saved
    tensors = model.state_dict()
    tensors |= {n.replace("model.layers.3", "mtp.layers.0"): t for n, t in tensors.items() if "layers.3" in n}
    tensors |= {
        n: t for n, t in safetensors.torch.load_file(TINY / "model.safetensors").items() if re.match(r"mtp\.[^l]", n)
    }
    for name in [name for name in tensors if ".experts." in name and not stacked]:
        module, kind = name.rsplit(".", 1)
        for index, matrix in enumerate(tensors.pop(name)):
            parts = kind.split("_")[:-1]
            tensors |= {f"{module}.{index}.{p}_proj.weight": m for p, m in zip(parts, matrix.chunk(len(parts)))}
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    safetensors.torch.save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors"
    )
    with qwenlet.load(tmp_path, quant="none", device=device) as ours:
        assert_close(ours.logits(IDS), expected)
        assert_close(ours.logits(IDS[:1]), expected[:1])
        reply = ours.chat("Hi", temperature=0, max_tokens=8, logprobs=0)
        assert parts_of(ours).engine.speculator.num_drafted
        ids = torch.tensor([ours._loaded.prompt("Hi", qwenlet.chat.options.Options()).ids])
    assert [c.token for c in reply.logprobs] == model.generate(ids, max_new_tokens=8, do_sample=False)[0, -8:].tolist()


def test_gguf_with_gate_and_up_apart_or_fused(saved, tmp_path):
    def fused(tensors):
        for name in [name for name in tensors if "ffn_gate_exps" in name]:
            (gate, kind), (up, _) = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            tensors[name.replace("gate", "gate_up")] = np.concatenate((gate, up), 1), kind
        return tensors

    folder, _, expected = saved
    cli("quantize", "-m", folder, "--quant", "q8_0", "-o", apart := tmp_path / "apart.gguf")
    for path, device in ((apart, "cpu"), (rewrite_gguf(apart, tmp_path / "fused.gguf", change=fused), "torch-cpu")):
        with qwenlet.load(path, device=device) as ours:  # rounding may tip a token's choice of experts
            assert np.median(np.abs(ours.logits(IDS) - expected).max(1)) < 0.05 * np.ptp(expected)
