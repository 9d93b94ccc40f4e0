"""Quantizes rows of floats to GGUF blocks. It runs on the CPU, whatever device runs the model."""

from dataclasses import replace

import numpy as np

from qwenlet.backends.native import _core
from qwenlet.backends.native.instruction_sets import choose_instruction_set
from qwenlet.core.tensors import Q8_0, Bytes, Floats, StoredTensor, TensorType, from_floats

# Q8_0's bytes, under a code that is never written to a file. AVX2 without VNNI multiplies them in a third fewer
# instructions, by giving up a third of a bit of the activations. Other instruction sets take them as Q8_0.
Q8_0_PAIRED = replace(Q8_0, name="Q8_0_PAIRED", code=_core.Q8_0_PAIRED)


def quantize_rows(
    type_: TensorType, values: Floats, importance: Floats | None = None, instruction_set: str | None = None
) -> Bytes:
    """Returns one row of blocks for each row of values. It releases the GIL, and is safe from many threads.

    `importance` weighs each column's error. Without it, Q8_0 rounds to the nearest and does not search for scales.
    """
    if type_.block_values == 1:
        return from_floats(values, type_)
    blocks = np.empty(values.size // type_.block_values * type_.block_bytes, np.uint8)
    device = _core.Device(choose_instruction_set(instruction_set), 1)
    device.encode(type_.code, values.reshape(-1), importance, blocks)
    return blocks.reshape(len(values), -1)


def in_paired_8_bits(stored: StoredTensor) -> StoredTensor:
    """Returns a matrix that is quantized as it is read, for the CPU's fastest 8-bit product."""
    return replace(stored.quantized(Q8_0, quantize_rows), type=Q8_0_PAIRED)
