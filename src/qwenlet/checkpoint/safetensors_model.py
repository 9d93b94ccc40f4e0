"""A folder in the Hub's layout to a checkpoint.

The safetensors package maps whole files, which keeps them resident; the header is plain JSON, so it is read here.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import Checkpoint, foreign, layer_count, reading_settings, require_shape
from qwenlet.checkpoint.names import from_release, gate_and_up, release_name
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.checkpoint.weight_file import WeightFile
from qwenlet.core.config import AttentionConfig, DeltaConfig, ExpertConfig, ModelConfig, RopeConfig
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import BF16, F16, F32, StoredTensor

INDEX = "model.safetensors.index.json"
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
ARCHITECTURES = dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen35")
ARCHITECTURES |= {"qwen3": "qwen3", "llama": "llama"}
MAX_HEADER_BYTES = 100 << 20


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")  # UTF-8, -16 or -32, and any BOM
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ModelError(f"Cannot read {path}: {reason}. Download the whole model again.") from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}). Fix it, or download it again.") from error


def read_architecture(folder: Path) -> str:
    settings = read_json(folder / "config.json")
    kind = str(settings.get("model_type"))
    if kind not in ARCHITECTURES:
        raise foreign(folder, kind)
    if "quantization_config" in settings:
        raise ModelError(f"{folder} is quantized for another engine. Use the original weights or a GGUF file.")
    return ARCHITECTURES[kind]


def shard_names(folder: Path) -> list[str]:
    with reading_settings(folder / INDEX):
        names = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ValueError(f"the shard {outside[0]} is outside the folder")
        return names


def read_shards(folder: Path) -> tuple[list[Path], dict[str, StoredTensor]]:
    paths = sorted(folder.glob("model*.safetensors"))
    if (folder / INDEX).exists() and not (folder / "model.safetensors").exists():
        paths = [folder / name for name in shard_names(folder)]
    for path in paths or [folder / "model.safetensors"]:
        if not path.exists():
            raise ModelError(f"The shard {path} is missing. Download the whole model again.")
    return paths, {name: tensor for path in paths for name, tensor in read_shard(path).items()}


def text_prefix(names: Iterable[str]) -> str:
    embedding = next((name for name in names if name.endswith("embed_tokens.weight") and "mtp." not in name), "")
    return embedding.removesuffix("embed_tokens.weight")


def open_safetensors(folder: Path, with_head: bool = True) -> Checkpoint:
    architecture = read_architecture(folder)
    paths, stored = read_shards(folder)
    prefix = text_prefix(stored)
    settings = read_json(folder / "config.json")
    with reading_settings(folder / "config.json"):
        config = _config(folder, architecture, settings, stored)
    if not with_head:
        config = replace(config, tied=True)
    tensors = {}
    for name, shape in config.tensor_shapes().items():
        source = release_name(config, name, prefix)
        tensor = _experts(folder, config.experts, source, shape, stored) if "_exps" in name else stored.get(source)
        tensors[name] = from_release(config, name, require_shape(folder, source, tensor, shape))

    words = read_json(folder / "tokenizer_config.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    with reading_settings(folder):
        named = {role: words.get(f"{role}_token") for role in ("bos", "eos")}
        bos, eos = (token["content"] if isinstance(token, dict) else token for token in named.values())
        sources = settings, settings.get("text_config", {}), generation
        end_ids = [int(i) for s in sources if s.get("eos_token_id") is not None for i in np.ravel(s["eos_token_id"])]
        sampling = {key: generation[key] for key in ("temperature", "top_k", "top_p") if generation.get(key)}
        template = _chat_template(folder, words, architecture, eos)

    def load_tokenizer() -> Tokenizer:
        with reading_settings(folder / "tokenizer.json"):
            added = {int(token_id): token for token_id, token in words.get("added_tokens_decoder", {}).items()}
            spec = read_json(folder / "tokenizer.json")
            return Tokenizer.from_json(spec, added, bos, eos, end_ids, qwen35=architecture == "qwen35")

    return Checkpoint(config, tensors, paths, load_tokenizer, template, sampling)


def _experts(
    folder: Path, config: ExpertConfig | None, name: str, shape: tuple[int, ...], stored: dict[str, StoredTensor]
) -> StoredTensor:
    """They are saved as stacks, with gate and up fused, or one by one."""
    assert config
    module, part = name.rsplit(".", 1)
    if name in stored:
        return stored[name]
    if (fused := f"{module}.gate_up_proj") in stored:
        both = require_shape(folder, fused, stored[fused], (2 * shape[0], shape[1]))
        return gate_and_up(both, config.ffn_size)[part == "up_proj"]
    names, each = (
        [f"{module}.{index}.{part}.weight" for index in range(config.num_experts)],
        shape[0] // config.num_experts,
    )
    parts = [require_shape(folder, one, stored.get(one), (each, shape[1])) for one in names]
    if len({one.type for one in parts}) > 1:
        raise ModelError(f"In {folder}, the experts of {module} differ in type. Save the model again.")
    return StoredTensor.stacked(parts)


def _chat_template(folder: Path, words: dict[str, Any], architecture: str, eos: str | None) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    if architecture == "qwen35" and eos == "<|endoftext|>":  # a Base model, though one of them carries a template
        return None
    template = words.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return None if template is None else str(template)


def read_shard(path: Path) -> dict[str, StoredTensor]:
    file = WeightFile(path)
    header_bytes = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if header_bytes > min(MAX_HEADER_BYTES, file.size_bytes - 8):
        raise file.damaged("its header is longer than the file")
    tensors = {}
    try:
        for name, entry in json.loads(file.read(8, header_bytes).tobytes()).items():
            if name == "__metadata__" or not entry["shape"] or 0 in entry["shape"] or name.endswith("position_ids"):
                continue
            if not (type_ := {"F32": F32, "F16": F16, "BF16": BF16}.get(entry["dtype"])):
                raise ModelError(
                    f"In {path}, {name} is {entry['dtype']}. Use BF16, F16 or F32 weights, or a GGUF file."
                )
            first, last = map(int, entry["data_offsets"])
            tensors[name] = file.tensor(name, type_, tuple(map(int, entry["shape"])), 8 + header_bytes + first)
            if first < 0 or last - first != tensors[name].size_bytes:
                raise file.damaged(f"the offsets of {name} do not match its shape")
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise file.damaged("its header cannot be read") from error
    return tensors


def _config(folder: Path, architecture: str, top: dict[str, Any], stored: dict[str, StoredTensor]) -> ModelConfig:
    text, hybrid = top.get("text_config", top), architecture == "qwen35"
    for feature in ("attention_bias", "mlp_bias", "use_sliding_window"):
        if text.get(feature):
            raise foreign(folder, f"{architecture} with {feature}")
    width, num_heads, num_layers = (
        text["hidden_size"],
        text["num_attention_heads"],
        layer_count(text["num_hidden_layers"]),
    )
    head_size = text.get("head_dim") or width // num_heads
    rope = text | (text.get("rope_parameters") or {}) | (text.get("rope_scaling") or {})
    rotary_size = int(head_size * (rope.get("partial_rotary_factor") or (0.25 if hybrid else 1)))
    recurrent, delta = [False] * num_layers, None
    if hybrid:
        interval, kinds = text.get("full_attention_interval", 4), text.get("layer_types")
        recurrent = [kinds[i] == "linear_attention" if kinds else (i + 1) % interval > 0 for i in range(num_layers)]
        sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        delta = DeltaConfig(*(text[f"linear_{size}"] for size in sizes))
    kv_heads = text.get("num_key_value_heads") or num_heads
    attention = AttentionConfig(num_heads, kv_heads, head_size, rotary_size, hybrid, architecture != "llama")
    rope_config = _rope(rope, rotary_size)
    sparse = "num_experts" in text
    experts = (
        ExpertConfig(text["num_experts"], text["num_experts_per_tok"], text["moe_intermediate_size"])
        if sparse
        else None
    )
    return ModelConfig(
        architecture=architecture,
        vocab_size=text["vocab_size"],
        hidden_size=width,
        ffn_size=text["shared_expert_intermediate_size" if sparse else "intermediate_size"],
        context=max(text["max_position_embeddings"], int(rope_config.trained_context * rope_config.yarn_factor)),
        epsilon=float(text["rms_norm_eps"]),
        recurrent=tuple(recurrent),
        attention=attention,
        delta=delta,
        rope=rope_config,
        tied=bool(top.get("tie_word_embeddings", text.get("tie_word_embeddings", "lm_head.weight" not in stored))),
        has_mtp=hybrid and "mtp.fc.weight" in stored,
        experts=experts,
    )


def _rope(rope: dict[str, Any], rotary_size: int) -> RopeConfig:
    kind = rope.get("rope_type", rope.get("type", "default"))
    trained = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    config = RopeConfig(float(rope.get("rope_theta", 10000)), trained)
    if kind == "yarn":
        return replace(config, yarn_factor=float(rope["factor"]))
    if kind == "llama3":  # slow pairs are slowed further, with a blend in between
        turns = trained / (2 * math.pi * config.base ** (np.arange(0, rotary_size, 2) / rotary_size))
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        return replace(config, divisors=tuple((1 / (kept + (1 - kept) / rope["factor"])).tolist()))
    if kind != "default":
        raise ValueError(f"rope scaling of the kind {kind}")
    return config
