"""Chooses the backend for `--device`."""

from typing import TYPE_CHECKING

from qwenlet.core.errors import ResourceError, require_extra

if TYPE_CHECKING:
    import torch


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
