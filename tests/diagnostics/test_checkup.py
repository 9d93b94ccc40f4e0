"""`qwenlet info --verify`."""

import json
import shutil

import numpy as np
import pytest
from helpers import MMPROJ, TINY, TINY_GGUF, cli, invoke, rewrite_gguf

import qwenlet


def test_safetensors_are_compared_with_transformers():
    report = invoke("info", TINY, "--verify", "--threads", 1)
    assert report.count(" ok: ") == 2 and report.count(" right: ") == 3
    assert "(100%)" in report and "The capital of France is Paris." in report


def test_a_wrong_layer_is_noticed(monkeypatch, empty_home):
    monkeypatch.setattr("qwenlet.checkpoint.names._tiled", lambda delta, size, after=0: np.arange(after + 4 * size))
    with pytest.raises(qwenlet.Error, match="A check failed"):
        invoke("info", TINY, "--verify", "--threads", 1)


def test_a_gguf_file_is_checked_without_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(torch=None, transformers=None)")
    model = shutil.copy(TINY_GGUF, tmp_path)
    shutil.copy(MMPROJ, tmp_path)
    report = json.loads(cli("info", model, "--verify", "--json", PYTHONPATH=str(tmp_path)).stdout)
    assert report["passed"] and not report["checks"]
    assert {kind: answer["right"] for kind, answer in report["answers"].items()} == dict.fromkeys(
        ("fact", "tool call", "picture"), True
    )
    assert report["mtp"]["accepted"] > 0.9 * report["mtp"]["drafts"] and all(report["speed"].values())
    assert "cores" in report["hardware"]


def test_a_gguf_file_that_answers_wrongly_fails(tmp_path):
    def with_negated_norm(tensors):
        values, kind = tensors["output_norm.weight"]
        return tensors | {"output_norm.weight": (-values, kind)}

    done = cli("info", rewrite_gguf(TINY_GGUF, tmp_path / "wrong.gguf", change=with_negated_norm), "--verify")
    assert done.returncode and "WRONG: What is the capital" in done.stdout and "not asked" in done.stdout
