"""A Hub folder's config.json to a model's dimensions. A setting that changes the model is applied or refused."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from qwenlet.checkpoint.base import WHAT_RUNS, foreign, layer_count, reading_settings
from qwenlet.checkpoint.unsupported import (
    OTHER_FILE,
    TRANSFORMING,
    Assumptions,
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
from qwenlet.core.json import Json

ARCHITECTURES = {
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35",
    "qwen3_5_moe_text": "qwen35",
    "qwen3": "qwen3",
    "llama": "llama",
    "smollm3": "smollm3",
}
ASSUMED: Assumptions = {
    "hidden_act": ["silu", "swish"],
    "output_gate_type": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "use_sliding_window": [False],
    "is_causal": [True],
    "use_bidirectional_attention": [False],
    "rope_interleaved": [False],
    "mlp_only_layers": [[]],
    "norm_topk_prob": [True],
}
ROPE_APPLIED = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section"),
    *("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
ROPE_ASSUMED: Assumptions = {"mrope_interleaved": [True], "beta_fast": [32], "beta_slow": [1], "truncate": [True]}
ROPE_KINDS = ("default", "yarn", "llama3")


def from_mlx(folder: Path) -> ModelError:
    """The error for a model that mlx-lm or mlx-vlm has converted."""
    return ModelError(f"{folder} was converted for MLX, whose layout qwenlet does not read. {OTHER_FILE}")


def read_config(folder: Path, settings: Json) -> ModelConfig:
    """The model's dimensions, without an MTP head: only the tensors say whether it has one."""
    source = folder / "config.json"
    kind = str(settings.get("model_type"))
    if kind.endswith(("bert", "berta")):
        raise ModelError(
            f"{folder} holds a model of the kind {kind!r:.60}, which embeds text and cannot generate it. To chat, "
            f"{WHAT_RUNS}"
        )
    if kind not in ARCHITECTURES:
        raise foreign(folder, kind)
    architecture = ARCHITECTURES[kind]
    hybrid = architecture == "qwen35"
    with reading_settings(source):
        text = settings.get("text_config", settings)
        _refuse_quantized(folder, text | settings)
        _refuse_changes(source, settings)
        _refuse_changes(source, text)
        _check_sizes(text)
        if hybrid:
            require_assumptions(source, text, {"attn_output_gate": [True]})
        rope_settings = _rope_settings(source, text)
        attention = _attention(architecture, text, rope_settings)
        if hybrid:
            require_interleaved_axes(source, "mrope_section", rope_settings.get("mrope_section"), attention.rotary_size)
        rope = _rope(source, rope_settings, attention.rotary_size)
        if architecture == "smollm3":
            rope = SkippingRopeConfig(**vars(rope), skipped_layers=_layers_without_rope(text))
        else:
            require_assumptions(source, text, {"no_rope_layers": [[]]})
        experts = _experts(text) if "num_experts" in text else None
        return ModelConfig(
            architecture=architecture,
            vocab_size=text["vocab_size"],
            hidden_size=text["hidden_size"],
            ffn_size=text["shared_expert_intermediate_size" if experts else "intermediate_size"],
            context=max(text["max_position_embeddings"], int(rope.trained_context * rope.yarn_factor)),
            epsilon=float(text["rms_norm_eps"]),
            recurrent=_recurrent_layers(source, text, hybrid),
            attention=attention,
            delta=_delta(text) if hybrid else None,
            rope=rope,
            tied=bool(settings.get("tie_word_embeddings", text.get("tie_word_embeddings", True))),
            has_mtp=False,
            experts=experts,
        )


def _refuse_quantized(folder: Path, settings: Json) -> None:
    if settings.get("quantization"):
        raise from_mlx(folder)
    for key in ("quantization_config", "compression_config"):
        if settings.get(key):
            method = settings[key].get("quant_method") or settings[key].get("quant_algo") or "an unnamed method"
            raise ModelError(f"{folder} is quantized for another engine: its {key} names {method!s:.40}. {OTHER_FILE}")


def _refuse_changes(source: Path, settings: Json) -> None:
    """Most unknown keys are notes that some tool left, so only those that name a transformation are refused."""
    require_assumptions(source, settings, ASSUMED)
    for key, value in settings.items():
        if TRANSFORMING.search(key) and value and not (isinstance(value, float) and value == 1):
            raise unsupported_setting(source, key, value)
    if any(name.startswith("AutoModel") for name in settings.get("auto_map") or ()):
        raise ModelError(
            f"{source} names the model's own code in auto_map, and qwenlet runs no code from a model's files. "
            "Remove that key if the model is the standard architecture."
        )


