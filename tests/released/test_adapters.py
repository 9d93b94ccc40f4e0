"""Adapters, MTP heads and interrupted runs that releases 0.1.0 and 0.2.0 stored open whole.

Each release made the files with the flags below, and was killed for the interrupted runs. For `adapter` and
`interrupted` the two wrote the same bytes, so those stand once. `expected.json` is the record of that run when 0.2.0
was left to finish it.
"""

import json
import shutil

import pytest
import safetensors.torch
import torch
from helpers import DATA, TINY, TINY_GGUF, invoke

import qwenlet

RELEASED = DATA / "released/training"
TRAINED = "-m", TINY, "--rank", 2, "--epochs", 80, "--learning-rate", 0.004, "--threads", 1, "--mtp", "off"
DISTILLED = "-m", TINY, "--teacher", TINY_GGUF, "--rank", 1, "--epochs", 8, "--threads", 1, "--mtp", "off"


def copy_of(name, tmp_path):
    return shutil.copytree(RELEASED / name, tmp_path / "output")


def test_an_adapter_answers_and_its_mtp_head_is_exported(tmp_path):
    with qwenlet.load(TINY, adapter=RELEASED / "adapter") as model:
        assert model.chat("Who keeps the mill?", temperature=0, max_tokens=20).content == "Emma keeps the mill."
    invoke("export", RELEASED / "adapter", "-m", TINY, "-o", tmp_path)
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    head = safetensors.torch.load_file(RELEASED / "adapter/mtp.safetensors")
    assert head.keys() == {name for name in exported if name.startswith("mtp.")}
    assert all(torch.equal(exported[name].float(), tensor.float()) for name, tensor in head.items())


def test_restart_replaces_a_finished_run(tmp_path):
    output = copy_of("adapter", tmp_path)
    invoke("finetune", RELEASED / "facts.jsonl", *TRAINED, "--epochs", 1, "--restart", "-o", output)
    assert len(json.loads((output / "training.json").read_text())["steps"]) == 1
    assert not (output / "mtp.safetensors").exists()


def test_training_resumes_from_a_checkpoint(tmp_path, caplog):
    output = copy_of("interrupted", tmp_path)
    record = json.loads(invoke("finetune", RELEASED / "facts.jsonl", *TRAINED, "-o", output, "--json"))
    assert "from step 70" in caplog.text
    expected = json.loads((RELEASED / "0.2.0/expected.json").read_text())
    losses = [step["loss"] for step in expected["steps"]]
    assert [step["loss"] for step in record["steps"]] == pytest.approx(losses, rel=0.01)
    with qwenlet.load(TINY, adapter=output) as model:
        assert model.chat("Who has the horse?", temperature=0, max_tokens=20).content == "Bob has it."


def test_distillation_resumes_with_the_teacher_s_answers(tmp_path, caplog):
    output = copy_of("0.2.0/distilling", tmp_path)
    record = json.loads(invoke("distill", RELEASED / "0.2.0/prompts.jsonl", *DISTILLED, "-o", output, "--json"))
    assert "from step 5" in caplog.text and "Asking the teacher" not in caplog.text
    assert [step["phase"] for step in record["steps"]] == ["off-policy"] * 8 + ["on-policy"]
