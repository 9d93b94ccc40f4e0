"""Which type each tensor gets, and quantizing it to that a few rows at a time, as it is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.checkpoint.base import Checkpoint, Shape
from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.errors import ModelError
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.tensors import (
    BF16,
    F32,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_K,
    Q6_K,
    Q8_0,
    TUNED_TYPES,
    Bytes,
    Floats,
    StoredTensor,
    TensorType,
    to_floats,
)
from qwenlet.quantize.writing import size_of

SPARE_BITS = 1.75  # with this many more, rounding a weight again adds less than a tenth to its squared error


@dataclass(frozen=True)
class QuantRecipe:
    usual: TensorType
    recurrent: TensorType  # for the DeltaNet's two large projections
    sensitive: TensorType  # for ffn_down and attn_v in the sensitive layers
    file_type: int  # llama.cpp's number for it


RECIPES = {
    "q8_0": QuantRecipe(Q8_0, Q8_0, Q8_0, file_type=7),
    "q6_k": QuantRecipe(Q6_K, Q6_K, Q6_K, file_type=18),
    "q5_k_m": QuantRecipe(Q5_K, Q6_K, Q6_K, file_type=17),
    "q4_k_m": QuantRecipe(Q4_K, Q5_K, Q6_K, file_type=15),
    "q4_0": QuantRecipe(Q4_0, Q5_K, Q4_K, file_type=2),
    "bf16": QuantRecipe(BF16, BF16, BF16, file_type=32),
}
NARROW = {Q4_K: Q5_0, Q5_K: Q5_0, Q6_K: Q8_0}  # for rows that do not fill blocks of 256
SMALL_MODEL_PARAMETERS = 2.5e9


def default_recipe(config: ModelConfig) -> str:
    """8 bits for models up to the 2B's size, which lose most at 4, and 4 bits above."""
    num_parameters = sum(math.prod(shape) for shape in config.tensor_shapes().values())
    return "q8_0" if num_parameters < SMALL_MODEL_PARAMETERS else "q4_k_m"


def type_for(recipe: str, config: ModelConfig, name: str, shape: Shape) -> TensorType:
    """The type of one tensor under a recipe."""
    is_router = "ffn_gate_inp" in name
    if not is_matrix(name, shape) or shape[1] % Q8_0.block_values or is_router:
        return F32
    chosen = _preferred_type(RECIPES[recipe], config, name)
    if shape[1] % chosen.block_values == 0:
        return chosen
    if recipe == "q4_0" and chosen == Q4_K:
        return Q4_0
    return NARROW[chosen]


def outline(config: ModelConfig, recipe: str) -> Checkpoint:
    """A checkpoint that has only its types and shapes, to be measured before its weights are here."""

    def absent(*_: int) -> NoReturn:
        raise AssertionError("an outline has no files")

    shapes = config.tensor_shapes()
    tensors = {
        name: StoredTensor(type_for(recipe, config, name, shape), shape, absent) for name, shape in shapes.items()
    }
    return Checkpoint(config, tensors, [], absent, None)


def _preferred_type(recipe: QuantRecipe, config: ModelConfig, name: str) -> TensorType:
    part = name.rsplit(".", 1)[-1]
    if recipe.usual in (BF16, Q8_0):
        return recipe.usual
    if part in ("ssm_alpha", "ssm_beta", "eh_proj"):  # tiny, and an error in a gate is carried along the sequence
        return Q8_0
    if name == config.head_name:
        return Q6_K
    if part in ("attn_qkv", "ssm_out"):
        return recipe.recurrent
    if recipe.usual == Q5_K and part in ("attn_k", "attn_v"):
        return recipe.sensitive
    if part.startswith(("ffn_down", "attn_v")) and _is_sensitive(int(name.split(".")[1]), config.num_layers):
        return recipe.sensitive
    return recipe.usual


def _is_sensitive(layer: int, num_layers: int) -> bool:
    """The first and last eighth of the layers are, and every third between."""
    eighth = num_layers // 8
    return layer < eighth or layer >= num_layers - eighth or (layer - eighth) % 3 == 2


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
