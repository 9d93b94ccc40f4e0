"""`distill`."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import CAPITALS, TINY, TINY_GGUF, cli, invoke, write_lines
from training_cases import ONE

import qwenlet


@pytest.fixture(scope="module")
def blank_student(tmp_path_factory):
    """A DeltaNet layer and an attention layer, at half the tiny model's width, with random weights."""
    config = transformers.AutoConfig.from_pretrained(TINY).text_config
    config.update(
        {
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "layer_types": config.layer_types[2:],
            "head_dim": 256,
        }
    )
    config.update({"linear_key_head_dim": 32, "linear_value_head_dim": 32, "tie_word_embeddings": True})
    torch.manual_seed(0)
    transformers.Qwen3_5ForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("student"))
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TINY / name, folder)
    return folder


def test_a_smaller_student_learns_the_teacher_s_skills(blank_student, tmp_path):
    asked = [f"What is the capital of {country}?" for country in CAPITALS] + ["Count to 3.", "Count to 5."]
    systems = ["", "You are a helpful assistant.", "the of", "ab cd.", "xy the.", "of qr"]
    rows = [{"system": system, "prompt": prompt} for prompt in asked for system in systems]
    data = write_lines(tmp_path / "d.jsonl", rows)
    # After 25 epochs every reply is right, but the KL is 0.5 and still falling as fast as the decaying rate allows.
    schedule = ["--full", "--epochs", 40, "--on-policy-epochs", 3, "--held-out", 0.15]
    done = invoke(
        "distill", data, "-m", blank_student, "--teacher", TINY_GGUF, "-o", tmp_path / "out", "--json", *schedule, *ONE
    )
    before, off_policy, on_policy = (check for check in json.loads(done)["checks"] if check["label"])
    assert before["loss"] > 5
    assert before["reply_accuracy"] == 0
    assert on_policy["loss"] < off_policy["loss"] < 0.2
    assert on_policy["reply_accuracy"] > 0.8
    with qwenlet.load(tmp_path / "out") as student:
        assert student.chat("What is the capital of Peru?", temperature=0).content == "The capital of Peru is Lima."


def test_another_vocabulary_can_teach_only_by_its_answers(blank_student, smollm2_folder, url, tmp_path):
    flags = [
        "distill",
        write_lines(tmp_path / "d.jsonl", [{"prompt": "Count to 3."}]),
        "-m",
        blank_student,
        "-o",
        tmp_path / "out",
    ]
    assert "different vocabularies" in cli(*flags, "--teacher", "smollm2").stderr
    invoke(*flags, "--teacher", url, "--full", "--epochs", 40, *ONE)
    with qwenlet.load(tmp_path / "out") as student:
        assert student.chat("Count to 3.", temperature=0, max_tokens=20).content == "1, 2, 3."
