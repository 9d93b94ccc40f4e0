"""A GGUF file's metadata to a model's dimensions. Every key of the architecture is applied, checked or refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import foreign, layer_count
from qwenlet.checkpoint.unsupported import (
    TRANSFORMING,
    Assumptions,
    named,
    require_assumptions,
    require_interleaved_axes,
    unsupported_setting,
)
from qwenlet.core.config import (
    LLAMA_LIKE,
    AttentionConfig,
    DeltaConfig,
    ExpertConfig,
    ModelConfig,
    RopeConfig,
    SkippingRopeConfig,
)
from qwenlet.core.errors import ModelError
from qwenlet.core.report import notice
from qwenlet.core.tensors import StoredTensor

Metadata = Mapping[str, Any]

ARCHITECTURES = ("qwen35", "qwen35moe", "qwen3", "llama", "smollm3")
ROPE_SECTIONS = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")  # the last two are Ollama's
APPLIED = {
    *ROPE_SECTIONS,
    *("block_count", "nextn_predict_layers", "context_length", "embedding_length", "feed_forward_length"),
    *("attention.head_count", "attention.head_count_kv", "attention.key_length", "attention.layer_norm_rms_epsilon"),
    *("rope.freq_base", "rope.dimension_count", "rope.scaling.factor", "rope.scaling.original_context_length"),
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"),
    *("ssm.v_head_reordered", "expert_count", "expert_used_count", "expert_feed_forward_length"),
}
REAL_NUMBERS = ("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.scaling.factor")
PER_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length", "expert_feed_forward_length")
DIVISORS = ("attention.head_count", "ssm.time_step_rank")
# The tensors or the tokenizer say the same.
REPEATED = {
    *("vocab_size", "attention.value_length", "attention.recurrent_layers", "full_attention_interval"),
    *("expert_shared_feed_forward_length", "rope.scaling.finetuned"),
    *("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
}
ASSUMED: Assumptions = {
    "attention.causal": [True],
    "attention.sliding_window": [0],
    "pooling_type": [0],
    "rope.mrope_interleaved": [True],
    "rope.scaling.type": ["none", "yarn"],
    "rope.scaling.attn_factor": [1],
    "rope.scaling.yarn_attn_factor": [1],
    "rope.scaling.yarn_ext_factor": [1, -1],
    "rope.scaling.yarn_beta_fast": [32],
    "rope.scaling.yarn_beta_slow": [1],
    "norm_top_k_prob": [True],
    "expert_weights_norm": [True],
    "expert_weights_scale": [1, 0],
    "expert_gating_func": [1],  # softmax
    "expert_shared_count": [1, 0],
}
# Namespaces that describe the file, its tokenizer or how it was made. The last is one prolific publisher's.
DESCRIPTIVE = ("general.", "tokenizer.", "split.", "quantize.", "training.", "mradermacher.")


def read_architecture(path: Path, metadata: Metadata) -> str:
    """The file's architecture, if it is that of a whole model which qwenlet runs."""
    architecture = str(metadata["general.architecture"])
    if architecture == "clip":
        raise ModelError(f"{path} holds only a vision tower. Name the model's main GGUF file.")
    if str(metadata.get("general.type")) == "adapter":
        raise ModelError(f"{path} holds an adapter in llama.cpp's format. Name its PEFT folder with --adapter.")
    if architecture not in ARCHITECTURES:
        raise foreign(path, architecture)
    return architecture


def check_foreign_keys(path: Path, metadata: Metadata, own_prefixes: tuple[str, ...]) -> None:
    """Refuses the keys that a fork added to transform the model, and names any other that is unknown."""
    unknown = [key for key in metadata if not key.startswith(DESCRIPTIVE + own_prefixes)]
    for key in unknown:
        if key.startswith(("prism.", "adapter.")) or TRANSFORMING.search(key):
            raise unsupported_setting(path, key, metadata[key])
    if unknown:
        notice("Not used in %s: the unknown setting %s.", path.name, named(unknown))


def read_config(path: Path, architecture: str, metadata: Metadata, tensors: Mapping[str, StoredTensor]) -> ModelConfig:
    """The model's dimensions. The tensors are named without `.weight`."""
    prefix = f"{architecture}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    check_foreign_keys(path, metadata, (prefix,))
    _check_types(keys)
    _check_keys(path, keys, prefix)
    _check_vocabulary(metadata)

    hybrid = architecture.startswith("qwen35")
    num_layers = layer_count(keys["block_count"] - keys.get("nextn_predict_layers", 0))
    attention = _attention(architecture, keys)
    if hybrid:
        for key in ROPE_SECTIONS:
            require_interleaved_axes(path, prefix + key, keys.get(key), attention.rotary_size)
    experts = _experts(keys) if architecture == "qwen35moe" else None
    rope = _rope(keys, tensors.get("rope_freqs"), attention.rotary_size)
    if architecture == "smollm3":
        rope = SkippingRopeConfig(**vars(rope), skipped_layers=smollm3_skipped_layers(num_layers))
    has_ollama_mtp = "mtp.fc" in tensors and not experts
    return ModelConfig(
        architecture=architecture.removesuffix("moe"),
        vocab_size=_num_rows(path, tensors, "token_embd"),
        hidden_size=keys["embedding_length"],
        ffn_size=_num_rows(path, tensors, "blk.0.ffn_up_shexp") if experts else _largest(keys["feed_forward_length"]),
        context=keys["context_length"],
        epsilon=float(keys["attention.layer_norm_rms_epsilon"]),
        recurrent=tuple(hybrid and f"blk.{layer}.ssm_conv1d" in tensors for layer in range(num_layers)),
        attention=attention,
        delta=_delta(path, keys, prefix) if hybrid else None,
        rope=rope,
        tied="output" not in tensors,
        has_mtp=hybrid and (f"blk.{num_layers}.nextn.eh_proj" in tensors or has_ollama_mtp),
        experts=experts,
    )


