"""Weight matrices on the device, and their products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from qwenlet.backends.mlx.blocks import BITS, GROUP, pack, to_groups
from qwenlet.core.tensors import Floats, StoredTensor, TensorType, to_floats

PIECE_VALUES = 1 << 23  # converted at once
FLOATS = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}


@dataclass(eq=False)
class Dense:
    """A matrix of floats, in its stored precision. Its products are in F32."""

    values: mx.array
    type: TensorType

    @property
    def arrays(self) -> list[mx.array]:
        """What it is stored in, each with a row for each of its rows."""
        return [self.values]

    def product(self, x: mx.array, picked: mx.array | None = None, num_stacked: int = 1) -> mx.array:
        """x matrix'. With `picked`, the matrix is a stack, from which each row of x takes those matrices."""
        if picked is None:
            return x @ self.values.T
        stack = self.values.reshape(num_stacked, -1, self.values.shape[1])
        return mx.gather_mm(x, stack.swapaxes(1, 2), rhs_indices=picked)

    def rows(self, indices: Sequence[int]) -> Floats:
        """Some rows as floats, read on the host so that nothing waits for the device."""
        stored = np.frombuffer(memoryview(self.values), np.uint8)  # type: ignore[arg-type]
        return to_floats(stored.reshape(len(self.values), -1)[list(indices)], self.type)


@dataclass(eq=False)
class Affine:
    """A quantized matrix: `factor * (scale * level + bias)`.

    Its products run in the type of its scales, which is F16 on a GPU. They cannot overflow, because the factor keeps
    every weight within 1, and each row of x is scaled to lie within 1 too.
    """

    packed: mx.array
    scales: mx.array
    biases: mx.array
    bits: int
    factor: float

    @property
    def arrays(self) -> list[mx.array]:
        return [self.packed, self.scales, self.biases]

    def product(self, x: mx.array, picked: mx.array | None = None, num_stacked: int = 1) -> mx.array:
        largest = mx.maximum(mx.abs(x).max(-1, keepdims=True), 1e-30)
        small = (x / largest).astype(self.scales.dtype)
        if picked is None:
            out = mx.quantized_matmul(small, self.packed, self.scales, self.biases, group_size=GROUP, bits=self.bits)
        else:
            packed, scales, biases = (array.reshape(num_stacked, -1, array.shape[1]) for array in self.arrays)
            out = mx.gather_qmm(small, packed, scales, biases, rhs_indices=picked, group_size=GROUP, bits=self.bits)
        return out * (largest * self.factor)

    def rows(self, indices: Sequence[int]) -> Floats:
        packed, scales, biases = (np.asarray(array)[list(indices)] for array in self.arrays)
        bits = np.unpackbits(packed.view(np.uint8), bitorder="little").reshape(-1, self.bits)
        levels = np.packbits(bits, axis=1, bitorder="little").reshape(*scales.shape, GROUP)
        values = levels * scales[..., None].astype(np.float32) + biases[..., None]
        scaled: Floats = values.reshape(len(indices), -1) * np.float32(self.factor)
        return scaled


DeviceMatrix = Dense | Affine


def upload(tensor: StoredTensor, dtype: mx.Dtype) -> DeviceMatrix:
    """Reads a matrix a piece at a time. `dtype` is for the scales of a quantized one."""
    pieces = (mx.array(tensor.read(first, last)) for first, last in tensor.pieces(PIECE_VALUES))
    if tensor.type.name in FLOATS:
        return Dense(mx.concatenate(list(pieces)).view(FLOATS[tensor.type.name]), tensor.type)
    bits = BITS[tensor.type.name]
    converted = []
    for rows in pieces:
        groups = to_groups(tensor.type, rows)
        count = len(rows)
        converted.append((pack(groups.levels, bits, count), *(part.reshape(count, -1) for part in groups[1:])))
        mx.eval(converted[-1])
    packed, scales, biases = (mx.concatenate(list(parts)) for parts in zip(*converted))
    largest = float(mx.maximum(mx.abs(biases), mx.abs(biases + scales * (2**bits - 1))).max())
    factor = math.ldexp(1, math.frexp(largest)[1])  # a power of two, which changes no digit
    return Affine(packed, (scales / factor).astype(dtype), (biases / factor).astype(dtype), bits, factor)


def zeros_like(tensor: StoredTensor, num_rows: int, dtype: mx.Dtype) -> DeviceMatrix:
    """A matrix of zeros with the tensor's type and width."""
    cols = tensor.shape[1]
    if tensor.type.name in FLOATS:
        return Dense(mx.zeros((num_rows, cols), FLOATS[tensor.type.name]), tensor.type)
    bits = BITS[tensor.type.name]
    scales, biases = (mx.zeros((num_rows, cols // GROUP), dtype) for _ in range(2))
    return Affine(mx.zeros((num_rows, cols * bits // 32), mx.uint32), scales, biases, bits, 1.0)


def bytes_on_device(tensor: StoredTensor, dtype: mx.Dtype) -> int:
    """The size of what `upload` makes."""
    if tensor.type.name in FLOATS:
        return tensor.size_bytes
    return math.prod(tensor.shape) // GROUP * (GROUP * BITS[tensor.type.name] // 8 + 2 * dtype.size)
