"""The CPU backend, on the C++ core."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from qwenlet.backends.native import _core
from qwenlet.backends.native.instruction_sets import choose_instruction_set
from qwenlet.backends.native.recorder import Recorder, Slot, attention_shape, delta_shape
from qwenlet.core.batch import MAX_DRAFTS, PAGE_TOKENS, Memory, Span
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.ops import Program, Traceable
from qwenlet.core.system import available_memory, default_threads
from qwenlet.core.tensors import Q8_0, Bytes, Floats, StoredTensor, TensorType

assert (_core.PAGE_TOKENS, _core.MAX_DRAFTS) == (PAGE_TOKENS, MAX_DRAFTS)

PANEL_ROWS = _core.PANEL_ROWS
MAX_THREADS = 512
PIECE_VALUES = 1 << 20  # read and repacked at a time: it stays in L2, and the file is never resident
TASK_PIECES = 16  # given to a loading thread at once
Q8_0_SPLIT = TensorType("Q8_0_SPLIT", _core.Q8_0_SPLIT, 256, 272)  # Q8_0's rows, packed with their high bits apart


def _packed_bytes(tensor: StoredTensor) -> int:
    """A matrix's size once its rows fill whole panels."""
    num_panels = -(-tensor.num_rows // PANEL_ROWS)
    return num_panels * PANEL_ROWS * tensor.row_bytes


@dataclass(frozen=True)
class _Packing:
    """Some ranges of rows, to be read from a file and packed into a matrix."""

    matrix: _core.Weights
    tensor: StoredTensor
    pieces: list[tuple[int, int]]

    def run(self) -> None:
        for first, last in self.pieces:
            self.matrix.pack(first, self.tensor.read(first, last))


def _described(span: Span) -> tuple[Sequence[Memory], Memory | None, int, int, int, int, bool]:
    """A span as the core takes it."""
    state = span.state
    return (
        state.pages,
        state.recurrent,
        state.length,
        len(span.tokens),
        span.num_drafts,
        state.num_pending,
        span.prefill,
    )


class NativeBackend:
    """Implements Backend. QWENLET_KERNELS names an instruction set to use in place of the best one."""

    layout = "native"
    is_gpu = False

    def __init__(self, threads: int | None = None, instruction_set: str | None = None) -> None:
        self.instruction_set = choose_instruction_set(instruction_set)
        self.threads = default_threads() if threads is None else threads
        if not (isinstance(self.threads, int) and 1 <= self.threads <= MAX_THREADS):
            raise RequestError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}.")
        try:
            self._device = _core.Device(self.instruction_set, self.threads)
        except RuntimeError as error:
            raise ResourceError(f"Cannot start {self.threads} threads ({error}). Lower --threads.") from error
        self.description = self.instruction_set
        self.kernel_seconds = 0.0

    def free_bytes(self) -> int:
        return available_memory()

    def matrices(self, stored: Sequence[StoredTensor]) -> list[_core.Weights]:
        """Loads matrices into one buffer, in order, so that a step streams through it from end to end."""
        memory = _core.Buffer(sum(map(_packed_bytes, stored)))
        offset = 0
        matrices = []
        tasks = []
        for tensor in stored:
            matrix = _core.Weights(tensor.type.code, tensor.shape[0], tensor.shape[1], memory, offset)
            matrices.append(matrix)
            offset += _packed_bytes(tensor)
            pieces = list(tensor.pieces(PIECE_VALUES, PANEL_ROWS))
            for first in range(0, len(pieces), TASK_PIECES):
                tasks.append(_Packing(matrix, tensor, pieces[first : first + TASK_PIECES]))
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(_Packing.run, tasks))  # which raises what any task raised
        return matrices

    def as_head(self, stored: StoredTensor) -> StoredTensor:
        if stored.type == Q8_0 and stored.shape[1] % Q8_0_SPLIT.block_values == 0:
            return replace(stored, type=Q8_0_SPLIT)
        return stored

    def matrix_bytes(self, stored: StoredTensor) -> int:
        return stored.size_bytes

    def empty_matrix(self, like: StoredTensor, num_rows: int) -> _core.Weights:
        memory = _core.Buffer((num_rows + PANEL_ROWS) * like.row_bytes)
        return _core.Weights(like.type.code, num_rows, like.shape[1], memory, 0)

    def copy_rows(self, to: _core.Weights, places: Sequence[int], source: _core.Weights, rows: Sequence[int]) -> None:
        to.copy_rows(places, source, rows)

    def vector(self, values: Floats) -> _core.Buffer:
        buffer = _core.Buffer(4 * values.size)
        buffer.bytes().view(np.float32)[:] = values.reshape(-1)
        return buffer

    def embed(self, table: _core.Weights | StoredTensor, tokens: Sequence[int]) -> Floats:
        if isinstance(table, StoredTensor):  # it stays on disk, but for these rows
            rows = np.concatenate([table.read(token, token + 1) for token in tokens])
            table = self.empty_matrix(table, len(rows))
            table.pack(0, rows)
            tokens = range(len(rows))
        out = np.empty((len(tokens), table.cols), np.float32)
        self._device.decode(table, tokens, out)
        return out

    def compile(self, function: Callable[..., Sequence[Slot]], num_tensors: int, num_indices: int) -> Program:
        return self._record(_core.Program(self._device), function, num_tensors, num_indices)

    def compile_family(self, functions: Mapping[str, Traceable]) -> dict[str, Program]:
        first = _core.Program(self._device)
        return {name: self._record(first.sibling(), *traceable) for name, traceable in functions.items()}

    def _record(
        self, program: _core.Program, function: Callable[..., Sequence[Slot]], num_tensors: int, num_indices: int
    ) -> Program:
        """Runs the function once, so that its ops are appended to the program."""
        recorder = Recorder(program)
        inputs = [recorder.slot() for _ in range(num_tensors)]
        outputs = [slot.number for slot in function(recorder, *inputs, *range(num_indices))]

        def run(spans: Sequence[Span], tensors: Sequence[Floats], indices: Sequence[Sequence[int]]) -> list[Floats]:
            described = [_described(span) for span in spans]
            start = time.perf_counter()
            results = program.run(tensors, indices, described, outputs)
            self.kernel_seconds += time.perf_counter() - start
            return results

        return run

    def allocate(self, size_bytes: int) -> _core.Buffer:
        return _core.Buffer(size_bytes)

    def fill(self, to: Memory, source: Memory | Bytes) -> None:
        if isinstance(source, np.ndarray):
            to.bytes()[:] = source  # numpy skips a copy onto itself
        else:
            self._device.copy(to, source)

    def attention_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        return attention_shape(config, kv_type).layer_bytes

    def mirror_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        return 0

    def delta_bytes(self, config: DeltaConfig) -> int:
        return delta_shape(config).layer_bytes

    def measure_limits(self) -> tuple[float, float]:
        """The best rates seen in a few tries: bytes read from memory, and 8-bit multiply-adds, per second."""
        size_bytes = 512 << 20  # well past any cache
        memory = _core.Buffer(size_bytes)
        memory.bytes()[:] = 1
        bandwidth = 0.0
        arithmetic = 0.0
        for _ in range(8):
            start = time.perf_counter()
            self._device.read_memory(memory)
            middle = time.perf_counter()
            count = self._device.multiply_flat_out(256 * self.threads)
            bandwidth = max(bandwidth, size_bytes / (middle - start))
            arithmetic = max(arithmetic, count / (time.perf_counter() - middle))
        return bandwidth, arithmetic
