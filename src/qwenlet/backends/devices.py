"""Chooses the backend for `--device`."""

import os
import platform
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from qwenlet.backends.native import NativeBackend
from qwenlet.core.errors import RequestError, ResourceError, require_extra
from qwenlet.core.ops import Backend
from qwenlet.core.report import notice

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda", "mps", "torch-cpu")
OLDEST_CUDA = (8, 0)  # the RTX 30 series, the first with TF32


def likely_gpu(root: Path = Path("/")) -> str | None:
    """A guess that costs no import of torch."""
    if (root / "dev/nvidiactl").exists() or Path(os.environ.get("SYSTEMROOT", root), "System32/nvcuda.dll").exists():
        return "cuda"
    return "mps" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else None


@cache
def _mention(kind: str, reason: str) -> None:
    notice("Running on the CPU. --device %s could be tried, %s; --device cpu hides this note.", kind, reason)


def _automatic() -> str:
    """Only a kind of device that the tests have been run on."""
    if (kind := likely_gpu()) == "cuda" and find_spec("torch") and find_spec("triton"):
        import torch

        if torch.version.cuda and torch.cuda.is_available() and torch.cuda.get_device_capability() >= OLDEST_CUDA:
            return "cuda"
    if kind:
        _mention(kind, "though it is untested here" if find_spec("torch") else "with the `gpu` extra")
    return "cpu"


def asked_for(device: str | None) -> str:
    return device or os.environ.get("QWENLET_DEVICE") or "auto"


def open_backend(device: str | None, threads: int | None) -> Backend:
    device, host = asked_for(device), NativeBackend(threads)
    if device not in DEVICES:
        raise RequestError(f"The device must be one of {', '.join(DEVICES)}, not {device!r}.")
    if (device := _automatic() if device == "auto" else device) == "cpu":
        return host
    found = torch_device(device)
    from qwenlet.backends.torch import TorchBackend

    return TorchBackend(found, host.threads)


def torch_device(kind: str) -> "torch.device":
    require_extra("gpu", f"--device {kind}", "torch")
    import torch

    if kind == "cuda" and not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        fix = "Check the driver with nvidia-smi" if built else "This build of torch has no CUDA: install one that has"
        raise ResourceError(f"There is no CUDA device. {fix}, or use --device cpu.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise ResourceError("There is no MPS device, which needs an Apple GPU and macOS 14. Use --device cpu.")
    return torch.device(kind.removeprefix("torch-"))
