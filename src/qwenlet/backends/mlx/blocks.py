"""Turns GGUF's blocks into MLX's affine groups, in which 32 weights are `scale * level + bias`.

Every type maps exactly, except Q2_K, Q3_K and Q6_K. Their scales cover 16 weights, and MLX accepts such groups but
computes garbage with them, so they are rounded to two more bits in groups of 32.
"""

from typing import NamedTuple

import mlx.core as mx

from qwenlet.core.tensors import TensorType

GROUP = 32
ROUNDED_BITS = {"Q2_K": 4, "Q3_K": 5, "Q6_K": 8}
BITS = {"Q4_0": 4, "Q4_1": 4, "Q4_K": 4, "Q5_0": 5, "Q5_1": 5, "Q5_K": 5, "Q8_0": 8, "IQ4_NL": 8, "IQ4_XS": 8}
BITS |= ROUNDED_BITS
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Groups(NamedTuple):
    """The groups of some blocks, in order."""

    levels: mx.array  # uint8, 32 for each group
    scales: mx.array  # float32, one for each group
    biases: mx.array


def to_groups(type_: TensorType, rows: mx.array) -> Groups:
    """Reads rows of blocks, given as bytes."""
    b = rows.reshape(-1, type_.block_bytes)
    if type_.name == "Q8_0":
        return _centred(b[:, 2:] ^ 128, _half(b, 0), 128)
    if type_.name == "Q4_0":
        return _centred(_fields(b[:, 2:], 4, 16), _half(b, 0), 8)
    if type_.name == "Q5_0":
        return _centred(_fields(b[:, 6:], 4, 16) | _fields(b[:, 2:6], 1, 1) << 4, _half(b, 0), 16)
    if type_.name == "Q4_1":
        return Groups(_fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))
    if type_.name == "Q5_1":
        return Groups(_fields(b[:, 8:], 4, 16) | _fields(b[:, 4:8], 1, 1) << 4, _half(b, 0), _half(b, 2))
    if type_.name == "IQ4_NL":
        return _non_linear(b[:, 2:], _half(b, 0))
    if type_.name == "IQ4_XS":
        scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4).astype(mx.float32) - 32
        return _non_linear(b[:, 8:], scales * _half(b, 0))
    if type_.name in ROUNDED_BITS:
        decode = {"Q2_K": _q2_k, "Q3_K": _q3_k, "Q6_K": _q6_k}[type_.name]
        return _rounded(decode(b).reshape(-1, GROUP), ROUNDED_BITS[type_.name])
    return _q4_k_or_q5_k(b, fifth_bit=type_.name == "Q5_K")


def pack(levels: mx.array, bits: int, num_rows: int) -> mx.array:
    """Packs levels end to end from the lowest bit, into the 32-bit words of each row."""
    eights = levels.reshape(-1, 8)  # eight levels fill `bits` bytes
    packed = []
    for byte in range(bits):
        shifts = {index: bits * index - 8 * byte for index in range(8)}
        parts = [_shifted(eights[:, index], shift) for index, shift in shifts.items() if -bits < shift < 8]
        packed.append(sum(parts[1:], parts[0]))
    return mx.stack(packed, 1).reshape(num_rows, -1).view(mx.uint32)


def _shifted(values: mx.array, shift: int) -> mx.array:
    return values << shift if shift >= 0 else values >> -shift


def _half(blocks: mx.array, at: int) -> mx.array:
    return mx.contiguous(blocks[:, at : at + 2]).view(mx.float16).astype(mx.float32)


def _fields(data: mx.array, bits: int, run: int) -> mx.array:
    """Each run of bytes gives its lowest fields first, then the next: [n, bytes] to [n, 8 / bits x bytes]."""
    runs = data.reshape(len(data), -1, run)
    mask = (1 << bits) - 1
    return mx.stack([runs >> shift & mask for shift in range(0, 8, bits)], 2).reshape(len(data), -1)


def _centred(levels: mx.array, scales: mx.array, zero: int) -> Groups:
    return Groups(levels, scales, -zero * scales)


def _non_linear(nibbles: mx.array, scales: mx.array) -> Groups:
    """IQ4's 16 uneven levels are all among the 256 even ones."""
    table = mx.array([level + 128 for level in IQ4_LEVELS], mx.uint8)
    return _centred(table[_fields(nibbles, 4, 16)], scales, 128)


def _q2_k(b: mx.array) -> mx.array:
    scales = (b[:, :16] & 15) * _half(b, 80)
    minimums = (b[:, :16] >> 4) * _half(b, 82)
    return _fields(b[:, 16:80], 2, 32).reshape(-1, 16) * scales.reshape(-1, 1) - minimums.reshape(-1, 1)


def _q3_k(b: mx.array) -> mx.array:
    levels = (_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2).astype(mx.float32) - 4
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4).astype(mx.float32) - 32
    return levels.reshape(-1, 16) * (scales * _half(b, 108)).reshape(-1, 1)


def _q6_k(b: mx.array) -> mx.array:
    levels = (_fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4).astype(mx.float32) - 32
    scales = mx.contiguous(b[:, 192:208]).view(mx.int8) * _half(b, 208)
    return levels.reshape(-1, 16) * scales.reshape(-1, 1)


def _rounded(values: mx.array, bits: int) -> Groups:
    """Rounds each row of values to even steps over its range."""
    lowest = values.min(1, keepdims=True)
    step = (values.max(1, keepdims=True) - lowest) / (2**bits - 1)
    rounded = mx.round((values - lowest) / mx.maximum(step, 1e-30))
    return Groups(rounded.astype(mx.uint8), step, lowest)


def _q4_k_or_q5_k(b: mx.array, fifth_bit: bool) -> Groups:
    """The last four groups have a nibble each of scale and minimum, and borrow two bits from the first four."""
    first = b[:, 4:12].reshape(-1, 2, 4)
    last = _fields(b[:, 12:16], 4, 4).reshape(-1, 2, 4) | first >> 6 << 4
    six_bits = mx.concatenate([first & 63, last], 2)
    levels = _fields(b[:, -128:], 4, 32)
    if fifth_bit:
        levels = levels | _fields(b[:, 16:48], 1, 32) << 4
    return Groups(levels, six_bits[:, 0] * _half(b, 0), -(six_bits[:, 1] * _half(b, 2)))
