"""Matrices that stay in GGUF's blocks on the device, and plain PyTorch that decodes them a piece at a time."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from qwenlet.core.tensors import TensorType

PIECE_VALUES = 1 << 23  # decoded at once
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, eq=False)
class Blocks:
    """A matrix as its file stores it."""

    type: TensorType
    data: Tensor  # [rows, row bytes]
    cols: int


@cache
def iq4_levels(device: torch.device) -> Tensor:
    return torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=device)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives its lowest fields first, then the next: [n, bytes] to [n, 8 / bits x bytes]."""
    runs = data.reshape(len(data), -1, run)
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).reshape(len(data), -1)


def _scaled(levels: Tensor, scales: Tensor) -> Tensor:
    return levels.reshape(*scales.shape, -1) * scales[..., None]


def _decode_blocks(name: str, b: Tensor) -> Tensor:
    if name == "Q8_0":
        return b[:, 2:].view(torch.int8) * _half(b, 0)
    if name == "Q4_0":
        return (_fields(b[:, 2:], 4, 16).float() - 8) * _half(b, 0)
    if name == "Q5_0":
        return ((_fields(b[:, 6:], 4, 16) | _fields(b[:, 2:6], 1, 1) << 4).float() - 16) * _half(b, 0)
    if name == "Q4_1":
        return _fields(b[:, 4:], 4, 16) * _half(b, 0) + _half(b, 2)
    if name == "Q5_1":
        return (_fields(b[:, 8:], 4, 16) | _fields(b[:, 4:8], 1, 1) << 4) * _half(b, 0) + _half(b, 2)
    if name == "IQ4_NL":
        return iq4_levels(b.device)[_fields(b[:, 2:], 4, 16).int()] * _half(b, 0)
    if name == "Q2_K":
        minimums = (b[:, :16] >> 4) * _half(b, 82)
        return _scaled(_fields(b[:, 16:80], 2, 32), (b[:, :16] & 15) * _half(b, 80)) - minimums[..., None]
    if name == "Q3_K":
        levels = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
        scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4).float() - 32
        return _scaled(levels.float() - 4, scales * _half(b, 108))
    if name == "Q6_K":
        levels = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
        return _scaled(levels.float() - 32, b[:, 192:208].view(torch.int8) * _half(b, 208))
    if name == "IQ4_XS":
        scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4).float() - 32
        return _scaled(iq4_levels(b.device)[_fields(b[:, 8:], 4, 16).int()], scales * _half(b, 0))
    # Q4_K and Q5_K. The last four parts have a nibble each of scale and minimum, and borrow two bits from the first.
    first = b[:, 4:12].reshape(-1, 2, 4)
    six_bits = torch.cat((first & 63, _fields(b[:, 12:16], 4, 4).reshape(-1, 2, 4) | first >> 6 << 4), 2)
    levels = _fields(b[:, -128:], 4, 32)
    if name == "Q5_K":
        levels = levels | _fields(b[:, 16:48], 1, 32) << 4
    return _scaled(levels, six_bits[:, 0] * _half(b, 0)) - (six_bits[:, 1] * _half(b, 2))[..., None]


def decode(type_: TensorType, rows: Tensor) -> Tensor:
    """[..., row bytes] to [..., cols] in F32."""
    if type_.name in FLOATS:
        return rows.view(FLOATS[type_.name]).float()
    return _decode_blocks(type_.name, rows.reshape(-1, type_.block_bytes)).reshape(*rows.shape[:-1], -1)


def product(x: Tensor, matrix: Blocks, chosen: Tensor | None = None, num_stacked: int = 1) -> Tensor:
    """x matrix'. With `chosen`, x is [tiles, rows, cols], and each tile takes that matrix from the stack."""
    if chosen is None:
        pieces = matrix.data.split(max(1, PIECE_VALUES // matrix.cols))  # type: ignore[no-untyped-call]
        return torch.cat([x @ decode(matrix.type, piece).T for piece in pieces], -1)
    stack = matrix.data.unflatten(0, (num_stacked, -1))  # type: ignore[no-untyped-call]
    step = max(1, PIECE_VALUES // (stack.shape[1] * matrix.cols))
    tiles = (slice(first, first + step) for first in range(0, len(x), step))
    return torch.cat([x[some] @ decode(matrix.type, stack[chosen[some]]).mT for some in tiles])
