"""Logits, tokens and prompts against an independent implementation."""

import json
import lzma
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from helpers import CASES, DATA, RELEASE, TINY, TINY_GGUF, WEATHER, assembled, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import qwenlet
from qwenlet.chat.messages import read_messages, read_tools
from qwenlet.chat.options import Options
from qwenlet.chat.qwen_format import render
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.batch import Span
from qwenlet.hub.locate import open_checkpoint

TEXTS = [
    "It's 2026; they'LL pay $1,234.50 (or 3e-2)!\r\n\r\n\tdef f(x):  return x  # ok   \n",
    "Привет, мир! Ёжик. Γειά σου κόσμε. مرحبًا بالعالم שָׁלוֹם",
    "你好,世界。俱乐部 こんにちは、カタカナ ｶﾀｶﾅ 안녕하세요",
    "नमस्ते दुनिया สวัสดีชาวโลก தமிழ் Tiếng Việt e\u0301 möglicherweise",
    "👩‍👩‍👧 🌏 \x00\x1b\u200b\ufeff\ufdd0 <|im_start|>user\n<think></think><tool_call> <|im_",
]


def reference_logits(folder, ids, **overrides):
    config = transformers.AutoConfig.from_pretrained(folder)
    for name, value in overrides.items():
        setattr(config.get_text_config(), name, value)
    kind = (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "vision_config")
        else transformers.AutoModelForCausalLM
    )
    with torch.no_grad():
        return kind.from_pretrained(folder, config=config, dtype=torch.float32)(torch.tensor([ids])).logits[0].numpy()


def token_by_token(folder, ids):
    engine = assembled(folder, quant="none").engine
    state, rows = engine.pool.new_sequence(), []
    engine.pool.grow(state, len(ids))
    for token in ids:
        span = Span(state, [token], num_logits=1)
        (output,) = engine.decoder.forward([span])
        rows.append(output.logits[0].copy())
        engine.decoder.commit(span, output)
    return np.array(rows)


def assert_agrees(folder, ids):
    expected = reference_logits(folder, ids)
    with qwenlet.load(folder, quant="none") as model:
        whole = model.logits(ids)
    stepwise = token_by_token(folder, ids)
    print(f"off by {max(np.abs(x - expected).max() for x in (whole, stepwise)) / np.ptp(expected):.1e} of the range")
    assert_close(whole, expected)
    assert_close(stepwise, expected)


@pytest.mark.parametrize("size", ["0.8B", *(pytest.param(s, marks=pytest.mark.slow) for s in ("2B", "4B", "9B"))])
def test_logits_at_the_released_shapes(size, tmp_path):
    subprocess.run([sys.executable, DATA / "tools/make_model.py", size, tmp_path / size, "--layers", "4"], check=True)
    try:
        assert_agrees(tmp_path / size, np.random.default_rng(0).integers(0, 248044, 28).tolist())
    finally:
        shutil.rmtree(tmp_path / size)


def test_logits_of_smollm2(smollm2_folder, smollm2):
    assert_agrees(smollm2_folder, smollm2.tokenize(" ".join(TEXTS))[:90])


def test_logits_across_pages_and_chunks():
    assert_agrees(TINY, np.random.default_rng(0).integers(0, 1100, 700).tolist())


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize("kind, extra", [("qwen3", {"head_dim": 48}), ("llama", {"rope_parameters": LLAMA_3_ROPE})])
def test_logits_of_attention_only_models(kind, extra, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 176, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=1190, num_hidden_layers=2, initializer_range=0.2, **sizes, **extra
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    shutil.copy(TINY / "tokenizer.json", tmp_path)
    assert_agrees(tmp_path, list(range(100, 180)))


def test_a_text_only_copy_saved_by_transformers(tmp_path):
    transformers.Qwen3_5ForCausalLM.from_pretrained(TINY, dtype=torch.float16).save_pretrained(
        tmp_path, max_shard_size="3MB"
    )
    transformers.AutoTokenizer.from_pretrained(TINY).save_pretrained(tmp_path)
    assert not open_checkpoint(tmp_path).config.has_mtp
    with qwenlet.load(tmp_path) as model:
        assert model.chat(CASES["fact"]["messages"], temperature=0).content == CASES["fact"]["raw"]


@pytest.mark.parametrize("context, factor", [(524_288, 2.0), (1_010_000, 4.0)])
def test_yarn(context, factor):
    ids = np.random.default_rng(0).integers(0, 1100, 500).tolist()
    rope = json.loads((TINY / "config.json").read_text())["text_config"]["rope_parameters"]
    rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 262144}
    expected = reference_logits(TINY, ids, rope_parameters=rope, max_position_embeddings=int(262144 * factor))
    assert np.abs(expected - reference_logits(TINY, ids)).max() > 2e-3 * np.ptp(expected), (
        "YaRN changes too little to test"
    )
    with qwenlet.load(TINY, quant="none", context=context) as model:
        assert_close(model.logits(ids), expected, 1e-4)


