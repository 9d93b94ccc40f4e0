"""A page or a recurrent state as MLX arrays."""

import itertools
import math
import threading
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from qwenlet.core.tensors import Bytes

Layout = Sequence[tuple[mx.Dtype, tuple[int, ...]]]  # the parts of one layer's share

_serials = itertools.count()


def size_of(layout: Layout) -> int:
    return sum(dtype.size * math.prod(shape) for dtype, shape in layout)


class ArrayMemory:
    """Implements Memory. A layer's arrays are made at its first use, since only the layer knows their shapes."""

    def __init__(self, size_bytes: int, lock: threading.Lock) -> None:
        """`lock` is held while a program runs, during which arrays may not have been computed yet."""
        self.serial = next(_serials)  # it changes whenever the contents are replaced
        self._size_bytes = size_bytes
        self._lock = lock
        self._loaded: Bytes | None = None  # for the layers that have no arrays yet; None is zeros
        self._layers: dict[int, list[mx.array]] = {}  # by their offset in bytes

    def layer(self, layout: Layout, index: int) -> list[mx.array]:
        """The arrays of a layer. Assigning to the list, or into an array, changes this memory."""
        offset = index * size_of(layout)
        if offset not in self._layers:
            self._layers[offset] = self._initial(layout, offset)
            if len(self._layers) * size_of(layout) == self._size_bytes:
                self._loaded = None
        return self._layers[offset]

    def bytes(self) -> Bytes:
        with self._lock:
            data = np.zeros(self._size_bytes, np.uint8) if self._loaded is None else self._loaded.copy()
            for offset, arrays in self._layers.items():
                parts = np.concatenate([np.array(array).reshape(-1).view(np.uint8) for array in arrays])
                data[offset : offset + len(parts)] = parts
            return data

    def fill(self, source: "ArrayMemory | Bytes") -> None:
        """Takes another's contents. MLX copies a shared array only when it is written to."""
        self.serial = next(_serials)
        if isinstance(source, ArrayMemory):
            self._loaded = source._loaded
            self._layers = {offset: list(map(mx.array, arrays)) for offset, arrays in source._layers.items()}
            mx.eval(self._layers)
        else:
            self._loaded = source.copy()
            self._layers = {}

    def _initial(self, layout: Layout, offset: int) -> list[mx.array]:
        if self._loaded is None:
            return [mx.zeros(shape, dtype) for dtype, shape in layout]
        arrays = []
        for dtype, shape in layout:
            end = offset + dtype.size * math.prod(shape)
            arrays.append(mx.array(self._loaded[offset:end]).view(dtype).reshape(shape))
            offset = end
        return arrays
