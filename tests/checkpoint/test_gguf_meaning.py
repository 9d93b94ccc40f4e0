"""Whatever in a GGUF file changes the model is applied, or refused by name."""

import re

import gguf
import numpy as np
import pytest
from helpers import MMPROJ, TINY_GGUF, rewrite_gguf

import qwenlet
from qwenlet.hub.locate import open_checkpoint, open_vision


def adding(name):
    return lambda tensors: tensors | {name: (np.full(1, 0.5, np.float32), gguf.GGMLQuantizationType.F32)}


@pytest.mark.parametrize(
    "name",
    [
        "blk.0.ffn_up.scale",
        "blk.3.attn_q.input_scale",
        "output.scale",
        "blk.3.attn_q.bias",
        "output_norm.bias",
        "blk.1.ffn_up.lora_a",
        "blk.3.attn_sinks",
        "blk.9.attn_norm",
        "rope_factors_long",
    ],
)
def test_an_unknown_tensor_is_refused(tmp_path, name):
    with pytest.raises(qwenlet.Error, match=rf"the tensor '{name}', which qwenlet cannot apply.*Use the original"):
        qwenlet.load(rewrite_gguf(TINY_GGUF, tmp_path / "m.gguf", change=adding(name)))


@pytest.mark.parametrize(
    "key, value",
    [
        ("prism.hadamard.version", 1),
        ("prism.anything", "x"),
        ("fork.rotation.seed", 7),
        ("qwen35.final_logit_softcapping", 30.0),
        ("qwen35.embedding_scale", 12.0),
        ("qwen35.not_invented_yet", 1),
        ("qwen35.attention.sliding_window", 512),
        ("qwen35.attention.causal", False),
        ("qwen35.rope.scaling.type", "linear"),
        ("qwen35.rope.scaling.factor", 2.0),
        ("qwen35.rope.scaling.yarn_beta_fast", 16.0),
        ("qwen35.rope.dimension_sections", [16, 8, 8, 0]),
        ("qwen35.rope.mrope_interleaved", False),
        ("qwen35.ssm.v_head_reordered", False),
        ("qwen35.expert_count", 8),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused(tmp_path, key, value):
    with pytest.raises(qwenlet.Error, match=re.escape(f"sets {key!r} to {value!r}, which changes")):
        qwenlet.load(rewrite_gguf(TINY_GGUF, tmp_path / "m.gguf", {key: value}))


def test_settings_that_change_nothing_pass_in_silence(tmp_path, caplog):
    fields = {
        "general.license": "apache-2.0",
        "quantize.imatrix.file": "imatrix.dat",
        "mradermacher.quantize_version": "2",
        "qwen35.rope.scaling.yarn_beta_fast": 32.0,
        "qwen35.mrope_sections": [11, 11, 10],
        "qwen35.vision.block_count": 2,
        "qwen35.image_token_id": 7,
    }
    changed = open_checkpoint(rewrite_gguf(TINY_GGUF, tmp_path / "m.gguf", fields))
    assert changed.content_sample() == open_checkpoint(TINY_GGUF).content_sample()
    assert caplog.messages == []


def test_a_stranger_s_note_and_a_spare_draft_tensor_are_named(tmp_path, caplog):
    open_checkpoint(rewrite_gguf(TINY_GGUF, tmp_path / "m.gguf", {"acme.built": "May"}, adding("blk.4.nextn.extra")))
    assert "unknown setting 'acme.built'" in caplog.text
    assert "MTP tensor 'blk.4.nextn.extra'" in caplog.text


def test_llama_cpp_s_adapter_is_not_taken_for_a_model(tmp_path):
    with pytest.raises(qwenlet.Error, match=r"holds an adapter.*--adapter"):
        qwenlet.load(rewrite_gguf(TINY_GGUF, tmp_path / "m.gguf", {"general.type": "adapter"}))


@pytest.mark.parametrize(
    "fields, change, named",
    [
        ({}, adding("v.blk.0.ffn_up.scale"), "blk.0.ffn_up.scale"),
        ({}, adding("v.pre_ln.weight"), "pre_ln.weight"),
        ({"clip.vision.image_mean": [0.48, 0.45, 0.4]}, dict, "vision.image_mean"),
        ({"clip.projector_type": "qwen2vl_merger"}, dict, "clip.projector_type"),
        ({"prism.hadamard.version": 1}, dict, "prism.hadamard.version"),
    ],
)
def test_the_same_holds_for_a_vision_file(tmp_path, fields, change, named):
    with pytest.raises(qwenlet.Error, match=f"'{named}'.*cannot apply"):
        open_vision(TINY_GGUF, rewrite_gguf(MMPROJ, tmp_path / "mmproj.gguf", fields, change), 256)
