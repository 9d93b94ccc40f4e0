"""Opens the backend for a device that is named."""

from typing import TYPE_CHECKING

from qwenlet.backends.native import NativeBackend
from qwenlet.core.errors import RequestError, ResourceError, require_extra
from qwenlet.core.ops import Backend

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda", "mlx", "mps", "mlx-cpu", "torch-cpu")
GET_CUDA_TORCH = "run `pip uninstall torch`, and then the command for CUDA at pytorch.org/get-started"


def open_device(device: str, threads: int | None) -> Backend:
    """Returns the backend for any device but `auto`."""
    if device not in DEVICES:
        raise RequestError(f"The device must be one of {', '.join(DEVICES)}, not {device!r}.")
    host = NativeBackend(threads)
    if device == "cpu":
        return host
    if device.startswith("mlx"):
        return _open_mlx(device, host.threads)
    found = torch_device(device)
    from qwenlet.backends.torch import TorchBackend

    return TorchBackend(found, host.threads)


def torch_device(kind: str) -> "torch.device":
    """Returns PyTorch's device, or says why there is none."""
    require_extra("gpu", f"--device {kind}", "torch")
    import torch

    if kind == "cuda" and not torch.cuda.is_available():
        built = torch.version.cuda or torch.version.hip
        fix = "Check the driver with nvidia-smi" if built else f"This build of torch has no CUDA: {GET_CUDA_TORCH}"
        raise ResourceError(f"There is no CUDA device. {fix}. Or use --device cpu.")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise ResourceError("There is no MPS device, which needs an Apple GPU and macOS 14. Use --device cpu.")
    return torch.device(kind.removeprefix("torch-"))


def _open_mlx(device: str, threads: int) -> Backend:
    try:
        import mlx.core as mx
    except ImportError as error:
        raise ResourceError(
            f"--device {device} needs MLX ({error}). It comes with qwenlet on Apple silicon with macOS 14 or later; "
            'on Linux, pip install "mlx[cpu]" gives --device mlx-cpu.'
        ) from error
    if device == "mlx" and not mx.metal.is_available():
        raise ResourceError("There is no Apple GPU for MLX. Use --device cpu.")
    from qwenlet.backends.mlx import MlxBackend

    return MlxBackend(device == "mlx", threads)
