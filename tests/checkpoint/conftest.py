import shutil

import pytest
from helpers import TINY
from mock_hub import mock_hub


@pytest.fixture
def slept(monkeypatch):
    """The seconds of each sleep, none of which happens."""
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    return seconds


@pytest.fixture
def hub(empty_home, slept, tmp_path, monkeypatch):
    """A hub on loopback, in place of both real ones."""
    with mock_hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("MODELSCOPE_DOMAIN", server.url)
        monkeypatch.delenv("MODELSCOPE_ENDPOINT", raising=False)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        yield server


@pytest.fixture
def folder(tmp_path, empty_home):
    """A copy of the tiny model, to be changed."""
    return shutil.copytree(TINY, tmp_path / "my modèl")
