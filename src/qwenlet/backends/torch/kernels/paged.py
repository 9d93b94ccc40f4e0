# mypy: ignore-errors
"""The attention of `attention.py` for decode steps. It reads pages where they lie, where SDPA needs a copy."""

import os

import torch
import triton
import triton.language as tl

from qwenlet.backends.torch import table
from qwenlet.backends.torch.memory import layer_offsets, page_layout
from qwenlet.core.batch import PAGE_TOKENS
from qwenlet.core.ops import AttentionLayer

FIRST, COUNT, LENGTH, PAGES = map(tl.constexpr, (table.FIRST, table.COUNT, table.LENGTH, table.PAGES))
PAGE = tl.constexpr(PAGE_TOKENS)
KV_TYPES = {"f32": tl.float32, "f16": tl.float16, "q8": tl.int8}
NUM_SHARES = 2 if os.environ.get("TRITON_INTERPRET") == "1" else 32  # programs that divide a token's context


@triton.jit
def _span_of(spans, stride, token):
    span = spans
    while tl.load(span + FIRST) + tl.load(span + COUNT) <= token:
        span += stride
    return span


@triton.jit
def _prepared(x, norm, rotation, d, epsilon, SIZE: tl.constexpr, HALF: tl.constexpr):
    """[heads, room]: the heads that start at x, normed and rotated."""
    other = tl.where(d < HALF, d + HALF, d - HALF)
    values = tl.load(x + d, d < SIZE, 0.0)
    others = tl.load(x + other, d < 2 * HALF, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + epsilon)
        values *= scale * tl.load(norm + d, d < SIZE, 0.0)
        others *= scale * tl.load(norm + other, d < 2 * HALF, 0.0)
    cos = tl.load(rotation + d % HALF, d < 2 * HALF, 1.0)
    sin = tl.load(rotation + HALF + d % HALF, d < 2 * HALF, 0.0)
    return values * cos + tl.where(d < HALF, -others, others) * sin


