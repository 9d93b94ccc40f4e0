"""The commands in examples/README.md, as they are written there."""

import json
import re
import shlex
import shutil
import string
from pathlib import Path

import pytest
from helpers import TINY, invoke, read_lines

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Returns a function that runs one section's commands in a copy of the folder."""
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns("out")))
    shutil.copytree(TINY, tmp_path / "tests/data" / TINY.name)
    page = Path("README.md").read_text().replace("\\\n", "")
    variables = dict(shlex.split(line)[0].split("=", 1) for line in re.findall(r"^[A-Z]+=.*", page, re.MULTILINE))

    def run_section(title):
        section = page.partition(f"## {title}\n")[2].partition("\n## ")[0]
        for line in "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL)).splitlines():
            program, *arguments = shlex.split(string.Template(line).substitute(variables))
            if program == "cp":
                shutil.copy(*arguments)
            elif "=" not in program:
                assert program == "qwenlet"
                invoke(*arguments, "--threads", 1)

    return run_section


def report(name):
    return json.loads(Path("out", name).read_text())


def test_the_loop_ends_in_a_gain_on_rows_that_were_not_trained_on(follow):
    follow("The whole loop")
    assert report("march.json")["models"][0]["accuracy"] < 0.5
    texts = [{path.read_text() for path in Path("invoices", month).iterdir()} for month in ("march", "april")]
    assert not texts[0] & texts[1]
    april = report("april.json")
    before, after = april["models"]
    assert before["accuracy"] < 0.5 and after["accuracy"] > 0.9
    assert april["differences"][0]["significant"]
    assert "after is significantly better than before" in Path("out/april.html").read_text()


def test_a_table_is_tagged(follow, smollm2_folder):
    follow("Tag a table")
    (stored,) = report("tagged.json")["models"]
    generated = report("tickets.json")["models"]
    assert len(generated) == 2 and stored["errors"] == 0
    assert [entry["answer"] for entry in stored["answers"]] == [entry["answer"] for entry in generated[0]["answers"]]


def test_images_are_described(follow):
    follow("Describe a folder of images")
    assert read_lines(Path("out/images.jsonl").resolve())[0]["answer"] == "A red disc at the left."
    assert [result["accuracy"] for result in report("colours.json")["models"]] == [1, 1]
