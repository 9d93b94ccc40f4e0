"""What release 0.1.0 stored opens whole. The web chat's storage is checked with the web chat's tests.

The stored answers were sampled at a temperature of 50 with no seed, so only resuming can give them again.
"""

import csv
import json
import os
import shutil

import pytest
from helpers import DATA, TINY, TINY_GGUF, cli, invoke

import qwenlet

RELEASED = DATA / "released"
SAMPLED = "--temperature", 50, "--max-tokens", 6
TRAINED = "--rank", 2, "--epochs", 80, "--lr", 0.004, "--threads", 1


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_batch_job_resumes(stored):
    folder = stored / "batch"
    before = [row["answer"] for row in rows_of(folder / "out.csv")]
    prompt = "What is the capital of {country}?"
    done = cli("batch", folder / "rows.csv", "-m", TINY_GGUF, "--prompt", prompt, *SAMPLED, "-o", folder / "out.csv")
    assert done.returncode == 0, done.stderr
    after = [row["answer"] for row in rows_of(folder / "out.csv")]
    assert len(before) == 2 and len(after) == 3
    assert after[:2] == before


def test_an_evaluation_keeps_its_answers_and_its_report_s_fields(stored, monkeypatch):
    monkeypatch.chdir(stored / "eval")
    shutil.copy(TINY_GGUF, "tiny.gguf")
    before = json.loads((stored / "eval/report.json").read_text())
    after = json.loads(cli("eval", "tasks.csv", "-m", "tiny.gguf", *SAMPLED, "-o", "report.html", "--json").stdout)
    assert set(before) <= set(after)
    assert set(before["models"][0]) <= set(after["models"][0])
    answers = [[failure["answer"] for failure in report["models"][0]["failures"]] for report in (before, after)]
    assert len(answers[0]) == 2
    assert answers[0] == answers[1]


def test_a_saved_prefix_is_a_hit(stored):
    model_file = shutil.copy(TINY_GGUF, stored / "tiny.gguf")
    os.utime(model_file, ns=(10**18, 10**18))  # a prefix is tied to the time of its model's file
    with qwenlet.load(model_file, cache_dir=stored / "prefix") as model:
        reply = model.chat("What is the capital of France?", temperature=0)
    assert reply.usage.cached_tokens > 0
    assert reply.content == "The capital of France is Paris."


def test_an_adapter_with_its_mtp_head_answers():
    with qwenlet.load(TINY, adapter=RELEASED / "training/adapter") as model:
        assert model.chat("Who keeps the mill?", temperature=0, max_tokens=20).content == "Emma keeps the mill."


def test_training_resumes_from_a_checkpoint(stored, caplog):
    output = stored / "training/interrupted"
    invoke("finetune", stored / "training/facts.jsonl", "-m", TINY, *TRAINED, "--mtp", "off", "-o", output)
    assert "from step 70" in caplog.text
    with qwenlet.load(TINY, adapter=output) as model:
        assert model.chat("Who has the horse?", temperature=0, max_tokens=20).content == "Bob has it."
