"""From the release's tensor names and conventions to GGUF's, which the model uses in memory."""

import numpy as np
from numpy.typing import NDArray

from qwenlet.core.config import DeltaConfig, ModelConfig, is_matrix
from qwenlet.core.tensors import StoredTensor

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


def release_name(config: ModelConfig, name: str, prefix: str) -> str:
    """`prefix` is what the text model's names start with, such as `model.language_model.`."""
    if not name.startswith("blk."):
        outside = {"token_embd": f"{prefix}embed_tokens", "output_norm": f"{prefix}norm", "output": "lm_head"}
        return f"{outside[name]}.weight"
    _, layer, part = name.split(".", 2)
    if int(layer) == config.num_layers:
        return AROUND_MTP.get(part) or f"mtp.layers.0.{IN_LAYER[part]}"
    return f"{prefix}layers.{layer}.{IN_LAYER[part]}"


def gate_and_up(fused: StoredTensor, size: int) -> list[StoredTensor]:
    """Each expert has `size` rows of one and then of the other."""
    rows = np.arange(fused.num_rows).reshape(-1, 2, size)
    return [fused.take(rows[:, half].reshape(-1)) for half in range(2)]


def _tiled(delta: DeltaConfig, size: int, after: int = 0) -> NDArray[np.integer]:
    """The release groups value heads by their key head. GGUF orders them so that head v reads key head v % keys."""
    grouped = np.arange(delta.num_value_heads * size).reshape(delta.num_key_heads, -1, size)
    return np.concatenate((np.arange(after), after + grouped.swapaxes(0, 1).reshape(-1)))


def from_release(config: ModelConfig, name: str, tensor: StoredTensor) -> StoredTensor:
    delta, part = config.delta, name.rsplit(".", 1)[-1]
    if not delta:
        return tensor
    if part in ("attn_qkv", "ssm_conv1d"):
        return tensor.take(_tiled(delta, delta.value_size, after=2 * delta.key_width))
    if part in ("attn_gate", "ssm_alpha", "ssm_beta"):
        return tensor.take(_tiled(delta, tensor.num_rows // delta.num_value_heads))
    if part == "ssm_out":
        heads = _tiled(delta, 1)
        return tensor.mapped(
            tensor.type, lambda rows: rows.reshape(len(rows), len(heads), -1).take(heads, axis=1).reshape(rows.shape)
        )
    if part in ("ssm_a", "ssm_dt"):
        values = tensor.floats()[_tiled(delta, 1)]
        return StoredTensor.of(-np.exp(values) if part == "ssm_a" else values)
    if not is_matrix(name, tensor.shape) and part != "ssm_norm":
        return StoredTensor.of(tensor.floats() + 1)
    return tensor
