"""From the release's tensor names and conventions to GGUF's, which the model uses in memory."""

import numpy as np
from numpy.typing import NDArray

from qwenlet.core.config import LLAMA_LIKE, DeltaConfig, ModelConfig, is_matrix
from qwenlet.core.tensors import Bytes, StoredTensor

IN_LAYER = {
    "attn_norm": "input_layernorm.weight",
    "post_attention_norm": "post_attention_layernorm.weight",
    "ffn_gate": "mlp.gate_proj.weight",
    "ffn_up": "mlp.up_proj.weight",
    "ffn_down": "mlp.down_proj.weight",
    "ffn_gate_inp": "mlp.gate.weight",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate.weight",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj.weight" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
    "attn_q": "self_attn.q_proj.weight",
    "attn_k": "self_attn.k_proj.weight",
    "attn_v": "self_attn.v_proj.weight",
    "attn_output": "self_attn.o_proj.weight",
    "attn_q_norm": "self_attn.q_norm.weight",
    "attn_k_norm": "self_attn.k_norm.weight",
    "attn_qkv": "linear_attn.in_proj_qkv.weight",
    "attn_gate": "linear_attn.in_proj_z.weight",
    "ssm_alpha": "linear_attn.in_proj_a.weight",
    "ssm_beta": "linear_attn.in_proj_b.weight",
    "ssm_conv1d": "linear_attn.conv1d.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm.weight",
    "ssm_out": "linear_attn.out_proj.weight",
}
AROUND_MTP = {
    "nextn.eh_proj": "mtp.fc.weight",
    "nextn.enorm": "mtp.pre_fc_norm_embedding.weight",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm": "mtp.norm.weight",
}
OUTSIDE_LAYERS = {"token_embd": "embed_tokens.weight", "output_norm": "norm.weight"}


def release_name(config: ModelConfig, name: str, prefix: str) -> str:
    """What the release calls a tensor. `prefix` begins the text model's names, as `model.language_model.` does."""
    if name == "output":
        return "lm_head.weight"
    if name in OUTSIDE_LAYERS:
        return prefix + OUTSIDE_LAYERS[name]
    _, layer, part = name.split(".", 2)
    if int(layer) == config.num_layers:
        return AROUND_MTP.get(part) or f"mtp.layers.0.{IN_LAYER[part]}"
    return f"{prefix}layers.{layer}.{IN_LAYER[part]}"


def gate_and_up(fused: StoredTensor, size: int) -> tuple[StoredTensor, StoredTensor]:
    """Splits a stack in which each expert has `size` rows of its gate, and then as many of its up projection."""
    rows = np.arange(fused.num_rows).reshape(-1, 2, size)
    return fused.take(rows[:, 0].reshape(-1)), fused.take(rows[:, 1].reshape(-1))


def with_rotary_rows(config: ModelConfig, name: str, tensor: StoredTensor, paired: bool) -> StoredTensor:
    """Puts dimensions that turn together side by side, as in llama.cpp's files, or from there half a head apart."""
    if config.architecture not in LLAMA_LIKE or not name.endswith(("attn_q", "attn_k")):
        return tensor
    half = config.attention.head_size // 2
    heads = np.arange(tensor.num_rows).reshape((-1, 2, half) if paired else (-1, half, 2))
    return tensor.take(heads.swapaxes(1, 2).reshape(-1))


def from_release(config: ModelConfig, name: str, tensor: StoredTensor) -> StoredTensor:
    """A tensor of the release in GGUF's conventions: value heads reordered, the decay as -exp, and norms plus 1."""
    delta = config.delta
    if not delta:
        return tensor
    part = name.rsplit(".", 1)[-1]
    if part in ("attn_qkv", "ssm_conv1d"):
        return tensor.take(_tiled(delta, delta.value_size, after=2 * delta.key_width))
    if part in ("attn_gate", "ssm_alpha", "ssm_beta"):
        return tensor.take(_tiled(delta, tensor.num_rows // delta.num_value_heads))
    if part == "ssm_out":
        return _with_column_groups(tensor, _tiled(delta, 1))
    if part == "ssm_a":
        return StoredTensor.of(-np.exp(tensor.floats()[_tiled(delta, 1)]))
    if part == "ssm_dt":
        return StoredTensor.of(tensor.floats()[_tiled(delta, 1)])
    if not is_matrix(name, tensor.shape) and part != "ssm_norm":
        return StoredTensor.of(tensor.floats() + 1)
    return tensor


def _tiled(delta: DeltaConfig, size: int, after: int = 0) -> NDArray[np.integer]:
    """GGUF's order of rows, for value heads of `size` rows that follow `after` rows which stay.

    The release groups value heads by their key head. GGUF orders them so that head v reads key head v % keys.
    """
    grouped = np.arange(delta.num_value_heads * size).reshape(delta.num_key_heads, -1, size)
    return np.concatenate((np.arange(after), after + grouped.swapaxes(0, 1).reshape(-1)))


def _with_column_groups(tensor: StoredTensor, order: NDArray[np.integer]) -> StoredTensor:
    """The tensor with its columns cut into equal groups, and those in this order."""

    def reorder(rows: Bytes) -> Bytes:
        return rows.reshape(len(rows), len(order), -1).take(order, axis=1).reshape(rows.shape)

    return tensor.mapped(tensor.type, reorder)
