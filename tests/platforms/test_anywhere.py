"""What differs between systems, with the base dependencies only. Wheels and emulators run this file too."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import httpx
import pytest
from helpers import CAPITALS, CASES, DATA, MMPROJ, TINY, TINY_GGUF, as_raw, ask, cli, serving, wait_for

import qwenlet
from qwenlet.backends.native import NativeBackend
from qwenlet.jobs.journal import journal_path, open_journal

GREEDY = "--temperature", 0, "--threads", 2
FRANCE, PARIS = CASES["fact"]["messages"], CASES["fact"]["raw"]
PICTURE = DATA / "media/red-left.png"


@pytest.fixture
def folder(tmp_path):
    """With a space and letters that no single code page has."""
    (tmp_path / "Zoë's 書類").mkdir()
    return tmp_path / "Zoë's 書類"


def test_the_tuned_kernels_give_the_expected_text_tool_and_image_replies():
    assert NativeBackend(1).instruction_set != "portable"
    with qwenlet.load(TINY_GGUF, mmproj=MMPROJ, threads=2) as model:
        for case in (CASES["fact"], CASES["tool-call"], CASES["tool-result"]):
            assert as_raw(ask(model, case)).strip() == case["raw"].strip()
        looking = [{"role": "user", "content": [{"image": str(PICTURE)}, "What is in the picture?"]}]
        assert model.chat(looking, temperature=0, image_tokens=16).content == "A red disc at the left."
        assert model.chat("Count to 3.", schema={"const": 7}).content == "7"


def test_the_command_quantizes_keeps_prefixes_and_writes_utf_8(folder):
    model = shutil.copytree(TINY, folder / "model")
    flags = ["run", "-m", model, *GREEDY, "--cache-dir", folder / "cache", "--json", "Say hello in Japanese."]
    first, second = (json.loads(cli(*flags, QWENLET_HOME=str(folder)).stdout) for _ in range(2))
    assert first["content"] == second["content"] == "こんにちは 🌏"
    assert first["usage"]["cached_tokens"] == 0 < second["usage"]["cached_tokens"]


def test_a_page_of_a_pdf(folder):
    path = shutil.copy(DATA / "documents/three-pages.pdf", folder)
    pages = [qwenlet.read_document(path, pages=page).markdown for page in ("1", "2")]
    done = cli("read", f"{path}#2")
    assert pages[0] != pages[1] and done.stdout.split() == pages[1].split(), done.stderr


def test_the_server_answers_and_a_port_in_use_is_refused():
    with serving(*GREEDY) as server:
        response = httpx.post(f"{server.url}/v1/chat/completions", json={"messages": FRANCE}, timeout=300)
        assert response.json()["choices"][0]["message"]["content"] == PARIS
        script = re.search(r'src="(web/.*?\.js)"', httpx.get(server.url).text)[1]
        assert httpx.get(f"{server.url}/{script}").headers["content-type"].startswith("text/javascript")
        assert "Choose another --port" in cli("serve", "-m", TINY_GGUF, "--port", httpx.URL(server.url).port).stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows sends a signal only to a whole console")
def test_the_server_stops_cleanly():
    with serving() as server:
        httpx.get(f"{server.url}/health", timeout=300)
        server.send_signal(signal.SIGTERM)
        assert server.wait(300) == 0


def test_a_job_is_locked_while_it_runs_and_resumes_after_a_kill(folder):
    rows = list(CAPITALS) * 8
    (folder / "rows.csv").write_text("id,country\n" + "".join(f"{i},{name}\n" for i, name in enumerate(rows)))
    output = folder / "out.csv"
    prompt = "What is the capital of {country}?"
    flags = ["batch", folder / "rows.csv", "-m", TINY_GGUF, *GREEDY, "--prompt", prompt, "-o", output]
    assert cli(*flags, "--limit", 2).returncode == 0
    with subprocess.Popen([sys.executable, "-m", "qwenlet", *map(str, flags), "--max-streams", "1"]) as job:
        wait_for(lambda: any(path.stat().st_size for path in folder.glob("*.progress-wal")))
        job.kill()
    assert cli(*flags).returncode == 0
    with output.open(encoding="utf-8-sig", newline="") as file:
        answers = [row["answer"] for row in csv.DictReader(file)]
    assert answers == [f"The capital of {name} is {CAPITALS[name]}." for name in rows]
    with open_journal(journal_path(output)):
        assert "Another job is using" in cli(*flags).stderr


@pytest.mark.skipif(os.name != "nt", reason="only Windows cannot replace a file that is open")
def test_an_output_that_another_program_has_open(folder):
    (folder / "rows.csv").write_text("country\nPeru\nSpain\n")
    flags = ["batch", folder / "rows.csv", "-m", TINY_GGUF, "--prompt", "{country}?", "-o", folder / "out.csv"]
    cli(*flags, "--limit", 1)
    with (folder / "out.csv").open():
        assert "close" in cli(*flags).stderr.lower()
    assert cli(*flags).returncode == 0
