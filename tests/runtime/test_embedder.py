"""What an embedder does with long texts, bad input and models that it cannot run."""

import gc
import json
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from embedders import MINILM, MODULES, RERANKER, add_modules, change_json, downloaded, random_model, write_json
from helpers import TINY, TINY_GGUF

import qwenlet
from qwenlet.checkpoint.embedder import holds_embedder, holds_reranker
from qwenlet.core.errors import ClosedError, ModelError, RequestError
from qwenlet.runtime.embedder import LoadedEmbedder

FILLER = "The committee met on Tuesday and approved the minutes. " * 60


@pytest.fixture(scope="module")
def minilm():
    with qwenlet.load_embedder(downloaded(MINILM), threads=1) as embedder:
        yield embedder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    random_model(folder)
    add_modules(folder, {"pooling_mode_mean_tokens": True})
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def test_a_vector_does_not_depend_on_its_batch_or_thread(minilm):
    texts = ["a red kite", FILLER[:900], "soup", FILLER[:200]]
    together = minilm.embed(iter(texts))
    with ThreadPoolExecutor(4) as pool:
        alone = np.vstack(list(pool.map(lambda text: minilm.embed([text]), texts)))
    assert together.dtype == np.float32
    np.testing.assert_array_equal(together, alone)
    assert minilm.embed([]).shape == (0, 384)


def test_dimensions_keep_the_first_at_length_1(minilm):
    start = minilm.embed(["a red kite"])[0, :64]
    np.testing.assert_allclose(minilm.embed(["a red kite"], dimensions=64)[0], start / np.linalg.norm(start), atol=1e-6)


def test_a_long_text_is_refused_or_cut_aloud(minilm, caplog):
    fits = minilm.embed(["word " * 254])
    assert not caplog.text
    with pytest.raises(RequestError, match=r"Input 1 has 257 tokens.* 256 tokens"):
        minilm.embed(["a", "word " * 255])
    with pytest.raises(RequestError, match="5,000,000 characters"):
        minilm.embed(["word " * 10**6])
    np.testing.assert_array_equal(minilm.embed(["word " * 10**6], truncate=True), fits)
    assert "Input 0 was cut to the model's 256 tokens" in caplog.text


@pytest.mark.parametrize("name", [MINILM, RERANKER])
def test_reranking_reads_a_long_document_to_its_end(name):
    answer = "Red kites nest in tall oak trees, where these birds raise their young in spring. " * 4
    with qwenlet.load_embedder(downloaded(name), threads=1) as model:
        without, at_the_end = model.rerank("Where do red kites nest?", [FILLER, FILLER + answer])
        assert at_the_end > without + 0.1
        assert model.rerank("kite", []).shape == (0,)
        with pytest.raises(RequestError, match="query is longer"):
            model.rerank(FILLER, ["a"])


def test_special_tokens_and_broken_unicode_are_text(folder):
    with qwenlet.load_embedder(folder, threads=1) as embedder:
        literal, spaced, _ = embedder.embed(["[SEP]", "[ sep ]", "\ud800\0"])
    np.testing.assert_array_equal(literal, spaced)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"texts": "a kite"}, "a list of strings"),
        ({"texts": ["a", None]}, r"texts\[1\] must be a string"),
        ({"texts": ["a"], "kind": "question"}, "kind must be"),
        ({"texts": ["a"], "dimensions": 385}, "from 1 to 384"),
        ({"texts": ["a"], "dimensions": 0}, "from 1 to 384"),
    ],
)
def test_bad_arguments(minilm, arguments, words):
    with pytest.raises(RequestError, match=words):
        minilm.embed(**arguments)


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"model_type": "nomic_bert"}, "nomic_bert"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("config.json", {"hidden_act": "relu"}, "relu"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor encoder.layer.2"),
        ("config.json", {"hidden_size": "wide"}, "bad setting"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "pooling mode attention"),
        ("tokenizer.json", {"model": 3}, "cannot be read"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(folder, file, changes, words):
    change_json(folder / file, **changes)
    with pytest.raises(ModelError, match=words):
        qwenlet.load_embedder(folder)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ({"path": "2_LayerNorm", "type": f"{MODULES}.LayerNorm"}, "LayerNorm module"),
        ({"path": "2_Dense", "type": "pylate.models.Dense"}, "pylate.models.Dense"),
        ({"path": "../other", "type": f"{MODULES}.Dense"}, "outside the folder"),
    ],
)
def test_other_modules_are_refused_by_name(folder, module, words):
    write_json(folder / "modules.json", [*json.loads((folder / "modules.json").read_text()), module])
    with pytest.raises(ModelError, match=words):
        qwenlet.load_embedder(folder)


def test_kinds_of_model_are_told_apart(saved):
    paths = [saved, downloaded(RERANKER), TINY, TINY_GGUF]
    assert [holds_embedder(path) for path in paths] == [True, True, False, False]
    assert [holds_reranker(path) for path in paths] == [False, True, False, False]
    with pytest.raises(ModelError, match="qwen3_5"):
        qwenlet.load_embedder(TINY)
    with pytest.raises(ModelError, match="safetensors"):
        qwenlet.load_embedder(TINY_GGUF)
    with pytest.raises(RequestError, match="is a reranker"):
        qwenlet.load_embedder(downloaded(RERANKER)).embed(["a"])


def test_a_forked_process_is_told_and_does_not_hang(folder):
    script = f"""
import os, qwenlet
embedder = qwenlet.load_embedder({str(folder)!r}, threads=2)
if os.fork():
    os.wait()
else:
    with embedder:
        embedder.embed(["a"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=240)
    assert "before this process was forked" in done.stderr


def test_closing_frees_the_weights_with_no_garbage_collector(folder):
    gc.disable()
    try:
        embedder = LoadedEmbedder(folder, threads=1)
        embedder.embed(["a red kite"])
        network = weakref.ref(embedder._parts.network)
        embedder.close()
        assert network() is None
    finally:
        gc.enable()
    with pytest.raises(ClosedError):
        embedder.embed(["a"])
