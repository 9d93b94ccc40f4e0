"""What `quantize`, `export` and `finetune` do to the files at their `-o`."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from helpers import DATA, TINY, invoke

import qwenlet
from qwenlet.core.writer import DIGESTS

TRAINING = DATA / "released/training"
QUANTIZE = "quantize", "-m", TINY, "--quant", "q8_0", "--threads", 1
EXPORT = "export", TRAINING / "adapter", "-m", TINY, "--threads", 1
FINETUNE = "finetune", TRAINING / "facts.jsonl", "-m", TINY, "--rank", 1, "--epochs", 1, "--threads", 1
ADAPTER_FILES = {"adapter_config.json", "adapter_model.safetensors", "loss.png", "training.json", DIGESTS}
KILLED_WHILE_MOVING = """
import os, pathlib, sys
from qwenlet.cli import main

def replace(source, target, replace=pathlib.Path.replace):
    replace(source, target)
    if target.name == "model.safetensors":
        os._exit(9)

pathlib.Path.replace = replace
main()
"""

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no modes, and no limit on a file's size")


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@contextmanager
def disk_full_after(size_bytes):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture(scope="module")
def first_outputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    invoke(*QUANTIZE, "-o", folder / "gguf/m.gguf")
    invoke(*EXPORT, "-o", folder / "merged")
    invoke(*FINETUNE, "-o", folder / "adapter")
    return folder


@pytest.fixture
def outputs(first_outputs, tmp_path):
    return shutil.copytree(first_outputs, tmp_path / "outputs")


@pytest.mark.parametrize(
    "command, output, name, fix",
    [
        (QUANTIZE, "m.gguf", "m.gguf", "--force"),
        (QUANTIZE, "m.gguf", "mmproj-m-F16.gguf", "--force"),
        (EXPORT, "m.gguf", "m.gguf", "--force"),
        (EXPORT, ".", "config.json", "--force"),
        (EXPORT, ".", "tokenizer.json", "--force"),
        (EXPORT, "notes", "notes", "is a file"),
        ((*EXPORT, "--force"), ".", "model_best.safetensors", "Move it away"),
        ((*EXPORT, "--force"), ".", "adapter_config.json", "holds an adapter"),
        (FINETUNE, ".", "loss.png", "Move it away"),
        (FINETUNE, ".", "training.json", "Move it away"),
        (FINETUNE, ".", "chat_template.jinja", "Move it away"),
        ((*FINETUNE, "--restart"), ".", "adapter_config.json", "Move it away"),
        ((*FINETUNE, "--restart"), ".", "checkpoint.pt", "Move it away"),
        ((*FINETUNE, "--restart", "--full"), ".", "model.safetensors", "Move it away"),
    ],
)
def test_a_user_s_file_is_refused_before_the_work(command, output, name, fix, tmp_path, caplog):
    if name.endswith(".pt"):
        torch.save({"epoch": 3}, tmp_path / name)
    else:
        (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(qwenlet.Error, match=fix):
        invoke(*command, "-o", tmp_path / output)
    assert contents(tmp_path) == before
    assert "Writing" not in caplog.text and "Training" not in caplog.text


def test_restart_refuses_an_adapter_that_was_edited(outputs):
    with (outputs / "adapter/adapter_config.json").open("a") as file:
        file.write("\n")
    with pytest.raises(qwenlet.Error, match="was changed after qwenlet wrote it"):
        invoke(*FINETUNE, "--restart", "-o", outputs / "adapter")


def test_an_edit_during_training_stays_and_the_run_ends_once_it_is_moved(outputs, monkeypatch, caplog):
    folder = outputs / "adapter"
    with monkeypatch.context() as patch:
        patch.setattr("qwenlet.train.loop._rate_share", lambda *_: (folder / "loss.png").write_text("mine") / 4)
        with pytest.raises(qwenlet.Error, match="was changed"):
            invoke(*FINETUNE, "--restart", "--save-every", 1, "--mtp", "off", "-o", folder)
    (folder / "loss.png").rename(folder / "mine.png")
    invoke(*FINETUNE, "--mtp", "off", "-o", folder)
    assert "from step 1" in caplog.text
    assert set(contents(folder)) == {*ADAPTER_FILES, "mine.png"}  # and so not the earlier MTP head
    assert (folder / "mine.png").read_text() == "mine"


def test_a_whole_model_and_an_adapter_replace_each_other_wholly(outputs):
    folder = outputs / "adapter"
    invoke(*FINETUNE, "--restart", "--mtp", "only", "-o", folder)
    assert set(contents(folder)) == {*contents(outputs / "merged"), "loss.png", "training.json"}
    invoke(*FINETUNE, "--restart", "--mtp", "off", "-o", folder)
    assert set(contents(folder)) == ADAPTER_FILES


def test_force_removes_old_shards_and_nothing_else(outputs):
    folder = outputs / "merged"
    expected = contents(folder) | {"notes.json": b"mine"}
    (folder / DIGESTS).unlink()
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {}}))
    (folder / "notes.json").write_text("mine")
    invoke(*EXPORT, "--force", "-o", folder)
    assert contents(folder) == expected


def test_a_model_without_sight_leaves_no_mmproj_of_the_one_that_it_replaces(outputs, tmp_path):
    blind = shutil.copy(DATA / "tiny-qwen35-Q4_K_M.gguf", tmp_path)
    invoke("quantize", "-m", blind, "--quant", "q8_0", "--force", "-o", outputs / "gguf/m.gguf")
    assert set(contents(outputs / "gguf")) == {"m.gguf"}


AGAIN = [
    ((*QUANTIZE, "--force"), "gguf/m.gguf", "gguf"),
    ((*EXPORT, "--force"), "merged", "merged"),
    ((*FINETUNE, "--restart", "--mtp", "off"), "adapter", "adapter"),
]


@posix_only
@pytest.mark.parametrize("command, output, folder", AGAIN)
def test_every_file_keeps_its_mode(command, output, folder, outputs):
    for path in (outputs / folder).iterdir():
        path.chmod(0o640)
    invoke(*command, "-o", outputs / output)
    assert {path.stat().st_mode & 0o777 for path in (outputs / folder).iterdir()} == {0o640}


@posix_only
@pytest.mark.parametrize("command, output, folder", [*AGAIN, ((*AGAIN[2][0], "--save-every", 1), "adapter", "adapter")])
def test_a_full_disk_leaves_the_earlier_output(command, output, folder, outputs):
    before = contents(outputs / folder)
    with pytest.raises(qwenlet.Error, match="Free some space"), disk_full_after(60_000):
        invoke(*command, "-o", outputs / output)
    assert contents(outputs / folder) == before


def test_a_kill_between_two_files_leaves_no_model_and_the_same_command_mends_it(outputs):
    folder = outputs / "merged"
    expected = contents(folder)
    command = [*map(str, EXPORT), "--force", "-o", str(folder)]
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_MOVING, *command]).returncode == 9
    with pytest.raises(qwenlet.Error):
        qwenlet.load(folder)
    subprocess.run([sys.executable, "-m", "qwenlet", *command], check=True)
    assert contents(folder) == expected
