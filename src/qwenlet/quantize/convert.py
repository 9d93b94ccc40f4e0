"""Quantizes a checkpoint a few rows at a time, as its tensors are read."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.core.config import is_matrix
from qwenlet.core.errors import ModelError
from qwenlet.core.report import notice
from qwenlet.core.tensors import Q8_0, TUNED_TYPES, Bytes, Floats, StoredTensor, TensorType, to_floats
from qwenlet.quantize.recipes import type_for


def converted(name: str, tensor: StoredTensor, type_: TensorType, importance: Floats | None = None) -> StoredTensor:
    """The tensor in another type. `importance` weighs its columns; without it, Q8_0 takes the quick way."""

    def convert(rows: Bytes) -> Bytes:
        values = to_floats(rows, tensor.type)
        if not np.isfinite(values).all():
            raise ModelError(f"The tensor {name} has values that are not finite. Download or export the model again.")
        return quantize_rows(type_, values, importance)

    return tensor.mapped(type_, convert)


def with_tuned_types(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with Q8_0 for each matrix of a type that has no kernel."""
    untuned = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if tensor.type not in TUNED_TYPES and is_matrix(name, tensor.shape)
    }
    if not untuned:
        return checkpoint
    types = ", ".join(sorted({tensor.type.name for tensor in untuned.values()}))
    notice("%d tensors are %s, which has no tuned kernel. They run as Q8_0, in more memory.", len(untuned), types)
    changed = {name: converted(name, tensor, Q8_0) for name, tensor in untuned.items()}
    return replace(checkpoint, tensors={**checkpoint.tensors, **changed})


def planned(checkpoint: Checkpoint, recipe: str, importance: Mapping[str, Floats] | None = None) -> Checkpoint:
    """The checkpoint in the recipe's types. Nothing is computed until its tensors are read."""
    importance = importance or {}
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        type_ = type_for(recipe, checkpoint.config, name, tensor.shape)
        weights = importance.get(name, np.ones(tensor.shape[-1], np.float32))
        tensors[name] = converted(name, tensor, type_, weights)
    return replace(checkpoint, tensors=tensors)
