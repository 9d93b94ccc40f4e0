"""Chooses the backend for `--device`."""

import os
import platform
import runpy
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from qwenlet.backends.opening import GET_CUDA_TORCH, open_device, torch_device
from qwenlet.core.errors import ResourceError
from qwenlet.core.ops import Backend
from qwenlet.core.report import notice

__all__ = ["asked_for", "likely_gpu", "open_backend", "torch_device", "usable_gpu"]


def asked_for(device: str | None) -> str:
    """The device that the argument or the environment names."""
    return device or os.environ.get("QWENLET_DEVICE") or "auto"


def open_backend(device: str | None, threads: int | None) -> Backend:
    """Opens a device. `auto` takes a GPU only if a trial on this machine showed it to be right and faster."""
    device = asked_for(device)
    if device != "auto":
        return open_device(device, threads)
    cpu = open_device("cpu", threads)
    gpu = usable_gpu()
    if not gpu:
        return cpu
    from qwenlet.backends.proof import remembered_or_proved

    if not remembered_or_proved(gpu, cpu.threads).passed:
        return cpu
    try:
        return open_device(gpu, threads)
    except ResourceError as error:  # it was there at the trial
        notice("Running on the CPU. %s", error)
        return cpu


def likely_gpu(root: Path = Path("/")) -> str | None:
    """The kind of GPU that this machine seems to have. Finding it imports no library."""
    windows = Path(os.environ.get("SYSTEMROOT", root))
    if (root / "dev/nvidiactl").exists() or (windows / "System32/nvcuda.dll").exists():
        return "cuda"
    return "mlx" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else None


def usable_gpu() -> str | None:
    """The machine's GPU, if the library for it is installed."""
    gpu = likely_gpu()
    if gpu and (lack := _lack(gpu)):
        _mention(lack)
        return None
    return gpu


def _lack(gpu: str) -> str | None:
    """What the user has to install for this GPU, if anything."""
    if gpu == "mlx":
        return None if find_spec("mlx") else "MLX, and so macOS 14 or later"
    torch = find_spec("torch")
    if not torch and platform.system() == "Windows":  # where the extra would bring a torch for the CPU
        return "a torch with CUDA: run the command for it at pytorch.org/get-started"
    if not torch:
        return "the `gpu` extra"
    with suppress(OSError, ImportError):  # read without importing torch, which takes seconds
        if not runpy.run_path(str(Path(str(torch.origin)).with_name("version.py"))).get("cuda"):
            return f"a torch with CUDA, which this one lacks: {GET_CUDA_TORCH}"
    return None


@cache
def _mention(lack: str) -> None:
    notice("Running on the CPU. This machine's GPU needs %s. --device cpu hides this note.", lack)
