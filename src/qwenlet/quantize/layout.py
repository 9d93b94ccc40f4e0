"""A checkpoint and a vision tower as the settings and tensors of the GGUF files that llama.cpp reads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.gguf_config import smollm3_skipped_layers
from qwenlet.checkpoint.names import with_rotary_rows
from qwenlet.checkpoint.vision import POSITION_GRID
from qwenlet.core.config import DeltaConfig, ModelConfig, SkippingRopeConfig
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import F16, F32, Floats, StoredTensor, TensorType, from_floats
from qwenlet.core.vision import PATCH, VisionCheckpoint
from qwenlet.quantize.convert import RECIPES

ENDINGS = {"ssm_a": "", "ssm_dt": ".bias"}  # every other tensor's name ends in .weight
TOWER_LAYER = ("ln1", "attn_qkv", "attn_out", "ln2", "ffn_up", "ffn_down")

Metadata = dict[str, Any]


@dataclass(frozen=True)
class GgufLayout:
    """What one GGUF file holds."""

    settings: Metadata
    tensors: dict[str, StoredTensor]


def model_layout(checkpoint: Checkpoint, name: str, recipe: str) -> GgufLayout:
    """The main file of a model whose tensors already have the recipe's types."""
    config = checkpoint.config
    architecture = f"{config.architecture}moe" if config.experts else config.architecture
    settings: Metadata = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": name,
        "general.file_type": RECIPES[recipe].file_type,
        "general.quantization_version": 2,
    }
    if checkpoint.chat_template is None:
        settings["general.finetune"] = "Base"
    settings |= _prefixed(architecture, _dimensions(config))
    settings |= _prefixed("tokenizer.ggml", checkpoint.load_tokenizer().gguf_settings(config.vocab_size))
    if checkpoint.chat_template:
        settings["tokenizer.chat_template"] = checkpoint.chat_template
    if isinstance(config.rope, SkippingRopeConfig):
        settings["tokenizer.ggml.add_bos_token"] = False  # SmolLM3 has Llama 3's tokenizer, but not its first token
        if config.rope.skipped_layers != smollm3_skipped_layers(config.num_layers):
            raise ModelError("GGUF cannot hold this model's no_rope_layers, only every fourth. Use its safetensors.")

    tensors = {}
    if config.rope.divisors:
        tensors["rope_freqs.weight"] = StoredTensor.of(np.array(config.rope.divisors, np.float32))
    for ours, tensor in checkpoint.tensors.items():
        part = ours.rsplit(".", 1)[-1]
        theirs = ours if config.delta else ours.replace("post_attention_norm", "ffn_norm")
        tensors[theirs + ENDINGS.get(part, ".weight")] = _arranged(config, part, tensor)
    return GgufLayout(settings, tensors)


def mmproj_layout(tower: VisionCheckpoint, name: str, text_width: int) -> GgufLayout:
    """The file of a vision tower, with its matrices in F16."""
    settings: Metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": name,
        "general.file_type": 1,
        "clip.has_vision_encoder": True,
        "clip.projector_type": "qwen3vl_merger",
        "clip.use_gelu": True,
    }
    settings |= _prefixed("clip.vision", _tower_dimensions(tower, text_width))

    frames = tower.read("patch_embd.weight").reshape(tower.width, 3, 2, PATCH, PATCH)
    tensors = {
        "v.patch_embd.weight": _stored(frames[:, :, 0], F16),
        "v.patch_embd.weight.1": _stored(frames[:, :, 1], F16),
        "v.patch_embd.bias": _stored(tower.read("patch_embd.bias"), F32),
        "v.position_embd.weight": _stored(tower.read("position_embd.weight"), F32),
    }
    layer_modules = [f"blk.{layer}.{part}" for layer in range(tower.num_layers) for part in TOWER_LAYER]
    for module in [*layer_modules, "post_ln", "mm.0", "mm.2"]:
        theirs = module if module.startswith("mm.") else f"v.{module}"
        sources = [module.replace("qkv", part) for part in "qkv"] if "qkv" in module else [module]
        for kind in ("weight", "bias"):
            values = np.concatenate([tower.read(f"{source}.{kind}") for source in sources])
            tensors[f"{theirs}.{kind}"] = _stored(values, F16 if values.ndim > 1 else F32)
    return GgufLayout(settings, tensors)


