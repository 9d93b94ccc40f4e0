# mypy: ignore-errors
"""The product of `blocks.py` as one kernel, which decodes weights in registers."""

import torch
import triton
import triton.language as tl

from qwenlet.backends.torch.blocks import Blocks, iq4_levels

FEW_TOKENS = 4  # up to here each token streams the matrix by itself, since a dot needs 16 rows
TILES = {1: (8, 512, 4), 16: (16, 128, 2), 128: (64, 64, 8)}  # by tokens: rows and columns of the matrix, and warps


@triton.jit
def _byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def _signed(at):
    return tl.load(at.to(tl.pointer_type(tl.int8))).to(tl.int32)


@triton.jit
def _half(at):
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _floats(at, inside, TYPE: tl.constexpr):
    """TYPE is GGUF's code."""
    if TYPE == 0:
        values = tl.load(at.to(tl.pointer_type(tl.float32)), inside, 0.0)
    elif TYPE == 1:
        values = tl.load(at.to(tl.pointer_type(tl.float16)), inside, 0.0).to(tl.float32)
    else:  # BF16
        bits = tl.load(at.to(tl.pointer_type(tl.uint16)), inside, 0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _decoded(block, part, i, levels, TYPE: tl.constexpr):
    """[rows, parts, 32]: value i of a part of each block. Scales do not depend on i, so they are read once a part."""
    if TYPE == 8:  # Q8_0
        values = _half(block) * _signed(block + 2 + i)
    elif TYPE == 2:  # Q4_0
        values = _half(block) * ((_byte(block + 2 + i % 16) >> i // 16 * 4 & 15) - 8)
    elif TYPE == 6:  # Q5_0
        fifth = _byte(block + 2 + i // 8) >> i % 8 & 1
        values = _half(block) * ((_byte(block + 6 + i % 16) >> i // 16 * 4 & 15 | fifth << 4) - 16)
    elif TYPE == 3:  # Q4_1
        values = _half(block) * (_byte(block + 4 + i % 16) >> i // 16 * 4 & 15) + _half(block + 2)
    elif TYPE == 7:  # Q5_1
        fifth = _byte(block + 4 + i // 8) >> i % 8 & 1
        values = _half(block) * (_byte(block + 8 + i % 16) >> i // 16 * 4 & 15 | fifth << 4) + _half(block + 2)
    elif TYPE == 20:  # IQ4_NL
        values = _half(block) * tl.load(levels + (_byte(block + 2 + i % 16) >> i // 16 * 4 & 15))
    elif TYPE == 10:  # Q2_K
        nibbles = _byte(block + 2 * part + i // 16)
        level = _byte(block + 16 + part // 4 * 32 + i) >> part % 4 * 2 & 3
        values = _half(block + 80) * (nibbles & 15) * level - _half(block + 82) * (nibbles >> 4)
    elif TYPE == 11:  # Q3_K
        group = 2 * part + i // 16
        low = _byte(block + 96 + group % 8) >> group // 8 * 4 & 15
        high = _byte(block + 104 + group % 4) >> group // 4 * 2 & 3
        level = _byte(block + 32 + part // 4 * 32 + i) >> part % 4 * 2 & 3 | (_byte(block + i) >> part & 1) << 2
        values = _half(block + 108) * ((low | high << 4) - 32) * (level - 4)
    elif TYPE == 14:  # Q6_K
        low = _byte(block + part // 4 * 64 + part % 2 * 32 + i) >> part % 4 // 2 * 4 & 15
        high = _byte(block + 128 + part // 4 * 32 + i) >> part % 4 * 2 & 3
        whole = _half(block + 208)
        scales = block + 192 + 2 * part
        values = tl.where(i < 16, whole * _signed(scales), whole * _signed(scales + 1)) * ((low | high << 4) - 32)
    elif TYPE == 23:  # IQ4_XS
        low = _byte(block + 4 + part // 2) >> part % 2 * 4 & 15
        high = _byte(block + 2 + part // 4) >> part % 4 * 2 & 3
        index = _byte(block + 8 + part * 16 + i % 16) >> i // 16 * 4 & 15
        values = _half(block) * ((low | high << 4) - 32) * tl.load(levels + index)
    else:  # Q4_K and Q5_K
        scales = _byte(block + 4 + part % 4)
        minimums = _byte(block + 8 + part % 4)
        nibbles = _byte(block + 12 + part % 4)
        scale = tl.where(part < 4, scales & 63, nibbles & 15 | scales >> 6 << 4)
        minimum = tl.where(part < 4, minimums & 63, nibbles >> 4 | minimums >> 6 << 4)
        level = _byte(block + (48 if TYPE == 13 else 16) + part // 2 * 32 + i) >> part % 2 * 4 & 15
        if TYPE == 13:
            level |= (_byte(block + 16 + i) >> part & 1) << 4
        values = _half(block) * scale * level - _half(block + 2) * minimum
    return values


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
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
    # Programs that read the same rows are neighbours, so that those come from memory once.
    num_tiles = (num_tokens + TOKENS - 1) // TOKENS
    tile = (tl.program_id(0) % num_tiles).to(tl.int64)
    some = (tl.program_id(0) // num_tiles).to(tl.int64)
    tokens = tile * TOKENS + tl.arange(0, TOKENS)[:, None]
    rows = some * ROWS + tl.arange(0, ROWS)
    stored = tl.minimum(rows, num_rows - 1)
    if STACKED:
        stored += tl.load(chosen + tile) * num_rows
    starts = data + stored[:, None, None] * (COLS // BLOCK_VALUES * BLOCK_BYTES)
    sums = tl.zeros((ROWS, STEP // 32, 32) if TOKENS == 1 else (TOKENS, ROWS), tl.float32)
    i = tl.arange(0, 32)
    for first in range(0, COLS, STEP):
        parts = first // 32 + tl.arange(0, STEP // 32)[None, :, None]
        cols = parts * 32 + i[None, None, :]
        if BLOCK_VALUES == 1:
            weights = _floats(starts + cols * BLOCK_BYTES, cols < COLS, TYPE)
        else:
            parts = tl.minimum(parts, COLS // 32 - 1)
            block = starts + parts // (BLOCK_VALUES // 32) * BLOCK_BYTES
            weights = _decoded(block, parts % (BLOCK_VALUES // 32), i[None, None, :], levels, TYPE)
        if TOKENS == 1:
            sums += tl.load(x + tile * COLS + cols, cols < COLS, 0.0) * weights
        else:  # TF32 keeps 10 bits, more than any quantized weight has
            flat = first + tl.arange(0, STEP)[None, :]
            inputs = tl.load(x + tokens * COLS + flat, (tokens < num_tokens) & (flat < COLS), 0.0)
            matrix = tl.trans(tl.reshape(weights, (ROWS, STEP)))
            sums = tl.dot(inputs, matrix, sums, input_precision="ieee" if BLOCK_VALUES == 1 else "tf32")
    results = tl.sum(tl.sum(sums, 2), 1)[None, :] if TOKENS == 1 else sums
    tl.store(out + tokens * num_rows + rows[None, :], results, (tokens < num_tokens) & (rows[None, :] < num_rows))


def _tile_tokens(num_tokens: int) -> int:
    if num_tokens <= FEW_TOKENS:
        return 1
    return 16 if num_tokens <= 48 else 128


def product(x: torch.Tensor, matrix: Blocks, chosen: torch.Tensor | None = None, num_stacked: int = 1) -> torch.Tensor:
    """Computes what `blocks.product` does."""
    num_tokens = x.shape[:-1].numel()
    num_rows = len(matrix.data) // num_stacked
    type_ = matrix.type
    tokens = _tile_tokens(num_tokens) if chosen is None else x.shape[1]
    out = x.new_empty(*x.shape[:-1], num_rows)
    levels = iq4_levels(x.device)
    (rows, step, warps) = TILES[tokens]
    if num_tokens:
        pointers = x.contiguous(), matrix.data, out, levels if chosen is None else chosen, levels
        layout = matrix.cols, type_.code, type_.block_values, type_.block_bytes, chosen is not None
        grid = (triton.cdiv(num_rows, rows) * triton.cdiv(num_tokens, tokens),)
        product_kernel[grid](
            *pointers, num_tokens, num_rows, *layout, tokens, rows, step, num_warps=warps, num_stages=2
        )
    return out
