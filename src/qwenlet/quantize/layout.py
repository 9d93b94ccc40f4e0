"""A checkpoint and a vision tower as the settings and tensors of the GGUF files that llama.cpp reads."""

from dataclasses import replace
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.core.config import ModelConfig
from qwenlet.core.tensors import F16, F32, Bytes, Floats, StoredTensor, from_floats
from qwenlet.core.vision import PATCH, VisionCheckpoint
from qwenlet.quantize.recipes import RECIPES

Layout = tuple[dict[str, Any], dict[str, StoredTensor]]


def _dimensions(config: ModelConfig) -> dict[str, Any]:
    attention, rope, delta, experts = config.attention, config.rope, config.delta, config.experts
    keys: dict[str, Any] = {
        "block_count": config.num_layers + config.has_mtp,
        "context_length": config.context,
        "embedding_length": config.hidden_size,
        "expert_shared_feed_forward_length" if experts else "feed_forward_length": config.ffn_size,
        "attention.head_count": attention.num_heads,
        "attention.head_count_kv": attention.num_kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": config.epsilon,
        "rope.freq_base": rope.base,
        "rope.dimension_count": attention.rotary_size,
    }
    if rope.yarn_factor > 1:
        scaling = {"type": "yarn", "factor": rope.yarn_factor, "original_context_length": rope.trained_context}
        keys |= {f"rope.scaling.{key}": value for key, value in scaling.items()}
    if config.has_mtp:
        keys["nextn_predict_layers"] = 1
    if delta:
        keys["rope.dimension_sections"] = [*(len(range(axis, attention.rotary_size // 2, 3)) for axis in range(3)), 0]
        keys["attention.recurrent_layers"] = [*config.recurrent, *[False] * config.has_mtp]
        keys["full_attention_interval"] = (*config.recurrent, False).index(False) + 1
        keys |= {"ssm.conv_kernel": delta.conv_width, "ssm.state_size": delta.key_size}
        keys |= {"ssm.group_count": delta.num_key_heads, "ssm.time_step_rank": delta.num_value_heads}
        keys["ssm.inner_size"] = delta.value_width
    if experts:
        keys |= {"expert_count": experts.num_experts, "expert_used_count": experts.num_used}
        keys["expert_feed_forward_length"] = experts.ffn_size
    return keys


def model_layout(checkpoint: Checkpoint, name: str, recipe: str) -> Layout:
    config = checkpoint.config
    architecture = config.architecture + "moe" * bool(config.experts)
    settings: dict[str, Any] = {"general.architecture": architecture, "general.type": "model", "general.name": name}
    settings |= {"general.file_type": RECIPES[recipe].file_type, "general.quantization_version": 2}
    settings |= {"general.finetune": "Base"} if checkpoint.chat_template is None else {}
    settings |= {f"{architecture}.{key}": value for key, value in _dimensions(config).items()}
    words = checkpoint.load_tokenizer().gguf_settings(config.vocab_size)
    settings |= {f"tokenizer.ggml.{key}": value for key, value in words.items()}
    settings |= {"tokenizer.chat_template": checkpoint.chat_template} if checkpoint.chat_template else {}
    tensors = {}
    if config.rope.divisors:
        tensors["rope_freqs.weight"] = StoredTensor.of(np.array(config.rope.divisors, np.float32))
    for ours, tensor in checkpoint.tensors.items():
        part = ours.rsplit(".", 1)[-1]
        if architecture == "llama" and part in ("attn_q", "attn_k"):  # the dimensions that turn together, side by side
            halves = np.arange(tensor.num_rows).reshape(-1, 2, config.attention.head_size // 2)
            tensor = tensor.take(halves.swapaxes(1, 2).reshape(-1))
        elif config.experts and part.endswith("_exps"):
            count = config.experts.num_experts
            tensor = replace(tensor, shape=(count, tensor.num_rows // count, tensor.shape[1]))
        elif part == "ffn_gate_inp_shexp":
            tensor = replace(tensor, shape=tensor.shape[1:])
        theirs = ours if config.delta else ours.replace("post_attention_norm", "ffn_norm")
        tensors[theirs + {"ssm_a": "", "ssm_dt": ".bias"}.get(part, ".weight")] = tensor
    return settings, tensors


def mmproj_layout(tower: VisionCheckpoint, name: str, text_width: int) -> Layout:
    keys = {
        "projection_dim": text_width,
        "image_size": 48 * PATCH,
        "patch_size": PATCH,
        "embedding_length": tower.width,
        "feed_forward_length": tower.ffn_size,
        "block_count": tower.num_layers,
        "attention.head_count": tower.num_heads,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "spatial_merge_size": 2,
        "is_deepstack_layers": [False] * tower.num_layers,
    }
    for kind, bounds in (("image", tower.image_pixels), ("video", tower.video_pixels)):
        if bounds != getattr(VisionCheckpoint, f"{kind}_pixels"):
            keys |= {f"{kind}_min_pixels": bounds[0], f"{kind}_max_pixels": bounds[1]}
    settings = {"general.architecture": "clip", "general.type": "mmproj", "general.name": name, "general.file_type": 1}
    settings |= {"clip.has_vision_encoder": True, "clip.projector_type": "qwen3vl_merger", "clip.use_gelu": True}
    settings |= {f"clip.vision.{key}": value for key, value in keys.items()}

    def stored(values: Floats, halved: bool) -> StoredTensor:
        type_ = F16 if halved else F32
        rows: Bytes = from_floats(values.reshape(-1, values.shape[-1]), type_)
        return StoredTensor(type_, values.shape, lambda first, last: rows[first:last])

    frames = tower.read("patch_embd.weight").reshape(tower.width, 3, 2, PATCH, PATCH)
    tensors = {
        "v.patch_embd.weight": stored(frames[:, :, 0], True),
        "v.patch_embd.weight.1": stored(frames[:, :, 1], True),
    }
    tensors |= {f"v.{one}": stored(tower.read(one), False) for one in ("patch_embd.bias", "position_embd.weight")}
    parts = "ln1", "attn_qkv", "attn_out", "ln2", "ffn_up", "ffn_down"
    for module in [*(f"blk.{i}.{part}" for i in range(tower.num_layers) for part in parts), "post_ln", "mm.0", "mm.2"]:
        for kind in ("weight", "bias"):
            sources = [module.replace("qkv", part) for part in "qkv"] if "qkv" in module else [module]
            values = np.concatenate([tower.read(f"{source}.{kind}") for source in sources])
            tensors[f"{'v.' * (not module.startswith('mm'))}{module}.{kind}"] = stored(values, values.ndim > 1)
    return settings, tensors
