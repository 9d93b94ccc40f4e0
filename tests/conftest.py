import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import TINY, serving
from hypothesis import HealthCheck, settings
from mock_hub import mock_hub

import qwenlet

# A run in the background ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ |= {"QWENLET_DEVICE": "cpu", "USE_HUB_KERNELS": "0"}  # tests name the GPUs that they want
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Starts the longest files first, so that two workers finish together."""
    items.sort(key=lambda item: item.path.parent.name not in ("native", "train", "quantize"))


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    os.environ["QWENLET_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def denormals():
    """Training flushes them to zero for its whole process, and Hypothesis then refuses to draw floats."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


@pytest.fixture
def empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("QWENLET_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(own_home):
    with qwenlet.load(TINY) as model:
        yield model


@pytest.fixture(scope="session")
def smollm2_folder(own_home):
    from qwenlet.hub.locate import locate

    return locate("smollm2")


@pytest.fixture(scope="session")
def smollm2(smollm2_folder):
    with qwenlet.load("smollm2") as model:
        yield model


@pytest.fixture(scope="session")
def url(own_home):
    with serving("--image-tokens", 16) as server:
        yield server.url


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
        # First, since huggingface_hub keeps the endpoint that it is imported with.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("MODELSCOPE_DOMAIN", server.url)
        monkeypatch.delenv("MODELSCOPE_ENDPOINT", raising=False)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        yield server


@pytest.fixture
def folder(tmp_path, empty_home):
    """A copy of the tiny model, to be changed."""
    return shutil.copytree(TINY, tmp_path / "my modèl")
