"""Which type each tensor gets."""

import math

from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.tensors import BF16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, TensorType

# For most matrices, for the DeltaNet's two projections, and for the sensitive ones in the sensitive layers.
TYPES = {
    "q8_0": (Q8_0, Q8_0, Q8_0),
    "q6_k": (Q6_K, Q6_K, Q6_K),
    "q5_k_m": (Q5_K, Q6_K, Q6_K),
    "q4_k_m": (Q4_K, Q5_K, Q6_K),
    "q4_0": (Q4_0, Q5_K, Q4_K),
    "bf16": (BF16, BF16, BF16),
}
RECIPES = tuple(TYPES)
NARROW = {Q4_K: Q5_0, Q5_K: Q5_0, Q6_K: Q8_0}  # for rows that do not fill blocks of 256


def default_recipe(config: ModelConfig) -> str:
    """Models up to the 2B's size lose most at 4 bits."""
    return "q8_0" if sum(map(math.prod, config.tensor_shapes().values())) < 2.5e9 else "q4_k_m"


def type_for(recipe: str, config: ModelConfig, name: str, shape: tuple[int, ...]) -> TensorType:
    part = name.rsplit(".", 1)[-1]
    if not is_matrix(name, shape) or shape[1] % Q8_0.block_values or part.startswith("ffn_gate_inp"):
        return F32
    usual, recurrent, sensitive = TYPES[recipe]
    chosen = usual
    if usual in (BF16, Q8_0):
        return usual
    if part in ("ssm_alpha", "ssm_beta", "eh_proj"):  # tiny, and an error in a gate is carried along the sequence
        return Q8_0
    if name == config.head_name:
        chosen = Q6_K
    elif part in ("attn_qkv", "ssm_out"):
        chosen = recurrent
    elif usual == Q5_K and part in ("attn_k", "attn_v"):
        chosen = sensitive
    elif part.startswith(("ffn_down", "attn_v")):  # the first and last eighth of the layers, and every third between
        layer, eighth = int(name.split(".")[1]), config.num_layers // 8
        if not eighth <= layer < config.num_layers - eighth or (layer - eighth) % 3 == 2:
            chosen = sensitive
    if shape[1] % chosen.block_values == 0:
        return chosen
    return Q4_0 if usual == Q4_0 and chosen == Q4_K else NARROW[chosen]