def smollm3_skipped_layers(num_layers: int) -> tuple[int, ...]:
    """The layers without rope. No key names them: llama.cpp takes every fourth."""
    return tuple(range(3, num_layers, 4))


def _check_types(keys: Metadata) -> None:
    """Raises ValueError, with the key's name, for a value that later arithmetic would stumble over."""
    for key in sorted(APPLIED & keys.keys()):
        value = keys[key]
        if key in ROPE_SECTIONS:
            fits = isinstance(value, np.ndarray) and len(value) >= 3
        elif key in PER_LAYER and isinstance(value, np.ndarray):
            fits = len(value) > 0 and value.dtype.kind in "iu" and (value.max() > 0 or key not in DIVISORS)
        elif key in REAL_NUMBERS:
            fits = isinstance(value, int | float)
        else:
            fits = isinstance(value, int) and value >= (1 if key in DIVISORS else 0)
        if not fits:
            raise ValueError(f"{key} is {value!r:.40}")


def _check_vocabulary(metadata: Metadata) -> None:
    """The same for the lists that the tokenizer is built from, and the ids that point into them."""
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"):
        if not isinstance(metadata.get(key, []), list):
            raise ValueError(f"{key} is no list of strings")
    num_tokens = len(metadata["tokenizer.ggml.tokens"])
    kinds = metadata["tokenizer.ggml.token_type"]
    if not (isinstance(kinds, np.ndarray) and len(kinds) == num_tokens):
        raise ValueError("tokenizer.ggml.token_type does not give one type for each token")
    for role in ("bos", "eos", "eot"):
        token = metadata.get(f"tokenizer.ggml.{role}_token_id", 0)
        if not (isinstance(token, int) and 0 <= token < num_tokens):
            raise ValueError(f"tokenizer.ggml.{role}_token_id is {token!r:.40}, of {num_tokens} tokens")


def _check_keys(path: Path, keys: Metadata, prefix: str) -> None:
    for key, value in keys.items():
        if not (key in APPLIED or key in REPEATED or key in ASSUMED or key.startswith(("vision.", "split."))):
            raise unsupported_setting(path, prefix + key, value)
    require_assumptions(path, keys, ASSUMED, prefix)
    if "rope.scaling.type" not in keys:  # llama.cpp then takes a factor for linear scaling
        require_assumptions(path, keys, {"rope.scaling.factor": [0, 1]}, prefix)
    if prefix != "qwen35moe.":
        require_assumptions(path, keys, {"expert_count": [0]}, prefix)


def _largest(value: Any) -> int:
    """Some files give a size for each layer, with 0 where the layer has no such part."""
    return int(np.max(value))


def _num_rows(path: Path, tensors: Mapping[str, StoredTensor], name: str) -> int:
    if name not in tensors:
        raise ModelError(f"{path} lacks the tensor {name}. Download the whole model again.")
    return tensors[name].shape[0]


def _attention(architecture: str, keys: Metadata) -> AttentionConfig:
    num_heads = _largest(keys["attention.head_count"])
    head_size = keys.get("attention.key_length", keys["embedding_length"] // num_heads)
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=_largest(keys.get("attention.head_count_kv", num_heads)),
        head_size=head_size,
        rotary_size=keys.get("rope.dimension_count", head_size),
        gated=architecture.startswith("qwen35"),
        qk_norm=architecture not in LLAMA_LIKE,
    )


def _delta(path: Path, keys: Metadata, prefix: str) -> DeltaConfig:
    num_value_heads = keys["ssm.time_step_rank"]
    delta = DeltaConfig(
        num_key_heads=keys["ssm.group_count"],
        num_value_heads=num_value_heads,
        key_size=keys["ssm.state_size"],
        value_size=keys["ssm.inner_size"] // num_value_heads,
        conv_width=keys["ssm.conv_kernel"],
    )
    if num_value_heads > delta.num_key_heads:
        require_assumptions(path, keys, {"ssm.v_head_reordered": [True]}, prefix)
    return delta


def _experts(keys: Metadata) -> ExpertConfig:
    return ExpertConfig(keys["expert_count"], keys["expert_used_count"], _largest(keys["expert_feed_forward_length"]))


def _rope(keys: Metadata, divisors: StoredTensor | None, rotary_size: int) -> RopeConfig:
    is_yarn = keys.get("rope.scaling.type") == "yarn"
    return RopeConfig(
        base=float(keys.get("rope.freq_base", 10000)),
        trained_context=keys.get("rope.scaling.original_context_length", keys["context_length"]),
        yarn_factor=float(keys["rope.scaling.factor"]) if is_yarn else 1.0,
        divisors=tuple(divisors.floats().reshape(rotary_size // 2).tolist()) if divisors else (),
    )
