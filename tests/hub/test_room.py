"""A model is refused only if it cannot fit in memory, and then before it is downloaded."""

import re
from types import SimpleNamespace

import mock_hub
import pytest
from helpers import CASES, RELEASE, TINY_GGUF, ask
from mock_hub import fetched

import qwenlet

GB = 10**9


@pytest.fixture
def machine(monkeypatch):
    def set_memory(total, available):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=total, available=available))
        monkeypatch.setattr("qwenlet.core.system.MEMORY_LIMITS", {})

    return set_memory


@pytest.fixture
def full_size_hub(hub, monkeypatch):
    """It lists the 4B's GGUF file at its published size, has the 9B's config, and breaks off every large file."""
    true_listing = mock_hub.listing

    def listing(repo, modelscope):
        entries = true_listing(repo, modelscope)
        return [entry | {"size": 2_740_000_000} if "Q4_K_M" in entry["path"] else entry for entry in entries]

    monkeypatch.setattr(mock_hub, "listing", listing)
    monkeypatch.setattr("qwenlet.hub.repo.require_space", lambda *_: None)
    hub.repos["Qwen/Qwen3.5-9B"] = {"config.json": (RELEASE / "9B/config.json").read_bytes(), "model.safetensors": b"x"}
    return hub


def test_a_model_larger_than_what_is_free_runs_with_one_warning(hub, machine, caplog):
    machine(total=8 * GB, available=50 * 10**6)
    with qwenlet.load("4b", threads=1) as model:
        assert ask(model, CASES["fact"]).content == CASES["fact"]["raw"]
        assert model.chat("a b " * 400, max_tokens=1).usage.prompt_tokens > 800
    assert len(re.findall(r"needs \d+ MB of memory, and 50 MB are free", caplog.text)) == 1


def test_a_model_larger_than_the_whole_memory_is_refused(machine):
    machine(total=60 * 10**6, available=50 * 10**6)
    with pytest.raises(qwenlet.Error, match=r"needs \d+ MB of memory, and 50 MB are free, of 60 MB at most. Choose"):
        qwenlet.load(TINY_GGUF)


def test_an_8_gb_mac_is_warned_before_the_4b_is_downloaded(full_size_hub, machine, caplog):
    machine(total=8 * GB, available=2 * GB)
    with pytest.raises(qwenlet.Error, match="only part of"):
        qwenlet.load("4b")
    assert "2.00 GB are free" in caplog.messages[0]
    assert "Downloading" in caplog.messages[1]


@pytest.mark.parametrize(
    "name, quant, total, least, most",
    [
        ("4b", None, 2 * GB, 2.7, 3.7),  # between the file and the whole process at 4K tokens
        ("Qwen/Qwen3.5-9B", None, 4 * GB, 5, 6.1),
        ("Qwen/Qwen3.5-9B", "none", 8 * GB, 15.8, 17),  # 2 bytes for each of 7.9 billion weights
    ],
)
def test_what_cannot_fit_is_refused_before_the_download(full_size_hub, machine, name, quant, total, least, most):
    machine(total=total, available=total)
    with pytest.raises(qwenlet.Error, match="at most") as raised:
        qwenlet.load(name, quant, threads=1)
    assert least < float(re.search(r"needs (\S+) GB", str(raised.value))[1]) < most
    assert set(fetched(full_size_hub)) <= {"config.json"}
