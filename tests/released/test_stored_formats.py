"""The jobs and prefixes that releases 0.1.0 and 0.2.0 stored open whole.

The stored answers were sampled at a temperature of 50 with no seed, so only resuming can give them again.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import DATA, TINY, TINY_GGUF, cli
from table_cases import csv_rows, run, run_json, write_csv

import qwenlet

RELEASED = DATA / "released"
SAMPLED = "--temperature", 50, "--max-tokens", 6


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "released")


def test_a_batch_job_resumes(stored):
    folder = stored / "batch"
    before = [row["answer"] for row in csv_rows(folder / "out.csv")]
    prompt = "What is the capital of {country}?"
    done = cli("batch", folder / "rows.csv", "-m", TINY_GGUF, "--prompt", prompt, *SAMPLED, "-o", folder / "out.csv")
    assert done.returncode == 0, done.stderr
    after = [row["answer"] for row in csv_rows(folder / "out.csv")]
    assert len(before) == 2 and len(after) == 3
    assert after[:2] == before


def test_a_job_over_files_goes_on_as_a_ledger(stored):
    folder = stored / "batch-0.2.0"
    out = folder / "out.csv"
    before = csv_rows(out)
    before[1]["answer"] = "Corrected"
    write_csv(out, before)
    (folder / "inbox/b.txt").unlink()
    (folder / "inbox/c.txt").write_text("Changed")
    totals = run_json("batch", folder / "inbox", "--prompt", "Hm?", *SAMPLED, "-o", out, model=TINY_GGUF)
    assert (totals["rows"], totals["kept"], totals["new"]) == (3, 2, 1)
    assert csv_rows(out)[:2] == before[:2]


def test_a_transcription_goes_on(stored, monkeypatch, caplog):
    monkeypatch.chdir(stored / "ocr-0.2.0")
    shutil.copytree(TINY, "tiny")
    progress = Path("out/.b.tif.md.progress")
    header, first, *others = progress.read_text().splitlines()
    marked = json.dumps(json.loads(first) | {"content": ["Saved before the kill"]})
    progress.write_text("\n".join([header, marked, *others])[:-5])  # and its last line is torn
    Path("out/a.png.md").write_text("Corrected")
    run("read", "scans", "--ocr", "--max-tokens", 2, "-o", "out", model="tiny")
    assert "a.png: done before" in caplog.text and f"resuming after {len(others)} pages" in caplog.text
    assert Path("out/a.png.md").read_text() == "Corrected"
    markdown = Path("out/b.tif.md").read_text()
    assert "[Page 1]\nSaved before the kill" in markdown and markdown.count("[Page") == 16


@pytest.mark.parametrize("name", ["eval", "eval-0.2.0"])
def test_an_evaluation_keeps_its_answers_and_its_report_s_fields(name, stored, monkeypatch):
    monkeypatch.chdir(stored / name)
    shutil.copy(TINY_GGUF, "tiny.gguf")
    before = json.loads(Path("report.json").read_text())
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
