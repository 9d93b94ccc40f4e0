"""Embedding models and rerankers against transformers: every family on random weights, and some on real ones."""

import random

import numpy as np
import pytest
import torch
import transformers
from embedders import MINILM, RERANKER, WORDS, add_modules, downloaded, random_model, write_json
from safetensors.torch import save_file

import qwenlet
from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER, DEFAULT_RERANKER, ENCODER_TYPES

# Lengths on both sides of a block of keys, of a page and of a batch. Short texts follow long ones on the same pages.
TEXTS = [" ".join(random.Random(n).choices(WORDS, k=n)) for n in (3, 600, 0, 62, 63, 254, 255, 1, 150, *[5] * 40)]
PROSE = [
    "",
    "!!!",
    "When is the rent due?",
    "The tenant pays the rent on the first working day of each month, by transfer to the account named in clause 4.",
    "  Die Kündigungsfrist beträgt drei Monate \n zum Ende eines Quartals. \n",
    "租金应在每月第一个工作日支付。",
    "| Item | Price |\n| --- | --- |\n| Rope, 30 m | 41.50 |",
    "def area(r): return 3.14159 * r ** 2  # 😀",
    "The keeper climbed the stairs at dusk, trimmed the wick, and wrote the weather in the log. " * 4,
]


def unit(vectors):
    return torch.nn.functional.normalize(torch.stack(list(vectors)), dim=1).numpy()


@torch.no_grad()
def hidden_states(model, tokenizer, texts):
    return [model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0] for text in texts]


def embed(folder, texts, quant="none", **options):
    with qwenlet.load_embedder(folder, quant, threads=2) as embedder:
        return embedder.embed(texts, **options)


@pytest.mark.parametrize("model_type", ENCODER_TYPES)
def test_each_family(tmp_path, model_type):
    hidden = hidden_states(*random_model(tmp_path, model_type), TEXTS)
    np.testing.assert_allclose(embed(tmp_path, TEXTS), unit(h.mean(0) for h in hidden), atol=1e-5)
    add_modules(tmp_path, {"pooling_mode_cls_token": True})
    expected = unit(h[0] for h in hidden)
    np.testing.assert_allclose(embed(tmp_path, TEXTS), expected, atol=1e-5)
    assert (embed(tmp_path, TEXTS, quant=None) * expected).sum(1).min() > 0.999


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_embedding(tmp_path, tied):
    model, tokenizer = random_model(tmp_path, "qwen3", tie_word_embeddings=tied)
    add_modules(tmp_path, {"pooling_mode_lasttoken": True}, "Normalize")
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "query: ", "document": ""}})
    expected = unit(h[-1] for h in hidden_states(model, tokenizer, TEXTS))
    np.testing.assert_allclose(embed(tmp_path, TEXTS, kind="document"), expected, atol=1e-5)
    assert (embed(tmp_path, TEXTS, quant=None) * expected).sum(1).min() > 0.999
    asked = unit(h[-1] for h in hidden_states(model, tokenizer, ["query: a kite"]))
    np.testing.assert_allclose(embed(tmp_path, ["a kite"], kind="query"), asked, atol=1e-5)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "distilbert"])
def test_cross_encoders(tmp_path, model_type):
    model, tokenizer = random_model(tmp_path, model_type, "AutoModelForSequenceClassification", num_labels=1)
    documents = [text for text in TEXTS[:9] if text]
    expected = []
    for pair in (tokenizer.encode("a red kite", text) for text in documents):
        segments = {"token_type_ids": torch.tensor([pair.type_ids])} if model_type == "bert" else {}
        expected.append(model(torch.tensor([pair.ids]), **segments).logits.sigmoid().item())
    with qwenlet.load_embedder(tmp_path, "none", threads=1) as reranker:
        np.testing.assert_allclose(reranker.rerank("a red kite", documents), expected, atol=1e-5)


def test_joined_pooling_modes_and_dense_layers(tmp_path):
    hidden = hidden_states(*random_model(tmp_path), TEXTS[:5])
    modes = ["max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    add_modules(tmp_path, {"pooling_mode": modes}, "Dense", "Normalize", "Dense")
    first = torch.nn.Linear(4 * 64, 40)
    second = torch.nn.Linear(40, 24, bias=False)
    for place, layer, activation in (("2_Dense", first, "activation.Tanh"), ("4_Dense", second, "linear.Identity")):
        settings = {"out_features": layer.out_features, "activation_function": f"torch.nn.modules.{activation}"}
        write_json(tmp_path / place / "config.json", settings)
        save_file(layer.state_dict(prefix="linear."), tmp_path / place / "model.safetensors")

    @torch.no_grad()
    def expected(h):
        weights = torch.arange(1.0, len(h) + 1)
        pooled = torch.cat([h.amax(0), h.sum(0) / len(h) ** 0.5, weights @ h / weights.sum(), h[-1]])
        return second(first(pooled).tanh())  # the scale in between is lost again at the end

    np.testing.assert_allclose(embed(tmp_path, TEXTS[:5]), unit(map(expected, hidden)), atol=1e-4)


def test_pooling_can_leave_the_prefix_out(tmp_path):
    [hidden] = hidden_states(*random_model(tmp_path), ["query: a red kite"])
    add_modules(tmp_path, {"pooling_mode_mean_tokens": True, "include_prompt": False})
    settings = {"prompts": {"task": "query: "}, "default_prompt_name": "task"}
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    np.testing.assert_allclose(embed(tmp_path, ["a red kite"]), unit([hidden[3:].mean(0)]), atol=1e-5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "pooling", "prefix"),
    [
        (MINILM, "mean", ""),
        slow(DEFAULT_EMBEDDER, "cls", ""),
        slow("intfloat/e5-small-v2", "mean", "query: "),
        slow("sentence-transformers/all-mpnet-base-v2", "mean", ""),
        slow("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "mean", ""),
    ],
)
@torch.no_grad()
def test_real_embedders_in_8_bits(name, pooling, prefix):
    folder = downloaded(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    hidden = [model(**tokenizer(prefix + text, return_tensors="pt")).last_hidden_state[0] for text in PROSE]
    expected = unit(h[0] if pooling == "cls" else h.mean(0) for h in hidden)
    assert (embed(folder, PROSE, quant=None, kind="query") * expected).sum(1).min() > 0.999


@pytest.mark.parametrize("name", [RERANKER, slow(DEFAULT_RERANKER)])
@torch.no_grad()
def test_real_rerankers_in_8_bits(name):
    folder = downloaded(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    query = "When must I pay?"
    expected = [model(**tokenizer(query, text, return_tensors="pt")).logits.item() for text in PROSE[1:]]
    with qwenlet.load_embedder(folder, threads=1) as reranker:
        scores = reranker.rerank(query, PROSE[1:]).astype(float)
    np.testing.assert_allclose(np.log(scores / (1 - scores)), expected, atol=0.15)
