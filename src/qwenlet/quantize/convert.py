"""Quantizes a checkpoint a few rows at a time, as its tensors are read."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.core.config import is_matrix
from qwenlet.core.errors import ModelError
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.tensors import Q4_K, Q5_K, Q6_K, Q8_0, TUNED_TYPES, Bytes, Floats, StoredTensor, TensorType, to_floats
from qwenlet.quantize.recipes import type_for
from qwenlet.quantize.writing import size_of

SPARE_BITS = 1.75  # with this many more, rounding a weight again adds less than a tenth to its squared error


def converted(name: str, tensor: StoredTensor, type_: TensorType, importance: Floats | None = None) -> StoredTensor:
    """The tensor in another type. `importance` weighs its columns; without it, Q8_0 takes the quick way."""

    def convert(rows: Bytes) -> Bytes:
        values = to_floats(rows, tensor.type)
        if not np.isfinite(values).all():
            raise ModelError(f"The tensor {name} has values that are not finite. Download or export the model again.")
        return quantize_rows(type_, values, importance)

    return tensor.mapped(type_, convert)


def tuned_type_for(tensor: StoredTensor) -> TensorType:
    """The smallest type that qwenlet writes and that keeps the quality of this matrix."""
    for type_ in (Q4_K, Q5_K, Q6_K):
        if type_.bits >= tensor.type.bits + SPARE_BITS and tensor.shape[-1] % type_.block_values == 0:
            return type_
    return Q8_0


def tuned_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Each matrix of a type that has no kernel, in one that has. The user is told what that costs."""
    untuned = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if tensor.type not in TUNED_TYPES and is_matrix(name, tensor.shape)
    }
    tuned = {name: converted(name, tensor, tuned_type_for(tensor)) for name, tensor in untuned.items()}
    if tuned:
        notice(
            "%d tensors are %s, which has no tuned kernel. They run as %s, so the weights take %s instead of %s.",
            len(tuned),
            _type_names(untuned),
            _type_names(tuned),
            human_bytes(size_of({**checkpoint.tensors, **tuned})),
            human_bytes(size_of(checkpoint.tensors)),
        )
    return tuned


def with_tuned_types(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with only types that have kernels. The others are converted as they are read."""
    return replace(checkpoint, tensors={**checkpoint.tensors, **tuned_tensors(checkpoint)})


def _type_names(tensors: Mapping[str, StoredTensor]) -> str:
    return ", ".join(sorted({tensor.type.name for tensor in tensors.values()}))


def planned(checkpoint: Checkpoint, recipe: str, importance: Mapping[str, Floats] | None = None) -> Checkpoint:
    """The checkpoint in the recipe's types. Nothing is computed until its tensors are read."""
    importance = importance or {}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        type_ = type_for(recipe, checkpoint.config, name, tensor.shape)
        weights = importance.get(name, np.ones(tensor.shape[-1], np.float32))
        tensors[name] = converted(name, tensor, type_, weights)
    return replace(checkpoint, tensors=tensors)
