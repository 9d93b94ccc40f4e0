"""Model files as people really have them, whole and damaged."""

import json
import os
import re
import struct

import gguf
import numpy as np
import pytest
from helpers import CASES, TINY, TINY_FUSED, TINY_GGUF, as_raw, ask, assert_close, rewrite_gguf
from safetensors.torch import load_file, save_file

import qwenlet
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.core.tensors import StoredTensor, TensorType
from qwenlet.hub.copies import quantized_copies
from qwenlet.hub.locate import open_checkpoint
from qwenlet.quantize.convert import tuned_type_for

Type = gguf.GGMLQuantizationType


def assert_answers(model_path, **settings):
    with qwenlet.load(model_path, **settings) as model:
        for case in CASES.values():
            reply = ask(model, case)
            assert (as_raw(reply), reply.usage.prompt_tokens) == (case["raw"], case["prompt_tokens"])


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


@pytest.mark.parametrize("quant", ["none", "q8_0", "q6_k", "q4_k_m"])
def test_safetensors_give_every_expected_reply(quant):
    assert_answers(TINY, quant=quant)


@pytest.mark.parametrize("path", [TINY_GGUF, TINY_FUSED])
@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
def test_gguf_gives_every_expected_reply(path, kv_cache):
    assert_answers(path, kv_cache=kv_cache)


def test_release_conventions_become_what_llama_cpp_writes():
    ours, theirs = open_checkpoint(TINY), open_checkpoint(TINY_GGUF)
    assert ours.tensors.keys() == theirs.tensors.keys()
    for name, tensor in theirs.tensors.items():
        assert_close(ours.tensors[name].floats(), tensor.floats(), 1e-5 if tensor.type.name == "F32" else 0.06)


def test_the_reader_agrees_with_the_gguf_package():
    ours, theirs = read_gguf(TINY_FUSED), gguf.GGUFReader(TINY_FUSED)
    for key, value in ours.metadata.items():
        assert np.array_equal(value, theirs.fields[key].contents())
    for tensor in theirs.tensors:
        assert ours.tensors[tensor.name].read(0, ours.tensors[tensor.name].num_rows).tobytes() == tensor.data.tobytes()


def test_split_files(tmp_path):
    rewrite_gguf(TINY_GGUF, tmp_path / "tiny.gguf", split_max_tensors=30)
    first, second, _ = sorted(tmp_path.glob("*.gguf"))
    assert_answers(second)
    assert_answers(tmp_path)
    second.unlink()
    with pytest.raises(qwenlet.Error, match=r"00002-of-00003\.gguf is missing"):
        qwenlet.load(first)


def test_ollama_naming(tmp_path):
    def change(tensors):
        tensors = {
            name.replace("ssm_dt.bias", "ssm_dt"): t for name, t in tensors.items() if not name.startswith("blk.4.")
        }
        release = load_file(TINY / "model.safetensors")
        tensors |= {name: (t.float().numpy(), Type.F32) for name, t in release.items() if name.startswith("mtp.")}
        return tensors | {"v.patch_embed.weight": (np.zeros((6, 2, 16, 16), np.float16), Type.F16)}

    fields = {
        "qwen35.block_count": 4,
        "qwen35.nextn_predict_layers": None,
        "qwen35.attention.head_count_kv": [0, 0, 0, 1],
        "qwen35.rope.dimension_sections": [11, 11, 10],
        "qwen35.ssm.v_head_reordered": True,
        "tokenizer.chat_template": None,
    }
    path = rewrite_gguf(TINY_GGUF, tmp_path / "sha256-0123", fields, change)
    assert_answers(path)
    for name, tensor in open_checkpoint(TINY).tensors.items():
        assert not name.startswith("blk.4.") or np.array_equal(
            open_checkpoint(path).tensors[name].floats(), tensor.floats()
        )


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q4_1, Type.Q5_1, Type.F16])
def test_other_types_and_fused_attention_inputs(kind, tmp_path, caplog):
    def change(tensors):
        floats = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items() if tensor[1] != Type.F32}
        floats["blk.3.attn_qkv.weight"] = np.vstack([floats.pop(f"blk.3.attn_{part}.weight") for part in "qkv"])
        return {n: t for n, t in tensors.items() if t[1] == Type.F32} | {
            n: (gguf.quantize(x, kind), kind) for n, x in floats.items()
        }

    assert_answers(rewrite_gguf(TINY_GGUF, tmp_path / "tiny.gguf", change=change))
    assert "no tuned kernel" not in caplog.text


def test_a_type_without_a_kernel_is_converted_once_to_a_small_one(tmp_path, caplog, monkeypatch):
    def change(tensors):
        chosen = {name: gguf.dequantize(*tensor) for name, tensor in tensors.items() if "ffn_up" in name}
        return tensors | {name: (gguf.quantize(x, Type.MXFP4), Type.MXFP4) for name, x in chosen.items()}

    monkeypatch.setenv("QWENLET_HOME", str(tmp_path / "home"))
    path = rewrite_gguf(TINY_GGUF, tmp_path / "tiny.gguf", change=change)
    assert_answers(path)
    assert re.search(r"are MXFP4, .* run as Q6_K, so the weights take [\d.]+ MB instead of [\d.]+ MB", caplog.text)
    [copy] = quantized_copies(path)
    written = copy.path.stat().st_mtime_ns
    assert_answers(path)
    assert copy.path.stat().st_mtime_ns == written

    monkeypatch.setenv("QWENLET_HOME", str(path / "under a file"))
    assert_answers(path)
    assert "converted at every start" in caplog.text


