"""Random matrices in every stored type, with their values according to the gguf package."""

import gguf
import numpy as np

from qwenlet.core import tensors

# Where a block has its 16-bit floats, if not only at its start.
HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)} | dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def decoded(rows, type_):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType(type_.code)).astype(np.float64)


def random_matrix(rng, type_, num_rows, num_cols, byte=None):
    """A stored tensor, and its values according to the gguf package."""
    if type_.block_values == 1:
        values = rng.standard_normal((num_rows, num_cols), np.float32)
        rows = gguf.quantize(values, gguf.GGMLQuantizationType(type_.code)).view(np.uint8)
    else:
        shape = (num_rows * num_cols // type_.block_values, type_.block_bytes)
        blocks = rng.integers(0, 256, shape, np.uint8) if byte is None else np.full(shape, byte, np.uint8)
        for at in HALVES.get(type_.name, (0,)):
            blocks[:, at : at + 2] = rng.uniform(-1, 1, (len(blocks), 1)).astype(np.float16).view(np.uint8)
        rows = blocks.reshape(num_rows, -1)
    return tensors.StoredTensor(type_, (num_rows, num_cols), lambda a, b: rows[a:b]), decoded(rows, type_)


def exact_in_8_bits(rng, num_tokens, num_cols):
    """Activations that lose nothing when quantized, so that any error is the kernel's."""
    levels = rng.integers(-127, 128, (num_tokens, num_cols // 32, 32))
    levels[:, :, 0] = 127
    return (
        (levels * 2.0 ** rng.integers(-9, -3, (num_tokens, num_cols // 32, 1)))
        .reshape(num_tokens, -1)
        .astype(np.float32)
    )
