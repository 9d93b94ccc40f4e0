"""The backend on MLX, for Apple's GPU. MLX's CPU build runs the same code, for tests."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import mlx.core as mx
import numpy as np

from qwenlet.backends.mlx.attention import Mirrors, page_layout
from qwenlet.backends.mlx.delta import state_layout
from qwenlet.backends.mlx.matrices import Affine, DeviceMatrix, bytes_on_device, upload, zeros_like
from qwenlet.backends.mlx.memory import ArrayMemory, size_of
from qwenlet.backends.mlx.ops import MlxOps
from qwenlet.core.batch import Memory, Span
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.ops import Program, Traceable
from qwenlet.core.system import available_memory
from qwenlet.core.tensors import Bytes, Floats, StoredTensor

WORKING_BYTES = 400 * 10**6  # a step's activations, and the freed buffers that MLX keeps for the next
KEPT_BUFFER_BYTES = 256 << 20

_this_thread = threading.local()


class _StreamRelease:
    """Destroys a thread's streams when that thread ends, while Python still runs on it.

    MLX gives every thread streams of its own, and a thread cannot compute again once they are cleared.
    """

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()

    def __del__(self) -> None:
        if not sys.is_finalizing() and threading.get_ident() == self._thread_id:
            mx.clear_streams()


class MlxBackend:
    """Implements Backend. Every method computes what it has begun, because MLX ties a pending array to its thread."""

    layout = "mlx"

    def __init__(self, on_gpu: bool, threads: int) -> None:
        self.is_gpu = on_gpu
        self.threads = threads
        self.description = f"MLX on {'Metal' if on_gpu else 'cpu'}"
        self.kernel_seconds = 0.0
        self.product_type = mx.float16 if on_gpu else mx.float32
        self._device = mx.Device(mx.gpu if on_gpu else mx.cpu)
        self._mirrors = Mirrors()
        self._lock = threading.Lock()
        if on_gpu:
            mx.set_cache_limit(KEPT_BUFFER_BYTES)
            mx.set_wired_limit(_working_set_bytes())  # or macOS may page the weights out between two steps

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        if not hasattr(_this_thread, "streams"):
            _this_thread.streams = _StreamRelease()
        try:
            with self._lock, mx.stream(self._device):
                yield
        except RuntimeError as error:
            if any(word in str(error).lower() for word in ("malloc", "insufficient memory", "outofmemory")):
                raise MemoryError from None
            raise

    def free_bytes(self) -> int:
        free = available_memory()
        if self.is_gpu:  # macOS lets the GPU use only a share of the memory, and compresses other programs for it
            free = _working_set_bytes() - mx.get_active_memory()
        return max(free - WORKING_BYTES, 0)

    def as_head(self, stored: StoredTensor) -> StoredTensor:
        return stored

    def matrix_bytes(self, stored: StoredTensor) -> int:
        return bytes_on_device(stored, self.product_type)

    def matrices(self, stored: Sequence[StoredTensor]) -> list[DeviceMatrix]:
        matrices = []
        for tensor in stored:
            with self._on_device():
                matrices.append(upload(tensor, self.product_type))
                mx.eval(matrices[-1].arrays)
        return matrices

    def empty_matrix(self, like: StoredTensor, num_rows: int) -> DeviceMatrix:
        with self._on_device():
            matrix = zeros_like(like, num_rows, self.product_type)
            mx.eval(matrix.arrays)
        return matrix

    def copy_rows(self, to: DeviceMatrix, places: Sequence[int], source: DeviceMatrix, rows: Sequence[int]) -> None:
        if isinstance(to, Affine) and isinstance(source, Affine):
            to.factor = source.factor
        with self._on_device():
            for target, array in zip(to.arrays, source.arrays):
                target[_indices(places)] = array[_indices(rows)]
            mx.eval(to.arrays)

    def vector(self, values: Floats) -> mx.array:
        return mx.array(np.ascontiguousarray(values))

    def embed(self, table: DeviceMatrix | StoredTensor, tokens: Sequence[int]) -> Floats:
        if isinstance(table, StoredTensor):
            return table.take(np.array(tokens)).floats()
        return table.rows(tokens)

    def compile(self, function: Callable[..., Sequence[mx.array]], num_tensors: int, num_indices: int) -> Program:
        def run(spans: Sequence[Span], tensors: Sequence[Floats], indices: Sequence[Sequence[int]]) -> list[Floats]:
            start = time.perf_counter()
            with self._on_device():
                ops = MlxOps(spans, self._mirrors)
                outputs = function(ops, *map(mx.array, tensors), *map(_indices, indices))
                mx.eval(outputs, ops.changed)  # the step's one wait for the device
                results = [np.array(output) for output in outputs]
            self.kernel_seconds += time.perf_counter() - start
            return results

        return run

    def compile_family(self, functions: Mapping[str, Traceable]) -> dict[str, Program]:
        return {name: self.compile(*traceable) for name, traceable in functions.items()}

    def allocate(self, size_bytes: int) -> ArrayMemory:
        return ArrayMemory(size_bytes, self._lock)

    def fill(self, to: Memory, source: Memory | Bytes) -> None:
        assert isinstance(to, ArrayMemory) and isinstance(source, ArrayMemory | np.ndarray)
        with self._on_device():
            to.fill(source)

    def attention_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        return size_of(page_layout(config, kv_type))

    def mirror_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        return size_of(page_layout(config, "f16" if kv_type == "q8" else kv_type))

    def delta_bytes(self, config: DeltaConfig) -> int:
        return size_of(state_layout(config))

    def measure_limits(self) -> tuple[float, float]:
        """Times a sum over 512 MiB, and a square product in the type of the quantized ones."""
        side = 4096 if self.is_gpu else 512
        with self._on_device():
            square = mx.ones((side, side), self.product_type)
            data = mx.ones(128 << 20) + 1  # `ones` alone may be one value, repeated
            mx.eval(square, data)
            return data.nbytes / _best_seconds(data.sum), side**3 / _best_seconds(lambda: square @ square)


def _working_set_bytes() -> int:
    return int(mx.device_info()["max_recommended_working_set_size"])


def _indices(values: Sequence[int]) -> mx.array:
    return mx.array(np.array(values, np.int32))


def _best_seconds(work: Callable[[], mx.array]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        mx.eval(work())
        times.append(time.perf_counter() - start)
    return min(times)
