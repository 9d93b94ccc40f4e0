# mypy: ignore-errors
"""The Gated DeltaNet of `delta.py`, a token at a time, in two kernels for a whole batch."""

import torch
import triton
import triton.language as tl

from qwenlet.backends.torch import table
from qwenlet.backends.torch.memory import layer_offsets, state_layout
from qwenlet.core.batch import MAX_DRAFTS
from qwenlet.core.ops import DeltaLayer

FIRST, COUNT, DRAFTS, PENDING, STATE = map(
    tl.constexpr, (table.FIRST, table.COUNT, table.DRAFTS, table.PENDING, table.STATE)
)
LOG = tl.constexpr(MAX_DRAFTS)


@triton.jit
def _floats_at(span, offset):
    return (tl.load(span + STATE) + offset).to(tl.pointer_type(tl.float32))


@triton.jit
def _input(qkv, history, at, channel, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """The convolution's inputs: WIDTH - 1 from the history, and then the span's."""
    old = tl.load(history + at * CHANNELS + channel, (at < WIDTH - 1) & (channel < CHANNELS), 0.0)
    return old + tl.load(qkv + (at - WIDTH + 1) * CHANNELS + channel, (at >= WIDTH - 1) & (channel < CHANNELS), 0.0)


@triton.jit(do_not_specialize=["stride", "offset"])
def convolve_kernel(spans, qkv, conv, mixed, stride, offset, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    """A program has 128 channels of one span, and takes 16 tokens at once."""
    span = spans + tl.program_id(0) * stride
    channel = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    first = tl.load(span + FIRST)
    count = tl.load(span + COUNT)
    drafts = tl.load(span + DRAFTS)
    history = _floats_at(span, offset)
    some = tl.arange(0, 16)[:, None]
    done = count * 0
    qkv = qkv + first * CHANNELS
    earlier = history + tl.load(span + PENDING) * CHANNELS
    while done < count:
        token = tl.minimum(done + some, count - 1)
        sums = tl.zeros((16, 128), tl.float32)
        for tap in tl.static_range(WIDTH):
            weight = tl.load(conv + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
            sums += weight * _input(qkv, earlier, token + tap, channel, CHANNELS, WIDTH)
        tl.store(mixed + (first + token) * CHANNELS + channel, sums * tl.sigmoid(sums), channel < CHANNELS)
        done += 16
    tl.static_assert(WIDTH - 1 + LOG <= 16)
    kept = _input(qkv, earlier, tl.minimum(count - drafts + some, count + WIDTH - 2), channel, CHANNELS, WIDTH)
    tl.debug_barrier()  # every thread has read the history
    tl.store(history + some * CHANNELS + channel, kept, (some < drafts + WIDTH - 1) & (channel < CHANNELS))


@triton.jit(do_not_specialize=["stride", "state_at", "keys_at", "values_at", "decays_at"])
def recur_kernel(
    spans,
    mixed,
    z,
    alpha,
    beta,
    decay_rate,
    time_bias,
    norm,
    out,
    stride,
    state_at,
    keys_at,
    values_at,
    decays_at,
    epsilon,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_ROOM: tl.constexpr,
    VALUE_ROOM: tl.constexpr,
):
    """A program holds one head's matrix of one span in registers."""
    span = spans + tl.program_id(0) * stride
    head = tl.program_id(1)
    i = tl.arange(0, KEY_ROOM)[:, None]
    j = tl.arange(0, VALUE_ROOM)[None, :]
    first = tl.load(span + FIRST)
    count = tl.load(span + COUNT)
    pending = tl.load(span + PENDING)
    kept = count - tl.load(span + DRAFTS)
    stored = _floats_at(span, state_at) + (head * KEY + i) * VALUE + j
    keys = _floats_at(span, keys_at) + head * LOG * KEY + i
    values = _floats_at(span, values_at) + head * LOG * VALUE + j
    decays = _floats_at(span, decays_at) + head * LOG
    inside = (i < KEY) & (j < VALUE)
    state = tl.load(stored, inside, 0.0)
    t = count * 0
    while t < pending:
        written = tl.load(keys + t * KEY, i < KEY, 0.0) * tl.load(values + t * VALUE, j < VALUE, 0.0)
        state = state * tl.exp(tl.load(decays + t)) + written
        t = t + 1
    tl.debug_barrier()  # every thread has read the log
    rate = tl.load(decay_rate + head)
    bias = tl.load(time_bias + head)
    weight = tl.load(norm + j, j < VALUE)
    t = t * 0
    while t < count:
        if t == kept:
            tl.store(stored, state, inside)
        row = mixed + (first + t) * (2 * KEY_HEADS * KEY + HEADS * VALUE)
        at = (first + t) * HEADS + head
        q = tl.load(row + head % KEY_HEADS * KEY + i, i < KEY, 0.0)
        k = tl.load(row + (KEY_HEADS + head % KEY_HEADS) * KEY + i, i < KEY, 0.0)
        v = tl.load(row + 2 * KEY_HEADS * KEY + head * VALUE + j, j < VALUE, 0.0)
        gate = tl.load(z + at * VALUE + j, j < VALUE, 0.0)
        time = tl.load(alpha + at) + bias
        q = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY)
        k = k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        # A softplus. Below -8 its logarithm would lose the digits that matter.
        g = rate * tl.where(
            time < -8, tl.exp(tl.minimum(time, 0.0)), tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))
        )
        state *= tl.exp(g)
        corrected = tl.sigmoid(tl.load(beta + at)) * (v - tl.sum(k * state, 0)[None, :])
        state += k * corrected
        result = tl.sum(q * state, 0)[None, :]
        result *= tl.rsqrt(tl.sum(result * result) / VALUE + epsilon) * weight * gate * tl.sigmoid(gate)
        tl.store(out + at * VALUE + j, result, j < VALUE)
        if t >= kept:
            tl.store(keys + (t - kept) * KEY, k, i < KEY)
            tl.store(values + (t - kept) * VALUE, corrected, j < VALUE)
            tl.store(decays + t - kept, g)
        t += 1
    if kept == count:
        tl.store(stored, state, inside)


def gated_delta(
    layer: DeltaLayer, spans: torch.Tensor, qkv: torch.Tensor, z: torch.Tensor, alpha: torch.Tensor, beta: torch.Tensor
) -> torch.Tensor:
    config = layer.config
    (*offsets, history) = layer_offsets(state_layout(layer.config), layer.index)
    mixed = qkv.new_empty(qkv.shape)
    out = z.new_empty(z.shape)
    (count, stride) = spans.shape
    convolve_kernel[count, triton.cdiv(config.channels, 128)](
        spans, qkv.contiguous(), layer.conv, mixed, stride, history, config.channels, config.conv_width
    )
    inputs = *(x.contiguous() for x in (z, alpha, beta)), layer.decay_rate, layer.time_bias, layer.norm
    sizes = config.key_size, config.value_size
    shape = config.num_key_heads, config.num_value_heads, *sizes, *map(triton.next_power_of_2, sizes)
    recur_kernel[count, config.num_value_heads](
        spans, mixed, *inputs, out, stride, *offsets, layer.epsilon, *shape, num_warps=8
    )
    return out