def _check_sizes(text: Json) -> None:
    """Raises ValueError, with the key's name, for a size that is calculated with before the config checks it."""
    for key in ("hidden_size", "head_dim", "num_attention_heads", "max_position_embeddings", "full_attention_interval"):
        value = text.get(key)
        if value is not None and not (isinstance(value, int) and value > 0):
            raise ValueError(f"{key} is {value!r:.40}, which is no whole number above 0")


def _recurrent_layers(source: Path, text: Json, hybrid: bool) -> tuple[bool, ...]:
    layers = range(layer_count(text["num_hidden_layers"]))
    kinds = text.get("layer_types")
    if not kinds:
        interval = text.get("full_attention_interval", 4)
        return tuple(hybrid and (layer + 1) % interval > 0 for layer in layers)
    for kind in kinds:
        if kind != "full_attention" and not (hybrid and kind == "linear_attention"):
            raise unsupported_setting(source, "layer_types", kind)
    return tuple(hybrid and kinds[layer] == "linear_attention" for layer in layers)


def _layers_without_rope(text: Json) -> tuple[int, ...]:
    """In spite of its name, `no_rope_layers` has a 1 for each layer that does rotate."""
    layers = range(layer_count(text["num_hidden_layers"]))
    rotates = text.get("no_rope_layers") or [(layer + 1) % text.get("no_rope_layer_interval", 4) for layer in layers]
    if not isinstance(rotates, list) or len(rotates) < len(layers):
        raise ValueError("no_rope_layers does not have a number for each layer")
    return tuple(layer for layer in layers if not rotates[layer])


def _attention(architecture: str, text: Json, rope_settings: Json) -> AttentionConfig:
    hybrid = architecture == "qwen35"
    num_heads = text["num_attention_heads"]
    head_size = text.get("head_dim") or text["hidden_size"] // num_heads
    rotary_share = rope_settings.get("partial_rotary_factor") or (0.25 if hybrid else 1)
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=text.get("num_key_value_heads") or num_heads,
        head_size=head_size,
        rotary_size=int(head_size * rotary_share),
        gated=hybrid,
        qk_norm=architecture not in LLAMA_LIKE,
    )


def _delta(text: Json) -> DeltaConfig:
    return DeltaConfig(
        num_key_heads=text["linear_num_key_heads"],
        num_value_heads=text["linear_num_value_heads"],
        key_size=text["linear_key_head_dim"],
        value_size=text["linear_value_head_dim"],
        conv_width=text["linear_conv_kernel_dim"],
    )


def _experts(text: Json) -> ExpertConfig:
    return ExpertConfig(text["num_experts"], text["num_experts_per_tok"], text["moe_intermediate_size"])


def _rope_settings(source: Path, text: Json) -> Json:
    """The model's settings with rope's on top. transformers has kept those in three places over time."""
    given: Json = (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    require_assumptions(source, given, {"rope_type": ROPE_KINDS, "type": ROPE_KINDS, **ROPE_ASSUMED})
    for key, value in given.items():
        if key not in ROPE_APPLIED and key not in ROPE_ASSUMED and value is not None:
            raise unsupported_setting(source, key, value)
    return text | given


def _rope(source: Path, settings: Json, rotary_size: int) -> RopeConfig:
    kind = settings.get("rope_type", settings.get("type", "default"))
    trained_context = settings.get("original_max_position_embeddings") or settings["max_position_embeddings"]
    config = RopeConfig(float(settings.get("rope_theta", 10000)), trained_context)
    if kind == "yarn":
        return replace(config, yarn_factor=float(settings["factor"]))
    if kind == "llama3":  # slow pairs are slowed further, with a blend in between
        turns = trained_context / (2 * math.pi * config.base ** (np.arange(0, rotary_size, 2) / rotary_size))
        low = settings["low_freq_factor"]
        kept = np.clip((turns - low) / (settings["high_freq_factor"] - low), 0, 1)
        return replace(config, divisors=tuple((1 / (kept + (1 - kept) / settings["factor"])).tolist()))
    if kind != "default":
        raise unsupported_setting(source, "rope_type", kind)
    return config
