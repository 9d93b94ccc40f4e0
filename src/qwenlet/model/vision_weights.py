"""Puts a vision tower's weights on a backend: padded as the kernels want, and rounded a few rows at a time.

They get 12 bits, or 16 where a backend lacks that type. With 8, a trained tower errs by 2% or more. That error is
spread over all of its products, so smoothing outliers away, as the encoders do, leaves most of it.
"""

from dataclasses import dataclass

import numpy as np

from qwenlet.core.errors import ModelError
from qwenlet.core.ops import Backend, Matrix, Vector
from qwenlet.core.tensors import F16, F32, Q12, Bytes, Floats, Quantize, StoredTensor, from_floats, to_floats
from qwenlet.core.vision import VisionCheckpoint

LAYER_PARTS = ("ln1", "attn_q", "attn_k", "attn_v", "attn_out", "ln2", "ffn_up", "ffn_down")
HEAD_MULTIPLE = 32


@dataclass(frozen=True)
class Affine:
    """The weight and the bias of a linear layer or of a layer norm."""

    weight: Matrix | Vector
    bias: Vector


@dataclass(frozen=True)
class _Padding:
    """Zeros that bring each of some equal groups to a multiple."""

    groups: int = 1
    multiple: int = 1

    def apply(self, values: Floats) -> Floats:
        """Pads the last axis."""
        grouped = values.reshape(*values.shape[:-1], self.groups, -1)
        missing = -grouped.shape[-1] % self.multiple
        if not missing:
            return values
        widths = [(0, 0)] * values.ndim + [(0, missing)]
        return np.pad(grouped, widths).reshape(*values.shape[:-1], -1)


_UNPADDED = _Padding()
_WHOLE_PANELS = _Padding(multiple=32)  # as a bias must be


@dataclass(frozen=True)
class _Change:
    """What is done to a linear layer at loading."""

    rows: _Padding = _UNPADDED
    columns: _Padding = _UNPADDED
    factor: float = 1.0


def padded_head_size(checkpoint: VisionCheckpoint) -> int:
    """The size of a head in the loaded tower."""
    size = checkpoint.width // checkpoint.num_heads
    return size + -size % HEAD_MULTIPLE


def load_tower(backend: Backend, checkpoint: VisionCheckpoint, quantize: Quantize | None) -> dict[str, Affine]:
    """Returns every layer and norm by its name. Without `quantize`, the matrices are in F32."""
    names = ["patch_embd", "post_ln", "mm.0", "mm.2"]
    names += [f"blk.{layer}.{part}" for layer in range(checkpoint.num_layers) for part in LAYER_PARTS]
    weights = {}
    biases = {}
    matrices = {}
    for name in names:
        weight = checkpoint.stored(f"{name}.weight")
        bias = _finite(name, checkpoint.read(f"{name}.bias"))
        if len(weight.shape) == 1:
            weights[name] = backend.vector(_finite(name, weight.floats()))
            biases[name] = backend.vector(bias)
            continue
        change = _change_to(name, checkpoint)
        matrices[name] = _rounded(_changed(name, weight, change), backend, quantize)
        biases[name] = backend.vector(_WHOLE_PANELS.apply(change.rows.apply(bias * change.factor)))
    weights.update(zip(matrices, backend.matrices(list(matrices.values()))))
    return {name: Affine(weights[name], biases[name]) for name in names}


def _change_to(name: str, checkpoint: VisionCheckpoint) -> _Change:
    heads = _Padding(checkpoint.num_heads, HEAD_MULTIPLE)
    blocks = _Padding(multiple=Q12.block_values)
    # Attention divides by the root of the padded size.
    query_factor = (padded_head_size(checkpoint) * checkpoint.num_heads / checkpoint.width) ** 0.5
    by_part = {
        "attn_q": _Change(rows=heads, factor=query_factor),
        "attn_k": _Change(rows=heads),
        "attn_v": _Change(rows=heads),
        "attn_out": _Change(columns=heads),
        "ffn_up": _Change(rows=blocks),
        "ffn_down": _Change(columns=blocks),
    }
    return by_part.get(name.rpartition(".")[2], _Change())


def _changed(name: str, stored: StoredTensor, change: _Change) -> StoredTensor:
    """The matrix in F32, changed and checked as it is read."""
    is_stored_row = change.rows.apply(np.ones(stored.shape[0], np.float32))
    is_stored_column = change.columns.apply(np.ones(stored.shape[1], np.float32))
    places = np.flatnonzero(is_stored_row)

    def read(first: int, last: int) -> Bytes:
        rows = np.zeros((last - first, stored.shape[1]), np.float32)
        begin, end = np.searchsorted(places, (first, last)).tolist()
        if begin < end:
            rows[places[begin:end] - first] = _finite(name, to_floats(stored.read(begin, end), stored.type))
        rows *= change.factor
        return from_floats(change.columns.apply(rows), F32)

    return StoredTensor(F32, (len(is_stored_row), len(is_stored_column)), read)


def _rounded(stored: StoredTensor, backend: Backend, quantize: Quantize | None) -> StoredTensor:
    if not quantize:
        return stored
    takes_q12 = backend.layout == "native" and stored.shape[1] % Q12.block_values == 0
    return stored.quantized(Q12 if takes_q12 else F16, quantize)


def _finite(name: str, values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise ModelError(f"The vision tower's {name} has values that are not finite. Download it again.")
    return values
