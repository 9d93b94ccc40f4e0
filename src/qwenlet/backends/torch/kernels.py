# mypy: ignore-errors
"""The product of `blocks.py` as one Triton kernel, which decodes weights in registers. Triton's code has no types."""

import torch
import triton
import triton.language as tl

from qwenlet.backends.torch.blocks import Blocks, iq4_levels

TILE_ROWS, TILE_COLS = 32, 64  # of the matrix
FEW_TOKENS = 4  # up to here each token streams the matrix by itself, since a dot needs 16 rows


@triton.jit
def _byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed(at):
    return (_byte(at) ^ 128) - 128


@triton.jit
def _half(at):
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _weights(block, i, levels, TYPE: tl.constexpr):
    """The value at index i of each block. TYPE is GGUF's code."""
    if TYPE == 0:
        value = tl.load(block.to(tl.pointer_type(tl.float32)))
    elif TYPE == 1:
        value = _half(block)
    elif TYPE == 30:  # BF16
        value = (tl.load(block.to(tl.pointer_type(tl.uint16))).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif TYPE == 8:  # Q8_0
        value = _half(block) * _signed(block + 2 + i)
    elif TYPE == 2:  # Q4_0
        value = _half(block) * ((_byte(block + 2 + i % 16) >> i // 16 * 4 & 15) - 8)
    elif TYPE == 6:  # Q5_0
        fifth = _byte(block + 2 + i // 8) >> i % 8 & 1
        value = _half(block) * ((_byte(block + 6 + i % 16) >> i // 16 * 4 & 15 | fifth << 4) - 16)
    elif TYPE == 14:  # Q6_K
        low = _byte(block + i // 128 * 64 + i % 64) >> i % 128 // 64 * 4 & 15
        high = _byte(block + 128 + i // 128 * 32 + i % 32) >> i % 128 // 32 * 2 & 3
        value = _half(block + 208) * _signed(block + 192 + i // 16) * ((low | high << 4) - 32)
    elif TYPE == 23:  # IQ4_XS
        part = i // 32
        scale = (
            _byte(block + 4 + part // 2) >> part % 2 * 4 & 15 | (_byte(block + 2 + part // 4) >> part % 4 * 2 & 3) << 4
        )
        index = _byte(block + 8 + part * 16 + i % 16) >> i % 32 // 16 * 4 & 15
        value = _half(block) * (scale - 32) * tl.load(levels + index)
    else:  # Q4_K and Q5_K
        part = i // 32
        scales, minimums, nibbles = (
            _byte(block + 4 + part % 4),
            _byte(block + 8 + part % 4),
            _byte(block + 12 + part % 4),
        )
        scale = tl.where(part < 4, scales & 63, nibbles & 15 | scales >> 6 << 4)
        minimum = tl.where(part < 4, minimums & 63, nibbles >> 4 | minimums >> 6 << 4)
        level = _byte(block + (48 if TYPE == 13 else 16) + part // 2 * 32 + i % 32) >> part % 2 * 4 & 15
        if TYPE == 13:
            level |= (_byte(block + 16 + i % 32) >> part & 1) << 4
        value = _half(block) * scale * level - _half(block + 2) * minimum
    return value


@triton.jit
def product_kernel(
    x,
    data,
    out,
    chosen,
    levels,
    num_tokens,
    num_rows,
    COLS: tl.constexpr,
    TYPE: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    STACKED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program multiplies TOKENS tokens by ROWS rows. Indices past an edge are clamped, and count for nothing."""
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    stored = tl.minimum(rows, num_rows - 1)
    if STACKED:
        stored += tl.load(chosen + tl.program_id(1)) * num_rows
    starts = data + stored[:, None] * (COLS // BLOCK_VALUES * BLOCK_BYTES)
    sums = tl.zeros((ROWS, STEP) if TOKENS == 1 else (TOKENS, ROWS), tl.float32)
    for first in range(0, COLS, STEP):
        cols = first + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + tokens * COLS + cols, (tokens < num_tokens) & (cols < COLS), 0.0)
        cols = tl.minimum(cols, COLS - 1)
        weights = _weights(starts + cols // BLOCK_VALUES * BLOCK_BYTES, cols % BLOCK_VALUES, levels, TYPE)
        if TOKENS == 1:
            sums += inputs * weights
        elif BLOCK_VALUES == 1:
            sums += tl.dot(inputs, tl.trans(weights), input_precision="ieee")
        else:  # TF32 keeps 10 bits, more than any quantized weight has
            sums += tl.dot(inputs, tl.trans(weights))
    results = tl.sum(sums, 1)[None, :] if TOKENS == 1 else sums
    tl.store(out + tokens * num_rows + rows[None, :], results, (tokens < num_tokens) & (rows[None, :] < num_rows))


def product(x: torch.Tensor, matrix: Blocks, chosen: torch.Tensor | None = None, num_stacked: int = 1) -> torch.Tensor:
    num_tokens, num_rows, type_ = x.shape[:-1].numel(), len(matrix.data) // num_stacked, matrix.type
    tokens = x.shape[1] if chosen is not None else 1 if num_tokens <= FEW_TOKENS else 16 if num_tokens <= 32 else 64
    out, levels = x.new_empty(*x.shape[:-1], num_rows), iq4_levels(x.device)
    if num_tokens:
        pointers = x.contiguous(), matrix.data, out, levels if chosen is None else chosen, levels
        layout = matrix.cols, type_.code, type_.block_values, type_.block_bytes, chosen is not None
        grid = triton.cdiv(num_rows, TILE_ROWS), triton.cdiv(num_tokens, tokens)
        product_kernel[grid](*pointers, num_tokens, num_rows, *layout, tokens, TILE_ROWS, TILE_COLS)
    return out
