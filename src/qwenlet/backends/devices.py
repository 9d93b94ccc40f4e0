"""Chooses the backend for `--device`."""

import os
import platform
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from qwenlet.backends.native import NativeBackend
from qwenlet.core.errors import RequestError, ResourceError, require_extra
from qwenlet.core.ops import Backend
from qwenlet.core.report import notice

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda", "mps", "torch-cpu")


def likely_gpu(root: Path = Path("/")) -> str | None:
    """A guess that costs no import of torch."""
    if (root / "dev/nvidiactl").exists() or Path(os.environ.get("SYSTEMROOT", root), "System32/nvcuda.dll").exists():
        return "cuda"
    return "mps" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else None


@cache
def _mention(kind: str) -> None:
    notice("Running on the CPU. --device %s could be tried, though it is untested; --device cpu hides this note.", kind)


def open_backend(device: str | None, threads: int | None) -> Backend:
    """`auto` is the CPU, the only kind of device that the tests have been run on."""
    device, host = device or os.environ.get("QWENLET_DEVICE") or "auto", NativeBackend(threads)
    if device not in DEVICES:
        raise RequestError(f"The device must be one of {', '.join(DEVICES)}, not {device!r}.")
    if device == "auto" and (kind := likely_gpu()):
        _mention(kind)
    if device in ("auto", "cpu"):
        return host
    found = torch_device(device)
    from qwenlet.backends.torch import TorchBackend

    return TorchBackend(found, host)


def torch_device(kind: str) -> "torch.device":
    require_extra("gpu", f"--device {kind}", "torch")
    import torch

    if kind == "cuda" and not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        mend = "Check the driver with nvidia-smi" if built else "This build of torch has no CUDA: install one that has"
        raise ResourceError(f"There is no CUDA device. {mend}, or use --device cpu.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise ResourceError("There is no MPS device, which needs an Apple GPU and macOS 14. Use --device cpu.")
    return torch.device(kind.removeprefix("torch-"))
