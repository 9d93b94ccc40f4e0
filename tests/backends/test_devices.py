"""`auto` takes a GPU only by proof. MLX's CPU build plays the GPU."""

import json
import subprocess

import pytest
from helpers import TINY

import qwenlet
from qwenlet.backends import devices, proof, trial
from qwenlet.backends.mlx import MlxBackend, delta
from qwenlet.backends.opening import open_device


@pytest.fixture
def gpu(empty_home, monkeypatch):
    monkeypatch.setattr(devices, "usable_gpu", lambda: "mlx-cpu")


def with_verdict(monkeypatch, agrees, is_faster):
    trials = []
    verdict = proof.Verdict(agrees, is_faster, "as the test says")
    monkeypatch.setattr(proof, "_in_own_process", lambda *arguments: trials.append(arguments) or verdict)
    return trials


def test_a_device_that_is_right_but_slower_is_left_alone(gpu, empty_home, caplog):
    assert devices.open_backend("auto", 1).layout == "native"
    (verdict,) = json.loads((empty_home / "devices-v1.json").read_text()).values()
    assert (verdict["agrees"], verdict["is_faster"]) == (True, False)
    assert "agrees with the CPU" in caplog.text and "Running on the CPU" in caplog.text


@pytest.mark.parametrize("agrees, is_faster, layout", [(True, True, "mlx"), (False, True, "native")])
def test_the_verdict_decides_and_is_remembered(gpu, empty_home, monkeypatch, agrees, is_faster, layout):
    trials = with_verdict(monkeypatch, agrees, is_faster)
    assert [devices.open_backend("auto", 1).layout for _ in range(2)] == [layout, layout]
    assert len(trials) == 1
    monkeypatch.setattr(proof.metadata, "version", lambda _: "99")
    devices.open_backend("auto", 1)
    (empty_home / "devices-v1.json").write_text("[1")
    devices.open_backend("auto", 1)
    assert len(trials) == 3


@pytest.mark.parametrize("code, cause", [("import os; os.abort()", "failed"), ("input", "did not end")])
def test_a_trial_that_crashes_or_hangs_leaves_the_cpu(gpu, monkeypatch, caplog, code, cause):
    def run(command, **options):
        if code == "input":
            raise subprocess.TimeoutExpired(command, options["timeout"])
        return real_run([command[0], "-c", code], **options)

    real_run = subprocess.run
    monkeypatch.setattr(subprocess, "run", run)
    assert devices.open_backend("auto", 1).layout == "native" and cause in caplog.text


def test_the_trial_notices_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(delta, "_regrouped", lambda x, num_groups: x)
    assert not trial.compare(open_device("mlx-cpu", 1), open_device("cpu", 1), trial.SMALL).agrees


def test_auto_leaves_a_gpu_that_is_too_small(gpu, monkeypatch, caplog):
    with_verdict(monkeypatch, True, True)
    monkeypatch.setattr(MlxBackend, "is_gpu", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(MlxBackend, "free_bytes", lambda self: 10**6)
    with qwenlet.load(TINY, device="auto") as model:
        assert model.chat("What is the capital of Peru?", temperature=0).content == "The capital of Peru is Lima."
    assert "the GPU has 1 MB free" in caplog.text


def test_a_gpu_whose_library_is_missing_is_mentioned(tmp_path, monkeypatch, caplog):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    found = devices.likely_gpu(tmp_path)
    monkeypatch.setattr(devices, "likely_gpu", lambda: found)
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    devices._mention.cache_clear()
    assert devices.open_backend("auto", 1).layout == "native" and "needs the `gpu` extra" in caplog.text