def _prefixed(prefix: str, keys: Metadata) -> Metadata:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def _stored(values: Floats, type_: TensorType) -> StoredTensor:
    rows = from_floats(values.reshape(-1, values.shape[-1]), type_)
    return StoredTensor(type_, values.shape, lambda first, last: rows[first:last])


def _arranged(config: ModelConfig, part: str, tensor: StoredTensor) -> StoredTensor:
    """A tensor with the rows and the shape that llama.cpp gives it."""
    if config.experts and part.endswith("_exps"):
        num_experts = config.experts.num_experts
        return replace(tensor, shape=(num_experts, tensor.num_rows // num_experts, tensor.shape[1]))
    if part == "ffn_gate_inp_shexp":
        return replace(tensor, shape=tensor.shape[1:])
    return with_rotary_rows(config, part, tensor, paired=True)


def _dimensions(config: ModelConfig) -> Metadata:
    attention = config.attention
    ffn_key = "expert_shared_feed_forward_length" if config.experts else "feed_forward_length"
    keys: Metadata = {
        "block_count": config.num_layers + int(config.has_mtp),
        "context_length": config.context,
        "embedding_length": config.hidden_size,
        ffn_key: config.ffn_size,
        "attention.head_count": attention.num_heads,
        "attention.head_count_kv": attention.num_kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": config.epsilon,
        "rope.freq_base": config.rope.base,
        "rope.dimension_count": attention.rotary_size,
    }
    if config.rope.yarn_factor > 1:
        keys["rope.scaling.type"] = "yarn"
        keys["rope.scaling.factor"] = config.rope.yarn_factor
        keys["rope.scaling.original_context_length"] = config.rope.trained_context
    if config.has_mtp:
        keys["nextn_predict_layers"] = 1
    if config.delta:
        keys |= _hybrid_dimensions(config, config.delta)
    if config.experts:
        keys["expert_count"] = config.experts.num_experts
        keys["expert_used_count"] = config.experts.num_used
        keys["expert_feed_forward_length"] = config.experts.ffn_size
    return keys


def _hybrid_dimensions(config: ModelConfig, delta: DeltaConfig) -> Metadata:
    num_frequencies = config.attention.rotary_size // 2
    frequencies_per_axis = [len(range(axis, num_frequencies, 3)) for axis in range(3)]
    with_mtp_layer = [*config.recurrent, False]
    return {
        "rope.dimension_sections": [*frequencies_per_axis, 0],
        "attention.recurrent_layers": with_mtp_layer if config.has_mtp else list(config.recurrent),
        "full_attention_interval": with_mtp_layer.index(False) + 1,
        "ssm.conv_kernel": delta.conv_width,
        "ssm.state_size": delta.key_size,
        "ssm.group_count": delta.num_key_heads,
        "ssm.time_step_rank": delta.num_value_heads,
        "ssm.inner_size": delta.value_width,
    }


def _tower_dimensions(tower: VisionCheckpoint, text_width: int) -> Metadata:
    keys: Metadata = {
        "projection_dim": text_width,
        "image_size": POSITION_GRID * PATCH,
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
    if tower.image_pixels != VisionCheckpoint.image_pixels:
        keys["image_min_pixels"], keys["image_max_pixels"] = tower.image_pixels
    if tower.video_pixels != VisionCheckpoint.video_pixels:
        keys["video_min_pixels"], keys["video_max_pixels"] = tower.video_pixels
    return keys
