"""`qwenlet quantize`, against the files that llama.cpp's converter and quantizer wrote."""

import json
import math
from dataclasses import replace
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
import torch
import transformers
from helpers import CASES, DATA, MMPROJ, RELEASE, TINY, TINY_GGUF, as_raw, ask, assert_close, cli

import qwenlet
from qwenlet.checkpoint.safetensors_model import read_folder_config
from qwenlet.quantize.convert import RECIPES, type_for


def read(path):
    reader = gguf.GGUFReader(path)
    settings = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return settings, {t.name: (t.tensor_type, gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}


def quantize(source, output, *flags):
    done = cli("quantize", "-m", source, "-o", output, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_layout_is_llama_cpp_s_and_no_tensor_is_worse(tmp_path):
    result, exact = (
        quantize(TINY, tmp_path / "q.gguf", "--quant", "q4_k_m"),
        quantize(TINY, tmp_path / "b.gguf", "--quant", "bf16"),
    )
    source = read(exact["path"])[1] | read(MMPROJ)[1]
    for path, theirs in ((result["path"], TINY_GGUF), (result["mmproj"], MMPROJ)):
        (settings, tensors), (their_settings, their_tensors) = read(path), read(theirs)
        for key, value in their_settings.items():
            if not key.endswith(("kv_count", "name", "size_label", "clean_spaces", "quantization_version")):
                assert settings[key] == value, key
        assert tensors.keys() == their_tensors.keys()
        for name, (kind, values) in tensors.items():
            assert_close(values, their_tensors[name][1], 0.08 if kind > 1 else 1e-6)
            if kind > 1 and kind == their_tensors[name][0]:
                assert np.linalg.norm(values - source[name][1]) <= 1.0001 * np.linalg.norm(
                    their_tensors[name][1] - source[name][1]
                ), name


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_keeps_the_answers_the_mtp_head_and_vision(recipe, tmp_path):
    assert quantize(TINY, tmp_path / "m.gguf", "--quant", recipe)["mtp"]
    with qwenlet.load(tmp_path / "m.gguf") as model:
        assert as_raw(ask(model, CASES["tool-call"])) == CASES["tool-call"]["raw"]
        parts = [{"image": str(DATA / "media/blue-bottom.jpg")}, "What is in the picture?"]
        assert model.chat([{"role": "user", "content": parts}], temperature=0).content == "A blue disc at the bottom."


def test_check_gives_transformers_figures_and_calibration_helps(smollm2_folder, tmp_path):
    (text := tmp_path / "text").write_text(topics["objects"][:600])
    (other := tmp_path / "other").write_text(topics["naming"][:900])
    plain = quantize("smollm2", tmp_path / "a.gguf", "--quant", "q4_0", "--check", text)
    calibrated = quantize("smollm2", tmp_path / "b.gguf", "--quant", "q4_0", "--check", text, "--calibrate", other)
    assert calibrated["kl_divergence"] < 0.9 * plain["kl_divergence"]
    ids = transformers.AutoTokenizer.from_pretrained(smollm2_folder).encode(text.read_text())
    rows, following = slice(len(ids) // 2, -1), torch.tensor(ids[len(ids) // 2 + 1 :])
    with torch.no_grad(), qwenlet.load(plain["path"]) as model:
        source = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32)
        wanted, got = (
            source(torch.tensor([ids])).logits[0, rows].log_softmax(1),
            torch.tensor(model.logits(ids)[rows]).log_softmax(1),
        )
        assert model.tokenize(text.read_text()) == ids
    expected = {
        "source_perplexity": torch.nn.functional.nll_loss(wanted, following).exp().item(),
        "perplexity": torch.nn.functional.nll_loss(got, following).exp().item(),
        "kl_divergence": torch.nn.functional.kl_div(got, wanted, reduction="batchmean", log_target=True).item(),
        "top1_agreement": (got.argmax(1) == wanted.argmax(1)).float().mean().item(),
    }
    assert {key: plain[key] for key in expected} == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("recipe", ["q4_k_m", "q4_0"])
def test_the_9b_at_4_bits_is_under_6_gb(recipe):
    config = replace(read_folder_config(RELEASE / "9B"), has_mtp=True)
    types = {name: (type_for(recipe, config, name, shape), shape) for name, shape in config.tensor_shapes().items()}
    assert 5e9 < sum(math.prod(shape) // t.block_values * t.block_bytes for t, shape in types.values()) < 5.95e9
