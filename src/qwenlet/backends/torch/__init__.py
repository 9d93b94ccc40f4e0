"""The backend on PyTorch, for GPUs. Sampling and quantizing stay with the C++ core."""

import platform
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from qwenlet.backends.torch import blocks, graphs, memory
from qwenlet.backends.torch.blocks import Blocks
from qwenlet.backends.torch.delta import ChunkRule
from qwenlet.backends.torch.memory import DeviceMemory
from qwenlet.backends.torch.ops import TorchOps
from qwenlet.backends.torch.table import only_decodes, span_table
from qwenlet.core.batch import Memory, Span
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.errors import ResourceError
from qwenlet.core.ops import Program, Traceable
from qwenlet.core.report import notice
from qwenlet.core.system import available_memory, memory_capacity
from qwenlet.core.tensors import Bytes, Floats, StoredTensor

WORKING_BYTES = 400 * 10**6  # decoded pieces of weights, and the allocator's slack


@contextmanager
def _memory_errors() -> Iterator[None]:
    """Turns a device's failure to allocate into MemoryError. Only CUDA has a class for it."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "can't allocate" in str(error):
            raise MemoryError from None
        raise


def require_triton_driver() -> None:
    """Has Triton build its link to the driver now, which it would otherwise do in the middle of a request."""
    from triton.runtime import driver

    try:
        _ = driver.active
    except (RuntimeError, OSError, AssertionError, subprocess.CalledProcessError) as error:
        raise ResourceError(
            "Triton could not start. It needs NVIDIA's driver, a C compiler and Python's headers: on Debian or "
            "Ubuntu, run `sudo apt install gcc python3-dev`, or name a compiler in CC. "
            f"It said: {' '.join(str(error).split()):.120}"
        ) from error


class TorchBackend:
    """Implements Backend on a torch device."""

    layout = "torch"

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads
        self.is_gpu = device.type != "cpu"
        self.description = f"PyTorch on {device.type}"
        self.kernel_seconds = 0.0
        self.has_triton = False
        self.product = blocks.product
        self.chunk_rule: ChunkRule | None = None
        self._quantized = False  # that rule works in 16 bits, which only quantized weights excuse
        self._running = threading.Lock()  # models that share the backend take turns
        torch.set_num_threads(threads)
        if device.type == "cuda" and find_spec("triton"):
            require_triton_driver()
            self.use_triton()
            with suppress(ImportError):
                from fla.ops.gated_delta_rule import chunk_gated_delta_rule

                self.chunk_rule = chunk_gated_delta_rule
        elif device.type == "cuda":
            package = "triton-windows" if platform.system() == "Windows" else "triton"
            notice("Products run as plain PyTorch, which is much slower than Triton. Run: pip install %s", package)

    def use_triton(self) -> None:
        """Runs products, and a decode step's attention and DeltaNet, as Triton kernels."""
        from qwenlet.backends.torch.kernels import products

        self.has_triton = True
        self.product = products.product
        self.description = f"Triton on {self.device.type}"

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            free = torch.cuda.mem_get_info(self.device)[0] + unused
        elif self.device.type == "mps":
            free = min(memory_capacity(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
        else:
            free = available_memory()
        return max(free - WORKING_BYTES, 0)

    def _uploaded(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(self.device)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return self._uploaded(np.array(values, np.int64))

    def as_head(self, stored: StoredTensor) -> StoredTensor:
        return stored

    def matrix_bytes(self, stored: StoredTensor) -> int:
        return stored.size_bytes

    def matrices(self, stored: Sequence[StoredTensor]) -> list[Blocks]:
        self._quantized |= any(tensor.type.block_values > 1 for tensor in stored)
        matrices = [self.empty_matrix(tensor, tensor.num_rows) for tensor in stored]
        for matrix, tensor in zip(matrices, stored):
            for first, last in tensor.pieces(blocks.PIECE_VALUES):
                matrix.data[first:last] = torch.from_numpy(np.array(tensor.read(first, last)))
        return matrices

    def empty_matrix(self, like: StoredTensor, num_rows: int) -> Blocks:
        return Blocks(like.type, self.allocate(num_rows * like.row_bytes).data.view(num_rows, -1), like.shape[1])

    def copy_rows(self, to: Blocks, places: Sequence[int], source: Blocks, rows: Sequence[int]) -> None:
        to.data[self._indices(places)] = source.data[self._indices(rows)]

    def vector(self, values: Floats) -> Tensor:
        return self._uploaded(values)

    def embed(self, table: Blocks | StoredTensor, tokens: Sequence[int]) -> Floats:
        if isinstance(table, StoredTensor):
            return table.take(np.array(tokens)).floats()
        return blocks.decode(table.type, table.data[self._indices(tokens)]).cpu().numpy()

    def compile(self, function: Callable[..., Sequence[Tensor]], num_tensors: int, num_indices: int) -> Program:
        replayed = graphs.Graphs(self.device) if self.device.type == "cuda" and self.has_triton else None

        def run(spans: Sequence[Span], tensors: Sequence[Floats], indices: Sequence[Sequence[int]]) -> list[Floats]:
            def step(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
                rule = self.chunk_rule if self._quantized else None
                ops = TorchOps(spans, self.product, rule, inputs[-1] if self.has_triton else None)
                return function(ops, *inputs[: num_tensors + num_indices])

            start = time.perf_counter()
            arrays: list[np.ndarray] = [np.array(x, order="C") for x in tensors]
            arrays += [np.array(x, np.int64) for x in indices]
            if self.has_triton:
                arrays.append(span_table(spans))
            with self._running, _memory_errors(), torch.no_grad():
                if replayed and only_decodes(spans) and len(arrays[0]) <= graphs.MAX_TOKENS:
                    outputs = replayed.run(step, arrays)
                else:
                    outputs = step([torch.from_numpy(array).to(self.device) for array in arrays])
                results = [output.cpu().numpy() for output in outputs]
            self.kernel_seconds += time.perf_counter() - start
            return results

        return run

    def compile_family(self, functions: Mapping[str, Traceable]) -> dict[str, Program]:
        return {name: self.compile(*traceable) for name, traceable in functions.items()}

    def allocate(self, size_bytes: int) -> DeviceMemory:
        with _memory_errors():
            return DeviceMemory(torch.zeros(size_bytes, dtype=torch.uint8, device=self.device))

    def fill(self, to: Memory, source: Memory | Bytes) -> None:
        assert isinstance(to, DeviceMemory)
        to.data.copy_(source.data if isinstance(source, DeviceMemory) else torch.from_numpy(source))

    def attention_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        return memory.size_of(memory.page_layout(config, kv_type))

    def mirror_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        return 0

    def delta_bytes(self, config: DeltaConfig) -> int:
        return memory.size_of(memory.state_layout(config))

    def measure_limits(self) -> tuple[float, float]:
        """Times a sum over 512 MiB, and a square product in 16 bits, or on a CPU in 32."""
        side = 4096 if self.is_gpu else 1024
        square = torch.ones(side, side, dtype=torch.float16 if self.is_gpu else torch.float32, device=self.device)
        data = self.allocate(512 << 20).data.view(torch.float32)
        bandwidth = data.nbytes / _best_seconds(data.sum)
        multiply_adds = side**3 / _best_seconds(lambda: (square @ square)[0, 0])
        return bandwidth, multiply_adds


def _best_seconds(work: Callable[[], Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        work().item()
        times.append(time.perf_counter() - start)
    return min(times)
