"""The backend on PyTorch, for GPUs. Sampling and encoding stay with the C++ core."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from qwenlet.backends.native import NativeBackend
from qwenlet.backends.torch import blocks, graphs, memory
from qwenlet.backends.torch.blocks import Blocks
from qwenlet.backends.torch.delta import ChunkRule
from qwenlet.backends.torch.memory import DeviceMemory
from qwenlet.backends.torch.ops import TorchOps
from qwenlet.backends.torch.table import only_generates, span_table
from qwenlet.core.batch import Memory, Span
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.ops import Program
from qwenlet.core.report import notice
from qwenlet.core.system import available_memory
from qwenlet.core.tensors import Bytes, Floats, StoredTensor

WORKING_BYTES = 400 * 10**6  # decoded pieces of weights, and the allocator's slack


@contextmanager
def _memory_errors() -> Iterator[None]:
    """Only CUDA has a class for them."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "can't allocate" in str(error):
            raise MemoryError from None
        raise


class TorchBackend:
    """Implements Backend."""

    layout = "torch"

    def __init__(self, device: torch.device, host: NativeBackend) -> None:
        self.device, self.threads, self.kernel_seconds = device, host.threads, 0.0
        self.is_gpu = device.type != "cpu"
        self._host = host
        self.has_triton = False
        self.product, self.description = blocks.product, f"PyTorch on {device.type}"
        self.chunk_rule: ChunkRule | None = None
        self._quantized = False  # that rule works in 16 bits, which only quantized weights excuse
        torch.set_num_threads(host.threads)
        if device.type == "cuda" and find_spec("triton"):
            self.use_triton()
            with suppress(ImportError):
                from fla.ops.gated_delta_rule import chunk_gated_delta_rule

                self.chunk_rule = chunk_gated_delta_rule
        elif device.type == "cuda":
            notice("Triton is not installed, so products run as plain PyTorch, which is much slower.")

    def use_triton(self) -> None:
        from qwenlet.backends.torch.kernels import products

        self.product, self.description, self.has_triton = products.product, f"Triton on {self.device.type}", True

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            free = (
                torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            )
        elif self.device.type == "mps":
            free = min(available_memory(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
        else:
            free = available_memory()
        return max(free - WORKING_BYTES, 0)

    def _uploaded(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(self.device)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return self._uploaded(np.array(values, np.int64))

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
            arrays += [span_table(spans)] if self.has_triton else []
            with _memory_errors(), torch.no_grad():
                if replayed and only_generates(spans) and len(arrays[0]) <= graphs.MAX_TOKENS:
                    outputs = replayed.run(step, arrays)
                else:
                    outputs = step([torch.from_numpy(array).to(self.device) for array in arrays])
                results = [output.cpu().numpy() for output in outputs]
            self.kernel_seconds += time.perf_counter() - start
            return results

        return run

    def compile_family(
        self, functions: Mapping[str, tuple[Callable[..., Sequence[Tensor]], int]]
    ) -> dict[str, Program]:
        return {name: self.compile(function, count, 0) for name, (function, count) in functions.items()}

    def allocate(self, size_bytes: int) -> DeviceMemory:
        with _memory_errors():
            return DeviceMemory(torch.zeros(size_bytes, dtype=torch.uint8, device=self.device))

    def fill(self, to: Memory, source: Memory | Bytes) -> None:
        assert isinstance(to, DeviceMemory)
        to.data.copy_(source.data if isinstance(source, DeviceMemory) else torch.from_numpy(source))

    def attention_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        return memory.size_of(memory.page_layout(config, kv_type))

    def delta_bytes(self, config: DeltaConfig) -> int:
        return memory.size_of(memory.state_layout(config))

    def measure_limits(self) -> tuple[float, float]:
        """Its multiply-adds are in 16 bits, or on a CPU in 32."""
        side = 1024 if self.device.type == "cpu" else 4096
        square = torch.ones(side, side, dtype=torch.float32 if side == 1024 else torch.float16, device=self.device)
        data = self.allocate(512 << 20).data.view(torch.float32)

        def seconds(work: Callable[[], Tensor]) -> float:
            start = time.perf_counter()
            work().item()
            return time.perf_counter() - start

        reading, multiplying = (min(map(seconds, [work] * 8)) for work in (data.sum, lambda: (square @ square)[0, 0]))
        return data.nbytes / reading, side**3 / multiplying