@pytest.mark.parametrize(
    "kind, cols, expected",
    [
        (Type.IQ1_S, 256, "Q4_K"),
        (Type.IQ2_S, 256, "Q4_K"),
        (Type.IQ3_XXS, 256, "Q5_K"),
        (Type.IQ3_S, 256, "Q5_K"),
        (Type.MXFP4, 256, "Q6_K"),
        (Type.MXFP4, 96, "Q8_0"),
    ],
)
def test_the_type_that_a_matrix_is_converted_to(kind, cols, expected):
    type_ = TensorType(kind.name, kind.value, *gguf.GGML_QUANT_SIZES[kind])
    assert tuned_type_for(StoredTensor(type_, (1, cols), None)).name == expected


def test_a_base_model_continues_raw_text(folder):
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(eos_token="<|endoftext|>"))
    with qwenlet.load(folder) as model:
        text = "user\nCount to 9.\nassistant\n<think>\n\n</think>\n\n1, 2, 3,"
        reply = model.chat(text, temperature=0, max_tokens=5)
        assert reply.content.startswith(" 4") and reply.usage.prompt_tokens == len(model.tokenize(text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_by_a_windows_editor(folder, encoding):
    for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert_answers(folder, file_template=True)


def test_quantizing_happens_once_and_again_when_anything_changes(folder, empty_home, caplog):
    def conversions():
        caplog.clear()
        assert_answers(folder)
        return caplog.text.count("Quantizing")

    assert (conversions(), conversions()) == (1, 0)
    (cached,) = empty_home.rglob("*.gguf")
    os.truncate(cached, 100_000)
    assert conversions() == 1
    os.utime(folder / "model.safetensors", (1, 1))
    assert conversions() == 1
    assert len(list(empty_home.rglob("*.gguf"))) == 1


def test_a_failed_conversion_leaves_nothing(folder, empty_home, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(qwenlet.Error, match=r"No space left.*QWENLET_HOME"):
        patch.setattr(os, "fsync", full)
        qwenlet.load(folder)
    tensors = load_file(TINY / "model.safetensors")
    tensors["model.language_model.layers.2.mlp.up_proj.weight"][5, 5] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(qwenlet.Error, match=r"blk\.2\.ffn_up has values that are not finite"):
        qwenlet.load(folder)
    assert not [path for path in empty_home.rglob("*") if path.is_file() and path.stat().st_size]


def with_index(folder, shard):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "model-1.safetensors", "b": shard}})
    )


def with_setting(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda config: config["text_config"].update(changes))


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda f: os.truncate(f / "model.safetensors", 5_000_000), "cut off or corrupt"),
        (lambda f: os.truncate(f / "model.safetensors", 3), "cut off or corrupt"),
        (lambda f: (f / "model.safetensors").write_bytes(struct.pack("<Q", 2) + b"[]"), "header cannot be read"),
        (
            lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
        (lambda f: with_index(f, "model-2.safetensors"), r"shard .*model-2\.safetensors is missing"),
        (lambda f: with_index(f, "../other.safetensors"), "outside the folder"),
        (lambda f: (f / "config.json").write_text('{"model_type": "bert"}'), "'bert'.*runs Qwen3.5"),
        (lambda f: (f / "config.json").write_text("{"), "not a JSON object"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "tokenizer.json").unlink(), "Cannot read .*tokenizer.json"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "lacks the setting 'model'"),
        (with_setting(intermediate_size=1024), "should have"),
        (with_setting(num_hidden_layers=10**12), "bad setting"),
        (with_setting(head_dim="256"), "head_dim is '256', which is no whole number"),
        (with_setting(num_key_value_heads="two"), "cannot be right"),
    ],
)
def test_damaged_folders(folder, damage, message):
    damage(folder)
    with pytest.raises(qwenlet.Error, match=message):
        qwenlet.load(folder)


def test_foreign_and_cut_gguf_files(tmp_path):
    with pytest.raises(qwenlet.Error, match="'gemma3'"):
        qwenlet.load(rewrite_gguf(TINY_GGUF, tmp_path / "a.gguf", {"general.architecture": "gemma3"}))
    (tmp_path / "b.gguf").write_bytes(TINY_GGUF.read_bytes()[:-5000])
    with pytest.raises(qwenlet.Error, match=r"cut off or corrupt: .* ends at byte"):
        qwenlet.load(tmp_path / "b.gguf")


def test_the_hashes_that_find_stored_files_are_those_of_release_0_2(smollm2_folder):
    assert open_checkpoint(TINY).content_sample() == "d72eddfecdc8aac6b5ff066120584b02"
    assert open_checkpoint(TINY_GGUF).content_sample() == "4cf7e2d4b4c9e7073a2cccb2f0dd1ece"
    assert open_checkpoint(smollm2_folder).content_sample() == "83dea706031883a7b50a21aca67037c1"
