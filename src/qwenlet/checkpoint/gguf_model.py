"""A GGUF file to a checkpoint: llama.cpp's layouts, separate or fused, and Ollama's."""

from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import Checkpoint, foreign, layer_count, reading_settings, require_shape
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.checkpoint.names import from_release, gate_and_up, release_name
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.config import AttentionConfig, DeltaConfig, ExpertConfig, ModelConfig, RopeConfig
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import StoredTensor


def open_gguf(path: Path) -> Checkpoint:
    file = read_gguf(path)
    metadata = file.metadata
    with reading_settings(path):
        architecture = metadata["general.architecture"]
        if architecture == "clip":
            raise ModelError(f"{path} holds only a vision tower. Name the model's main GGUF file.")
        if architecture not in ("qwen35", "qwen35moe", "qwen3", "llama"):
            raise foreign(path, architecture)
        stored = {name.removesuffix(".weight"): tensor for name, tensor in file.tensors.items()}
        stored = {
            name.replace("ssm_dt.bias", "ssm_dt").replace("ffn_norm", "post_attention_norm"): tensor
            for name, tensor in stored.items()
        }
        unsupported = (".bias",) if architecture == "qwen35moe" else (".bias", "_exps")
        if unknown := [n for n in stored if n.startswith("blk.") and n.endswith(unsupported)]:
            raise foreign(path, f"{architecture} with {unknown[0]}")
        config = _config(architecture, metadata, stored)
        shapes = config.tensor_shapes()
        _split_fused(path, config, stored, shapes)
        if config.has_mtp and "mtp.fc" in stored:
            stored |= _ollama_mtp(path, config, file.tensors, shapes)
        tensors = {name: require_shape(path, name, stored.get(name), shape) for name, shape in shapes.items()}
        if architecture == "llama":
            _unpair_rotary_rows(config, tensors)
        template = metadata.get("tokenizer.chat_template")
        base = "base" in f"{metadata.get('general.name')} {metadata.get('general.finetune')} {path.name}".lower()
        ends_turns = metadata["tokenizer.ggml.tokens"][metadata["tokenizer.ggml.eos_token_id"]] != "<|endoftext|>"
        if not isinstance(template, str):  # Ollama's files have none, and this family's format is built in
            template = "" if config.architecture == "qwen35" else None

    def load_tokenizer() -> Tokenizer:
        with reading_settings(path):
            return Tokenizer.from_gguf(metadata)

    return Checkpoint(config, tensors, file.paths, load_tokenizer, None if base and not ends_turns else template)


def _config(architecture: str, metadata: dict[str, Any], stored: dict[str, StoredTensor]) -> ModelConfig:
    keys = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    num_layers = layer_count(keys["block_count"] - keys.get("nextn_predict_layers", 0))
    width, num_heads = keys["embedding_length"], int(np.max(keys["attention.head_count"]))
    head_size, hybrid = keys.get("attention.key_length", width // num_heads), architecture.startswith("qwen35")
    delta = experts = None
    if hybrid:
        value_heads = keys["ssm.time_step_rank"]
        sizes = keys["ssm.state_size"], keys["ssm.inner_size"] // value_heads
        delta = DeltaConfig(keys["ssm.group_count"], value_heads, *sizes, keys["ssm.conv_kernel"])
        if value_heads > delta.num_key_heads and not keys.get("ssm.v_head_reordered", True):
            raise ValueError("value heads that are not in llama.cpp's order")
    if architecture == "qwen35moe":
        inner = int(np.max(keys["expert_feed_forward_length"]))
        experts = ExpertConfig(keys["expert_count"], keys["expert_used_count"], inner)
    rotary_size = keys.get("rope.dimension_count", head_size)
    scaling = keys.get("rope.scaling.type", "none")
    if scaling not in ("none", "yarn"):
        raise ValueError(f"rope scaling of the kind {scaling}")
    rope = RopeConfig(
        float(keys.get("rope.freq_base", 10000)),
        keys.get("rope.scaling.original_context_length", keys["context_length"]),
        float(keys["rope.scaling.factor"]) if scaling == "yarn" else 1.0,
        tuple(stored["rope_freqs"].floats().reshape(rotary_size // 2).tolist()) if "rope_freqs" in stored else (),
    )
    kv_heads = int(np.max(keys.get("attention.head_count_kv", num_heads)))  # Ollama lists one per layer
    return ModelConfig(
        architecture=architecture.removesuffix("moe"),
        vocab_size=stored["token_embd"].shape[0],
        hidden_size=width,
        ffn_size=stored["blk.0.ffn_up_shexp"].shape[0] if experts else int(np.max(keys["feed_forward_length"])),
        context=keys["context_length"],
        epsilon=float(keys["attention.layer_norm_rms_epsilon"]),
        recurrent=tuple(hybrid and f"blk.{layer}.ssm_conv1d" in stored for layer in range(num_layers)),
        attention=AttentionConfig(num_heads, kv_heads, head_size, rotary_size, hybrid, architecture != "llama"),
        delta=delta,
        rope=rope,
        tied="output" not in stored,
        has_mtp=hybrid and (f"blk.{num_layers}.nextn.eh_proj" in stored or ("mtp.fc" in stored and not experts)),
        experts=experts,
    )


def _split_fused(
    path: Path, config: ModelConfig, stored: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]
) -> None:
    for layer in range(config.num_layers + config.has_mtp):
        at = f"blk.{layer}."
        if config.experts and (name := at + "ffn_gate_up_exps") in stored:
            both = require_shape(path, name, stored[name], (2 * shapes[at + "ffn_up_exps"][0], config.hidden_size))
            stored[at + "ffn_gate_exps"], stored[at + "ffn_up_exps"] = gate_and_up(both, config.experts.ffn_size)
        for fused, parts in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
            ("attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ):
            if at + fused in stored and at + parts[0] in shapes:
                ends = np.cumsum([shapes[at + part][0] for part in parts]).tolist()
                whole = require_shape(path, at + fused, stored[at + fused], (ends[-1], config.hidden_size))
                for part, first, last in zip(parts, [0, *ends], ends):
                    stored[at + part] = whole.take(np.arange(first, last))


def _ollama_mtp(
    path: Path, config: ModelConfig, stored: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]
) -> dict[str, StoredTensor]:
    """Ollama keeps the release's names and conventions for this layer."""
    found = {}
    for name, shape in shapes.items():
        if name.startswith(f"blk.{config.num_layers}."):
            source = release_name(config, name, "")
            tensor = stored.get(source) or stored.get(f"mtp.layers.0.{name.split('.', 2)[2]}.weight")
            found[name] = from_release(config, name, require_shape(path, source, tensor, shape))
    return found


def _unpair_rotary_rows(config: ModelConfig, tensors: dict[str, StoredTensor]) -> None:
    """llama.cpp puts the two dimensions that turn together side by side; the kernels want them half a head apart."""
    for name, tensor in tensors.items():
        if name.endswith(("attn_q", "attn_k")):
            pairs = np.arange(tensor.num_rows).reshape(-1, config.attention.head_size // 2, 2)
            tensors[name] = tensor.take(pairs.swapaxes(1, 2).reshape(-1))
