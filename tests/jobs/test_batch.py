"""`qwenlet batch`, as a user runs it."""

import csv
import json
import shutil
import sqlite3
import subprocess
import sys

import openai
import psutil
import pyarrow.parquet
import pytest
from helpers import CAPITALS, DATA, MMPROJ, TINY, TINY_GGUF, cli, read_lines, relay, wait_for, write_lines
from table_cases import AS_JSON, ASK, PLACE


def countries(folder, count=6):
    names = [list(CAPITALS)[i * i % 7 % 6] for i in range(count)]
    (path := folder / "in.csv").write_text("id,country\n" + "".join(f"{i:03},{n}\n" for i, n in enumerate(names)))
    return path, [f"The capital of {name} is {CAPITALS[name]}." for name in names]


def batch(source, output, *flags, status=0, model=TINY_GGUF, **environment):
    done = cli("batch", source, "-o", output, "-m", model, *flags, **environment)
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_schema_s_fields_become_columns(suffix, tmp_path):
    batch(countries(tmp_path, 3)[0], out := tmp_path / f"new/out.{suffix}", *AS_JSON)
    rows = {
        "jsonl": lambda: read_lines(out),
        "csv": lambda: list(csv.DictReader(out.open(encoding="utf-8-sig"))),
        "parquet": lambda: pyarrow.parquet.read_table(out).to_pylist(),
    }[suffix]()
    assert [(row["id"], row["input_country"], row["country"], row["capital"]) for row in rows] == [
        ("000", "France", "France", "Paris"),
        ("001", "Japan", "Japan", "Tokyo"),
        ("002", "Egypt", "Egypt", "Cairo"),
    ]
    assert all(int(row["prompt_tokens"]) > 10 < int(row["completion_tokens"]) and not row["error"] for row in rows)


def test_the_instruction_is_read_once(tmp_path):
    prompt = "The grass is tall. " * 40 + "{country}?"
    done = batch(countries(tmp_path, 40)[0], tmp_path / "out.jsonl", "--prompt", prompt, "--max-tokens", 2, "--json")
    totals = json.loads(done.stdout)
    assert totals["prompt_tokens"] > 40 * 200 and totals["prompt_tokens"] - totals["cached_tokens"] < 240 + 40 * 16


