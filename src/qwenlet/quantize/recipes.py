"""Which type each tensor gets."""

import math
from dataclasses import dataclass
from typing import NoReturn

from qwenlet.checkpoint.base import Checkpoint, Shape
from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.tensors import BF16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, StoredTensor, TensorType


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
