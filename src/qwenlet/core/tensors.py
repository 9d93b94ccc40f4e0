"""Tensors that are still in their files, read some rows at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int32]

LARGEST_F16 = 65504


@dataclass(frozen=True)
class TensorType:
    """How values are stored: in blocks of so many values and bytes."""

    name: str
    code: int  # GGUF's
    block_values: int
    block_bytes: int

    @property
    def bits(self) -> float:
        """For each value, with its share of the scales."""
        return 8 * self.block_bytes / self.block_values


F32 = TensorType("F32", 0, 1, 4)
F16 = TensorType("F16", 1, 1, 2)
BF16 = TensorType("BF16", 30, 1, 2)
Q4_0 = TensorType("Q4_0", 2, 32, 18)
Q4_1 = TensorType("Q4_1", 3, 32, 20)
Q5_0 = TensorType("Q5_0", 6, 32, 22)
Q5_1 = TensorType("Q5_1", 7, 32, 24)
Q8_0 = TensorType("Q8_0", 8, 32, 34)
Q2_K = TensorType("Q2_K", 10, 256, 84)
Q3_K = TensorType("Q3_K", 11, 256, 110)
Q4_K = TensorType("Q4_K", 12, 256, 144)
Q5_K = TensorType("Q5_K", 13, 256, 176)
Q6_K = TensorType("Q6_K", 14, 256, 210)
IQ4_NL = TensorType("IQ4_NL", 20, 32, 18)
IQ4_XS = TensorType("IQ4_XS", 23, 256, 136)
# Those that have kernels.
TUNED_TYPES = (F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS)
Q12 = TensorType("Q12", 1012, 128, 194)  # the native core's own, which no file has: see csrc/quant/q12.h

Quantize = Callable[[TensorType, Floats], Bytes]  # rows of floats to rows of blocks


def to_floats(rows: Bytes, type_: TensorType) -> Floats:
    """Decodes rows of any GGUF type."""
    if type_ == BF16:
        return (rows.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if type_ in (F32, F16):
        return rows.view("<f4" if type_ == F32 else "<f2").astype(np.float32, copy=False)
    import gguf

    return gguf.dequantize(rows, gguf.GGMLQuantizationType(type_.code)).astype(np.float32, copy=False)


def from_floats(values: Floats, type_: TensorType) -> Bytes:
    """Encodes rows in a type without blocks. It rounds to the nearest, and a tie to the even one."""
    values = np.ascontiguousarray(values, np.float32)
    if type_ == BF16:
        bits = values.view(np.uint32)
        is_odd = (bits >> 16) & 1
        rounded = (bits + 0x7FFF + is_odd) >> 16
        return rounded.astype("<u2").view(np.uint8)
    if type_ == F32:
        return values.view(np.uint8)
    return values.clip(-LARGEST_F16, LARGEST_F16).astype("<f2").view(np.uint8)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor whose bytes are read only when they are wanted. Rows run along the last axis."""

    type: TensorType
    shape: tuple[int, ...]
    read: Callable[[int, int], Bytes]  # rows [first, last) as [rows, row_bytes]; safe from many threads

    @staticmethod
    def of(values: Floats) -> "StoredTensor":
        """Wraps values that are in memory already."""
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        return StoredTensor(F32, values.shape, lambda first, last: rows[first:last].view(np.uint8))

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_values * self.type.block_bytes

    @property
    def row_bytes(self) -> int:
        return self.size_bytes // self.num_rows

    def floats(self) -> Floats:
        """Reads and decodes all of it."""
        return to_floats(self.read(0, self.num_rows), self.type).reshape(self.shape)

    def pieces(self, num_values: int, multiple: int = 1) -> Iterator[tuple[int, int]]:
        """Ranges of rows that hold about this many values each, and begin at multiples of `multiple`."""
        num_rows = num_values // self.shape[-1]
        step = max(1, num_rows // multiple) * multiple
        return ((first, min(first + step, self.num_rows)) for first in range(0, self.num_rows, step))

    def take(self, order: NDArray[np.integer]) -> "StoredTensor":
        """The rows in this order. Consecutive ones are read together."""

        def read(first: int, last: int) -> Bytes:
            rows = order[first:last]
            run_starts = np.flatnonzero(np.diff(rows) != 1) + 1
            runs = np.split(rows, run_starts)
            return np.concatenate([self.read(int(run[0]), int(run[-1]) + 1) for run in runs])

        return StoredTensor(self.type, (len(order), self.shape[-1]), read)

    @staticmethod
    def stacked(parts: "Sequence[StoredTensor]") -> "StoredTensor":
        """Matrices of one type and shape, one above the other."""
        size, width = parts[0].shape

        def read(first: int, last: int) -> Bytes:
            pieces = []
            for start in range(first // size * size, last, size):
                part = parts[start // size]
                pieces.append(part.read(max(first - start, 0), min(last - start, size)))
            return np.concatenate(pieces)

        return StoredTensor(parts[0].type, (len(parts) * size, width), read)

    def mapped(self, type_: TensorType, change: Callable[[Bytes], Bytes]) -> "StoredTensor":
        """The same tensor, whose rows are changed to another type as they are read."""
        return replace(self, type=type_, read=lambda first, last: change(self.read(first, last)))

    def quantized(self, type_: TensorType, quantize: Quantize) -> "StoredTensor":
        """The same tensor, whose rows are quantized as they are read."""
        return self.mapped(type_, lambda rows: quantize(type_, to_floats(rows, self.type)))
