"""Which type each tensor gets."""

import math

from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.tensors import F32, Q4_K, Q5_K, Q6_K, Q8_0, TensorType

RECIPES = ("q8_0", "q6_k", "q4_k_m")


def default_recipe(config: ModelConfig) -> str:
    """Models up to the 2B's size lose most at 4 bits."""
    return "q8_0" if sum(map(math.prod, config.tensor_shapes().values())) < 2.5e9 else "q4_k_m"


def type_for(recipe: str, config: ModelConfig, name: str, shape: tuple[int, ...]) -> TensorType:
    if not is_matrix(name, shape) or shape[1] % Q8_0.block_values:
        return F32
    part = name.rsplit(".", 1)[-1]
    # The gates are tiny, and an error in them is carried along the whole sequence.
    if recipe == "q8_0" or part in ("ssm_alpha", "ssm_beta", "eh_proj") or shape[1] % Q6_K.block_values:
        return Q8_0
    if recipe == "q6_k" or name == config.head_name:
        return Q6_K
    if part in ("ffn_down", "attn_v"):  # the first and last eighth of the layers, and every third between
        layer, eighth = int(name.split(".")[1]), config.num_layers // 8
        if not eighth <= layer < config.num_layers - eighth or (layer - eighth) % 3 == 2:
            return Q6_K
    return Q5_K if part in ("attn_qkv", "ssm_out") else Q4_K
