"""`auto` takes a GPU only by proof. MLX's CPU build plays the GPU."""

import json
import subprocess
from types import SimpleNamespace

import pytest
from helpers import TINY

import qwenlet
from qwenlet.backends import devices, proof, trial
from qwenlet.backends.mlx import MlxBackend, attention, delta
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


def test_the_trial_notices_a_kernel_that_is_wrong_only_in_a_long_context(monkeypatch):
    attend = attention._attend

    def short_sighted(held, length, q, causal):
        skipped = 256 if length > 512 else 0
        return attend([array[:, :, skipped:] for array in held], length - skipped, q, causal)

    monkeypatch.setattr(attention, "_attend", short_sighted)
    assert not trial.compare(open_device("mlx-cpu", 1), open_device("cpu", 1), trial.SMALL).agrees
    assert trial.Size().long_pages * 256 > attention.FUSED_FROM_TOKENS


def test_a_trial_that_could_not_run_says_why_and_is_not_held_against_the_device(gpu, monkeypatch, caplog):
    def without_driver(device, threads):
        raise proof.TrialFailed("There is no CUDA device.")

    monkeypatch.setattr(proof, "_in_own_process", without_driver)
    assert devices.open_backend("auto", 1).layout == "native" and "There is no CUDA device." in caplog.text
    with_verdict(monkeypatch, True, True)
    assert devices.open_backend("auto", 1).layout == "mlx"


def test_a_refused_device_is_tried_again_with_a_new_driver_or_on_another_day(gpu, tmp_path, monkeypatch):
    trials = with_verdict(monkeypatch, False, True)
    version = tmp_path / "sys/module/nvidia/version"
    version.parent.mkdir(parents=True)
    read_driver = proof._nvidia_driver
    monkeypatch.setattr(proof, "_nvidia_driver", lambda: read_driver(tmp_path))
    for driver, hour, num_trials in [("570.1", 0, 1), ("570.1", 23, 1), ("580.2", 23, 2), ("580.2", 48, 3)]:
        version.write_text(driver)
        monkeypatch.setattr(proof, "time", SimpleNamespace(time=lambda hour=hour: 3600 * hour))
        devices.open_backend("auto", 1)
        assert len(trials) == num_trials


@pytest.mark.parametrize("cuda, usable", [(None, None), ("13.0", "cuda")])
def test_a_torch_without_cuda_is_mentioned_with_the_fix(tmp_path, monkeypatch, caplog, cuda, usable):
    (tmp_path / "version.py").write_text(f"from typing import Optional\ncuda: Optional[str] = {cuda!r}\n")
    monkeypatch.setattr(devices, "likely_gpu", lambda: "cuda")
    monkeypatch.setattr(devices, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    devices._mention.cache_clear()
    assert devices.usable_gpu() == usable
    assert ("pip uninstall torch" in caplog.text) == (not usable)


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