def test_bad_rows_are_recorded_and_the_rest_go_on(tmp_path):
    lines = [
        '{"country": "Peru"}',
        "{oops",
        '{"other": 1}',
        json.dumps({"country": "a b " * 200}),
        '{"COUNTRY": "Italy"}',
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    out = tmp_path / "out.jsonl"
    assert "3 failed" in batch(source, out, *ASK, "--context", 100).stderr
    first, *bad, last = read_lines(out)
    assert (first["answer"], last["answer"]) == ("The capital of Peru is Lima.", "The capital of Italy is Rome.")
    for row, cause in zip(bad, ["Line 2: It is not valid JSON", "Line 3: It has no 'country'", "context holds 100"]):
        assert cause in row["error"]


def test_a_folder_and_a_column_of_files(tmp_path):
    shutil.copytree(DATA / "media", folder := tmp_path / "media", ignore=shutil.ignore_patterns("*.mp4"))
    (folder / "empty.png").touch()
    (folder / ".DS_Store").write_text("x")
    flags = ["--mmproj", MMPROJ, "--image-tokens", 16]
    expected = ["A blue disc at the bottom.", "", "A green disc at the top.", "A red disc at the left."]
    for _ in range(2):  # its own output is no input
        batch(folder, out := folder / "out.jsonl", "--prompt", "What is in the picture?", *flags)
        assert [row["answer"] for row in read_lines(out)] == expected
    assert "empty.png is empty" in read_lines(out)[1]["error"]
    (source := tmp_path / "in.csv").write_text("Photo\nmedia\\red-left.png\nmedia/gone.png\n")
    batch(source, out := tmp_path / "out.jsonl", "--prompt", "{photo}What is in the picture?", *flags)
    seen, gone = read_lines(out)
    assert seen["answer"] == expected[-1] and "gone.png" in gone["error"]


def test_an_openai_batch_file_gets_openai_s_output(tmp_path):
    body = {"model": "any", "messages": [{"role": "user", "content": "Count to 3."}], "temperature": 0}
    outside = [{"role": "user", "content": [{"type": "image", "image": str(DATA / "media/red-left.png")}]}]
    bodies = {"a": body, "b": {"messages": 3}, "c": {"messages": outside}}
    lines = [{"custom_id": k, "method": "POST", "url": "/v1/chat/completions", "body": v} for k, v in bodies.items()]
    batch(write_lines(tmp_path / "in.jsonl", lines), out := tmp_path / "out.jsonl", model=TINY)
    good, bad, refused = read_lines(out)
    completion = openai.types.chat.ChatCompletion.model_validate(good["response"]["body"])
    assert (good["custom_id"], good["error"], completion.choices[0].message.content) == ("a", None, "1, 2, 3.")
    assert bad["response"] is None and "messages" in bad["error"]["message"]
    assert "may not be read" in refused["error"]["message"]


def started(source, output, *flags):
    """A job that has saved some rows."""
    command = [sys.executable, "-m", "qwenlet", "batch", source, "-o", output, "-m", TINY_GGUF, *ASK, *flags]
    job, log = psutil.Popen(command, stderr=subprocess.PIPE), output.with_name(f"{output.name}.progress-wal")
    try:
        wait_for(lambda: job.poll() is not None or (log.exists() and b"The capital" in log.read_bytes()))
    except AssertionError:
        job.kill()
        raise
    return job


def test_a_killed_job_goes_on_where_it_was(tmp_path):
    (source, expected), out = countries(tmp_path, 200), tmp_path / "out.jsonl"
    job = started(source, out)
    job.suspend()
    assert "Another job is using" in batch(source, out, *ASK, status=1).stderr
    job.kill()
    job.communicate()
    assert not out.exists()
    with sqlite3.connect(f"{out}.progress") as database:
        (num_saved,) = database.execute("SELECT count(*) FROM records WHERE run = 'batch'").fetchone()
    database.close()
    assert "different --max-tokens" in batch(source, out, *ASK, "--max-tokens", 50, status=1).stderr
    assert "different --model" in batch(source, out, *ASK, model=TINY, status=1).stderr
    totals = json.loads(batch(source, out, *ASK, "--threads", 1, "--json").stdout)
    rows = read_lines(out)
    assert [(row["id"], row["answer"]) for row in rows] == [(f"{i:03}", text) for i, text in enumerate(expected)]
    assert 0 < num_saved == totals["kept"] == 200 - totals["new"] < 200


def test_changed_rows_are_answered_again_and_other_files_are_safe(tmp_path):
    (source, _), out = countries(tmp_path, 3), tmp_path / "out.jsonl"
    out.write_text("mine")
    assert "--restart" in batch(source, out, *ASK, status=1).stderr and out.read_text() == "mine"
    assert (
        "no column 'city'. It has: id, country"
        in batch(source, out, "--prompt", "{city}", "--restart", status=1).stderr
    )
    batch(source, out, *ASK, "--restart")
    source.write_text("id,country\n000,Peru\n")
    batch(source, out, *ASK)
    assert [row["answer"] for row in read_lines(out)] == ["The capital of Peru is Lima."]


def test_only_failed_and_doubtful_rows_leave(url, tmp_path):
    (source := tmp_path / "in.csv").write_text("text\nGive Peru as JSON.\nCount to 20.\n")
    with relay(url) as remote:
        flags = ["--prompt", "{text}", "--escalate", remote.url, "--no-show-schema"]
        batch(source, out := tmp_path / "a.jsonl", *flags, "--schema", json.dumps(PLACE), "--min-confidence", 0.9)
        sure, doubtful = read_lines(out)
        assert (sure["escalated"], doubtful["escalated"]) == (False, True)
        assert sure["confidence"] > 0.9 > doubtful["confidence"]
        assert [body["messages"][0]["content"] for body in remote.seen] == ["Count to 20."]
        batch(
            source, out := tmp_path / "b.jsonl", *flags, "--schema", json.dumps(PLACE), "--max-tokens", 3, "--limit", 1
        )
        assert [(row["escalated"], row["capital"], row["error"]) for row in read_lines(out)] == [(True, "Lima", None)]


@pytest.mark.slow
def test_ray_finishes_the_job_when_a_worker_is_killed(tmp_path):
    (source, expected), out = countries(tmp_path, 400), tmp_path / "out.jsonl"
    job = started(source, out, "--ray", "--ray-workers", "2")

    def workers():
        found = [child for child in job.children(recursive=True) if "MapWorker" in " ".join(child.cmdline())]
        return found[1:] and found

    victim, _ = wait_for(workers)
    listening = [c for child in job.children(recursive=True) for c in child.net_connections() if c.status == "LISTEN"]
    assert listening and {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}
    assert not out.exists()
    victim.kill()
    errors = job.communicate(timeout=180)[1]
    assert job.returncode == 0, errors
    assert [row["answer"] for row in read_lines(out)] == expected
