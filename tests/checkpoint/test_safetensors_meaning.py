"""Whatever in a Hub folder changes the model is applied, or refused by name."""

import json
import re

import pytest
import torch
import transformers
from helpers import RELEASE, TINY, assert_close
from mock_hub import fetched
from safetensors.torch import load_file, save_file

import qwenlet
from qwenlet.checkpoint.safetensors_model import read_folder_config
from qwenlet.hub.locate import locate, open_checkpoint, open_vision

TEXT = "model.language_model."


def set_key(path, dotted_key, value):
    settings = inner = json.loads(path.read_text())
    *parents, key = dotted_key.split(".")
    for parent in parents:
        inner = inner[parent]
    inner[key] = value
    path.write_text(json.dumps(settings))


def add_tensors(folder, tensors):
    save_file(load_file(TINY / "model.safetensors") | tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    "name, shape",
    [
        (f"{TEXT}layers.0.mlp.up_proj.weight_scale", ()),
        (f"{TEXT}layers.0.mlp.up_proj.weight_scale_inv", (4, 2)),
        (f"{TEXT}layers.3.self_attn.q_proj.bias", (1024,)),
        (f"{TEXT}layers.0.mlp.up_proj.lora_A.default.weight", (4, 256)),
        (f"{TEXT}layers.4.input_layernorm.weight", (256,)),
        ("score.weight", (2, 256)),
    ],
)
def test_an_unknown_tensor_is_refused(folder, name, shape):
    add_tensors(folder, {name: torch.ones(shape)})
    with pytest.raises(qwenlet.Error, match=rf"the tensor '{name}', which qwenlet cannot apply"):
        qwenlet.load(folder)


@pytest.mark.parametrize(
    "key, value",
    [
        ("hidden_act", "gelu"),
        ("attn_output_gate", False),
        ("output_gate_type", "sigmoid"),
        ("attention_bias", True),
        ("use_sliding_window", True),
        ("layer_types", ["sliding_attention"] * 4),
        ("final_logit_softcapping", 30.0),
        ("residual_multiplier", 0.2),
        ("hadamard_block_size", 128),
        ("rope_parameters.rope_type", "dynamic"),
        ("rope_parameters.attention_factor", 1.2),
        ("rope_parameters.beta_fast", 16),
        ("rope_parameters.mrope_section", [16, 8, 8]),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(folder, key, value):
    set_key(folder / "config.json", f"text_config.{key}", value)
    with pytest.raises(qwenlet.Error, match=f"sets '{key.rpartition('.')[2]}' to .*cannot apply"):
        qwenlet.load(folder)


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("quantization_config", {"quant_method": "awq", "bits": 4}, "another engine.* awq"),
        ("text_config.quantization_config", {"quant_method": "fp8"}, "another engine.* fp8"),
        ("compression_config", {"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ("quantization", {"group_size": 64, "bits": 4}, "converted for MLX.*Use the original"),
        ("auto_map", {"AutoModelForCausalLM": "modeling.Changed"}, "own code in auto_map"),
    ],
)
def test_another_engine_s_model_is_refused_before_its_weights_are_fetched(hub, folder, key, value, message):
    set_key(folder / "config.json", key, value)
    hub.repos["a/b"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(qwenlet.Error, match=message):
        locate("a/b")
    assert fetched(hub) == ["config.json"]


def test_a_folder_that_mlx_converted_without_quantizing_is_named(folder):
    tensors = load_file(TINY / "model.safetensors")
    moved = {name: t.transpose(1, 2).contiguous() if "conv1d" in name else t for name, t in tensors.items()}
    renamed = {name.replace(TEXT, "language_model.model."): tensor for name, tensor in moved.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "mlx"})
    with pytest.raises(qwenlet.Error, match="converted for MLX") as raised:
        qwenlet.load(folder)
    assert "again" not in str(raised.value)


def test_what_changes_nothing_passes_in_silence(folder, caplog):
    embedding = load_file(TINY / "model.safetensors")[f"{TEXT}embed_tokens.weight"]
    add_tensors(folder, {"lm_head.weight": embedding, f"{TEXT}rotary_emb.inv_freq": torch.ones(32)})
    for key, value in {"unsloth_fixed": True, "quantization_config": None, "output_gate_type": "swish"}.items():
        set_key(folder / "config.json", f"text_config.{key}", value)
    assert open_checkpoint(folder).content_sample() == open_checkpoint(TINY).content_sample()
    assert caplog.messages == []


@pytest.mark.parametrize("size, tied", [("0.8B", True), ("2B", True), ("4B", True), ("9B", False), ("35B-A3B", False)])
def test_the_release_s_own_settings_pass(size, tied):
    assert read_folder_config(RELEASE / size).tied == tied


def test_a_trained_head_is_used_though_the_config_still_says_tied(folder):
    torch.manual_seed(0)
    add_tensors(folder, {"lm_head.weight": torch.randn(1280, 256).bfloat16()})
    ids = list(range(300, 310))
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with qwenlet.load(folder, quant="none", threads=1) as model:
        assert_close(model.logits(ids), reference(torch.tensor([ids])).logits[0].detach().numpy())


@pytest.mark.parametrize(
    "file, key, value",
    [
        ("config.json", "vision_config.hidden_act", "quick_gelu"),
        ("preprocessor_config.json", "image_std", [0.27, 0.26, 0.28]),
        ("video_preprocessor_config.json", "do_normalize", False),
    ],
)
def test_a_vision_setting_that_cannot_be_applied_is_refused(folder, file, key, value):
    set_key(folder / file, key, value)
    with pytest.raises(qwenlet.Error, match=re.escape(f"{file} sets {key!r}")):
        open_vision(folder, None, 256)
