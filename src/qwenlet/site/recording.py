"""A backend that runs nothing. It keeps the ops that the model records, and the weights that they name.

A program becomes a list of numbers: for each op its place in OPS, and then its arguments in the order of its method in
csrc/runtime/program.h. A list is its length and its items, and weights are the number of their buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, cast

from qwenlet.backends.native import PANEL_ROWS, PIECE_VALUES, NativeBackend, _core
from qwenlet.backends.native.recorder import Recorder, Slot, attention_shape
from qwenlet.core.ops import AttentionLayer, DeltaLayer, Program, Traceable
from qwenlet.core.tensors import Bytes, StoredTensor

OPS = ("norm", "linear", "attention", "gated_delta", "experts", "logits", "take_rows", "join_columns")
NO_SLOT = -1
NO_BUFFER = 0


@dataclass(frozen=True, eq=False)
class Matrix:
    """A matrix that stays in its file until it is written."""

    stored: StoredTensor

    def packed_bytes(self, num_rows: int) -> int:
        """The size of this many rows, once they fill whole panels."""
        return -(-num_rows // PANEL_ROWS) * PANEL_ROWS * self.stored.row_bytes

    def packed(self) -> Iterator[Bytes]:
        """Its bytes in the order in which the kernels keep them, a few panels at a time."""
        for first, last in self.stored.pieces(PIECE_VALUES, PANEL_ROWS):
            rows = self.stored.read(first, last)
            memory = _core.Buffer(self.packed_bytes(len(rows)))
            _core.Weights(self.stored.type.code, len(rows), self.stored.shape[1], memory, 0).pack(0, rows)
            yield memory.bytes()


Weights = Matrix | _core.Buffer  # the second is a vector


def size_of(weights: Weights) -> int:
    """In bytes, in the browser's memory as in the site's files."""
    return weights.packed_bytes(weights.stored.num_rows) if isinstance(weights, Matrix) else weights.bytes().size


def content_of(weights: Weights) -> Iterator[Bytes]:
    return weights.packed() if isinstance(weights, Matrix) else iter([weights.bytes()])


@dataclass
class Recording:
    """Stands in for the core's Program while a function of ops runs."""

    ops: list[tuple[str, Sequence[Any]]] = field(default_factory=list)  # each with its arguments
    outputs: list[int] = field(default_factory=list)  # slots

    def __getattr__(self, op: str) -> Any:
        return lambda *arguments: self.ops.append((op, arguments))

    def __call__(self, *_: object, **__: object) -> list[Any]:
        raise NotImplementedError("A recording runs only in a browser.")


class _Recorder(Recorder):
    """Writes out the sizes of a layer, where the core would be given them as one opaque object."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(cast(_core.Program, recording))
        self._ops = recording.ops

    def attention(self, layer: AttentionLayer, q: Slot | None, k: Slot | None, v: Slot | None, rotation: Slot) -> Slot:
        out = self.slot()
        config = layer.config
        sizes = config.num_heads, config.num_kv_heads, config.head_size, config.rotary_size
        shape = *sizes, config.gated, _core.KvType[layer.kv_type], layer.epsilon
        page_offset = layer.index * attention_shape(config, layer.kv_type).layer_bytes
        slots = [slot.number if slot else NO_SLOT for slot in (q, k, v, rotation, out)]
        self._ops.append(("attention", (*shape, page_offset, layer.q_norm, layer.k_norm, *slots, layer.distance_bias)))
        return out

    def gated_delta(self, layer: DeltaLayer, qkv: Slot, z: Slot, alpha: Slot, beta: Slot) -> Slot:
        out = super().gated_delta(layer, qkv, z, alpha, beta)
        config = layer.config
        sizes = config.num_key_heads, config.num_value_heads, config.key_size, config.value_size, config.conv_width
        op, (_, *others) = self._ops.pop()
        self._ops.append((op, (*sizes, layer.epsilon, *others)))
        return out


class RecordingBackend(NativeBackend):
    """Implements as much of Backend as loading takes."""

    def __init__(self, threads: int | None) -> None:
        super().__init__(threads)
        self.families: list[dict[str, Recording]] = []  # in the order in which they were compiled

    def matrices(self, stored: Sequence[StoredTensor]) -> list[Any]:
        return [Matrix(tensor) for tensor in stored]

    def compile_family(self, functions: Mapping[str, Traceable]) -> dict[str, Program]:
        self.families.append({name: _record(traceable) for name, traceable in functions.items()})
        return dict(self.families[-1])


def _record(traceable: Traceable) -> Recording:
    recording = Recording()
    recorder = _Recorder(recording)
    inputs = [recorder.slot() for _ in range(traceable.num_tensors)]
    recording.outputs = [slot.number for slot in traceable.function(recorder, *inputs, *range(traceable.num_indices))]
    return recording


class Numbering:
    """Turns programs into numbers, and gives each of the weights that it meets a buffer's number."""

    def __init__(self, first_buffer: int) -> None:
        self.buffers: dict[Weights, int] = {}
        self._first_buffer = first_buffer

    def program(self, recording: Recording) -> dict[str, list[float]]:
        numbers: list[float] = []
        for op, arguments in recording.ops:
            numbers.append(OPS.index(op))
            for argument in arguments:
                numbers += self.numbers(argument)
        return {"ops": numbers, "outputs": list(recording.outputs)}

    def numbers(self, value: Any) -> list[float]:
        """One argument, as the Reader of csrc/wasm/entry.cpp takes it."""
        match value:
            case None:
                return [NO_BUFFER]
            case Matrix(stored):
                return [stored.type.code, *stored.shape, self.buffer(value)]
            case _core.Buffer():
                return [self.buffer(value)]
            case list() | tuple():
                return [len(value), *(number for item in value for number in self.numbers(item))]
            case Enum():
                return [value.value]
        return [int(value) if isinstance(value, bool) else value]

    def buffer(self, weights: Weights) -> int:
        return self.buffers.setdefault(weights, self._first_buffer + len(self.buffers))