@triton.jit(do_not_specialize=["stride", "held_at", "scales_at"])
def write_kernel(
    spans,
    k,
    v,
    norm,
    rotation,
    stride,
    held_at,
    scales_at,
    epsilon,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    HALF: tl.constexpr,
    KV: tl.constexpr,
):
    token = tl.program_id(0)
    head = tl.program_id(1)
    d = tl.arange(0, ROOM)[None, :]
    span = _span_of(spans, stride, token)
    at = (token * KV_HEADS + head) * SIZE
    position = tl.load(span + LENGTH) + token - tl.load(span + FIRST)
    page = tl.load(span + PAGES + position // PAGE)
    for part in tl.static_range(2):
        place = (part * KV_HEADS + head) * PAGE + position % PAGE
        if part == 0:
            values = _prepared(k + at, norm, rotation + token * 2 * HALF, d, epsilon, SIZE, HALF)
        else:
            values = tl.load(v + at + d, d < SIZE, 0.0)
        if KV == tl.int8:  # noqa: SIM300
            scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 127
            tl.store((page + scales_at).to(tl.pointer_type(tl.float32)) + place, scale)
            values = tl.floor(values / scale + 0.5)
        tl.store((page + held_at).to(tl.pointer_type(KV)) + place * SIZE + d, values.to(KV), d < SIZE)


@triton.jit
def _held(page, held_at, scales_at, places, d, seen, SIZE: tl.constexpr, KV: tl.constexpr):
    """What lies past a sequence's end may be another's, and is not read."""
    held = tl.multiple_of((page + held_at).to(tl.pointer_type(KV)), 16)
    values = tl.load(held + places * SIZE + d, seen & (d < SIZE), 0)
    if KV == tl.int8:  # noqa: SIM300
        values = (values * tl.load((page + scales_at).to(tl.pointer_type(tl.float32)) + places, seen, 0.0)).to(
            tl.float16
        )
    return values


@triton.jit(do_not_specialize=["stride", "held_at", "scales_at"])
def share_kernel(
    spans,
    q,
    norm,
    rotation,
    shares,
    stride,
    held_at,
    scales_at,
    epsilon,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    HALF: tl.constexpr,
    KV: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_ROOM: tl.constexpr,
    GATED: tl.constexpr,
    CAUSAL: tl.constexpr,
    SHARES: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program has the queries of one token and KV head, and every SHARES-th run of STEP keys."""
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    share = tl.program_id(2)
    span = _span_of(spans, stride, token)
    d = tl.arange(0, ROOM)[None, :]
    member = tl.arange(0, GROUP_ROOM)[:, None]
    length = tl.load(span + LENGTH)
    head = (token * KV_HEADS + kv_head) * GROUP + tl.minimum(member, GROUP - 1)
    if CAUSAL:
        length += token - tl.load(span + FIRST) + 1
    queries = _prepared(q + head * (1 + GATED) * SIZE, norm, rotation + token * 2 * HALF, d, epsilon, SIZE, HALF)
    best = tl.full((GROUP_ROOM, 1), -1e30, tl.float32)
    total = tl.zeros((GROUP_ROOM, 1), tl.float32)
    sums = tl.zeros((GROUP_ROOM, ROOM), tl.float32)
    first = share * STEP
    run = tl.arange(0, STEP)
    while first < length:
        page = tl.load(span + PAGES + first // PAGE)
        seen = first + run < length
        places = kv_head * PAGE + first % PAGE + run[:, None]
        keys = _held(page, held_at, scales_at, places, d, seen[:, None], SIZE, KV)
        values = _held(page, held_at, scales_at, places + KV_HEADS * PAGE, d, seen[:, None], SIZE, KV)
        scores = tl.dot(queries.to(keys.dtype), tl.trans(keys), input_precision="ieee") * SIZE**-0.5
        scores = tl.where(seen[None, :], scores, -1e30)
        higher = tl.maximum(best, tl.max(scores, 1)[:, None])
        weights = tl.exp(scores - higher)
        faded = tl.exp(best - higher)
        sums = sums * faded + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        best = higher
        total = total * faded + tl.sum(weights, 1)[:, None]
        first = first + SHARES * STEP
    result = shares + (head * SHARES + share) * (SIZE + 2)
    tl.store(result + d, sums, (member < GROUP) & (d < SIZE))
    tl.store(result + SIZE, best, member < GROUP)
    tl.store(result + SIZE + 1, total, member < GROUP)


@triton.jit
def join_kernel(shares, q, out, SIZE: tl.constexpr, ROOM: tl.constexpr, GATED: tl.constexpr, SHARES: tl.constexpr):
    head = tl.program_id(0)
    d = tl.arange(0, ROOM)
    rows = shares + (head * SHARES + tl.arange(0, SHARES)[:, None]) * (SIZE + 2)
    best = tl.load(rows + SIZE)
    weights = tl.exp(best - tl.max(best))
    result = tl.sum(weights * tl.load(rows + d[None, :], d[None, :] < SIZE, 0.0), 0)
    result /= tl.sum(weights * tl.load(rows + SIZE + 1))
    if GATED:
        result *= tl.sigmoid(tl.load(q + (2 * head + 1) * SIZE + d, d < SIZE, 0.0))
    tl.store(out + head * SIZE + d, result, d < SIZE)


def attention(
    layer: AttentionLayer,
    spans: torch.Tensor,
    q: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    rotation: torch.Tensor,
) -> torch.Tensor | None:
    config = layer.config
    offsets = layer_offsets(page_layout(layer.config, layer.kv_type), layer.index)
    size = config.head_size
    room = max(16, triton.next_power_of_2(config.head_size))
    count = len(rotation)
    common = spans.shape[1], offsets[0], offsets[-1], layer.epsilon
    common += config.num_kv_heads, size, room, config.rotary_size // 2, KV_TYPES[layer.kv_type]
    if k is not None:
        write_kernel[count, config.num_kv_heads](spans, k.contiguous(), v.contiguous(), layer.k_norm, rotation, *common)
    if q is None:
        return None
    q = q.contiguous()
    group = config.num_heads // config.num_kv_heads
    gated = int(config.gated)
    shares = q.new_empty(count, config.num_heads, NUM_SHARES, size + 2)
    out = q.new_empty(count, config.num_heads * size)
    shape = group, max(16, triton.next_power_of_2(group)), gated, k is not None, NUM_SHARES
    share_kernel[count, config.num_kv_heads, NUM_SHARES](
        spans, q, layer.q_norm, rotation, shares, *common, *shape, 16 if layer.kv_type == "f32" else 64
    )
    join_kernel[count * config.num_heads,](shares, q, out, size, room, gated, NUM_SHARES)
    return out