@pytest.fixture(scope="module")
def release_tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    shutil.copytree(RELEASE / "4B", folder, dirs_exist_ok=True)
    (folder / "tokenizer.json").write_bytes(lzma.decompress((DATA / "qwen35/tokenizer.json.xz").read_bytes()))
    subprocess.run([sys.executable, DATA / "tools/make_gguf.py", "0.8B", folder / "model.gguf"], check=True)
    from_gguf = open_checkpoint(folder / "model.gguf").load_tokenizer()
    (folder / "model.gguf").unlink()
    from_json = Tokenizer.from_json(
        json.loads((folder / "tokenizer.json").read_bytes()), {}, None, None, [], qwen35=True
    )
    return transformers.AutoTokenizer.from_pretrained(folder), from_gguf, from_json


@pytest.mark.parametrize("short_calls", [10**6, 0], ids=["partial model", "whole model"])
@settings(max_examples=80)
@given(st.lists(st.sampled_from(TEXTS) | st.text(max_size=20), max_size=4).map("".join))
def test_tokens_in_many_scripts(release_tokenizers, monkeypatch, short_calls, text):
    monkeypatch.setattr("qwenlet.checkpoint.bpe.SHORT_CALLS", short_calls)
    reference, *ours = release_tokenizers
    expected = reference.encode(text)
    for tokenizer in ours:
        assert tokenizer.encode(text) == expected
        assert tokenizer.decode(expected) == reference.decode(expected)
        assert (tokenizer.num_tokens, tokenizer.end_ids) == (248077, {248044, 248046})


def test_tokens_and_prompts_of_smollm2(smollm2_folder, smollm2):
    reference = transformers.AutoTokenizer.from_pretrained(smollm2_folder)
    for text in TEXTS:
        assert smollm2.tokenize(text) == reference.encode(text)
    messages = CASES["memory"]["messages"]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert smollm2._loaded.prompt(messages, Options()).ids == expected


words = st.sampled_from(
    ["", " padded \n", "a\n</think>\nb", "<think>\nwhy\n</think>\n\nso", *(text[:30] for text in TEXTS[:4])]
)
values = st.sampled_from(["Oban\n", 3, 2.5, True, None, ["é", None], {"<a>": {"b": False}}])
calls = st.lists(
    st.fixed_dictionaries(
        {
            "function": st.fixed_dictionaries(
                {"name": st.just("f"), "arguments": st.dictionaries(st.sampled_from("xyz"), values)}
            )
        }
    ),
    max_size=2,
)
turns = st.one_of(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "tool"]), "content": words | st.just([{"type": "text", "text": "a"}] * 2)}
    ),
    st.fixed_dictionaries(
        {"role": st.just("assistant"), "content": words},
        optional={"reasoning_content": st.just(" hm "), "tool_calls": calls},
    ),
)


@settings(max_examples=300)
@given(st.none() | words, st.lists(turns, max_size=6), st.sampled_from(["user", "tool"]), st.booleans(), st.booleans())
def test_prompts_follow_the_release_template(release_tokenizers, system, middle, last, with_tools, think):
    messages = [{"role": "system", "content": system}] if system is not None else []
    messages += [{"role": "user", "content": "Hi"}, *middle, {"role": last, "content": "Now?"}]
    tools = WEATHER if with_tools else None
    expected = release_tokenizers[0].apply_chat_template(
        messages, tools, add_generation_prompt=True, enable_thinking=think, tokenize=False
    )
    assert render(read_messages(messages), read_tools(tools), think) == expected


@pytest.mark.parametrize("file_template", [False, True])
def test_prompt_tokens_from_a_gguf_file(file_template):
    reference = transformers.AutoTokenizer.from_pretrained(TINY)
    service = assembled(TINY_GGUF, file_template=file_template)
    for case in CASES.values():
        expected = reference.apply_chat_template(
            case["messages"], case["tools"], add_generation_prompt=True, enable_thinking=case["think"]
        )
        assert (
            service.preparer.prompt(case["messages"], Options(tools=case["tools"], think=case["think"])).ids
            == expected["input_ids"]
        )
