"""A GGUF file to a checkpoint: llama.cpp's layouts, separate or fused, and Ollama's."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qwenlet.checkpoint.base import Checkpoint, Shape, TensorInventory, reading_settings
from qwenlet.checkpoint.gguf_config import Metadata, read_architecture, read_config
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.checkpoint.names import from_release, gate_and_up, release_name, with_rotary_rows
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.checkpoint.unsupported import check_extra_tensors
from qwenlet.core.config import ModelConfig
from qwenlet.core.tensors import StoredTensor

# Each matrix that a converter may have fused, with those whose rows it holds.
FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}

Tensors = dict[str, StoredTensor]


def open_gguf(path: Path) -> Checkpoint:
    """Reads a model's header. A tensor or a setting that cannot be applied is refused."""
    file = read_gguf(path)
    metadata = file.metadata
    with reading_settings(path):
        architecture = read_architecture(path, metadata)
        stored = TensorInventory(path, {_our_name(name): tensor for name, tensor in file.tensors.items()})
        config = read_config(path, architecture, metadata, stored.tensors)
        tensors = _take_tensors(config, stored)
        _check_left_over(stored, range(config.num_layers, metadata[f"{architecture}.block_count"]))
        template = _chat_template(path, config, metadata)

    def load_tokenizer() -> Tokenizer:
        with reading_settings(path):
            return Tokenizer.from_gguf(metadata)

    title = f"{metadata.get('general.name', '')} {path.name}"
    return Checkpoint(config, tensors, file.paths, load_tokenizer, template, title=title, from_gguf=True)


def _our_name(name: str) -> str:
    return name.removesuffix(".weight").replace("ssm_dt.bias", "ssm_dt").replace("ffn_norm", "post_attention_norm")


def _take_tensors(config: ModelConfig, stored: TensorInventory) -> Tensors:
    shapes = config.tensor_shapes()
    derived = _split_fused(config, stored, shapes)
    if config.has_mtp and "mtp.fc" in stored:
        derived |= _ollama_mtp(config, stored, shapes)
    tensors = {name: derived.get(name) or stored.take(name, shape) for name, shape in shapes.items()}
    return {name: with_rotary_rows(config, name, tensor, paired=False) for name, tensor in tensors.items()}


def _check_left_over(stored: TensorInventory, mtp_layers: range) -> None:
    """Ollama's vision tower is read when it is needed, and rope_freqs is part of the config."""
    names = [name for name in stored.left_over() if name != "rope_freqs" and not name.startswith(("v.", "mm."))]
    check_extra_tensors(stored.source, names, ("mtp.", *(f"blk.{layer}." for layer in mtp_layers[:16])))


def _chat_template(path: Path, config: ModelConfig, metadata: Metadata) -> str | None:
    """None for a Base model, and empty where the file has none and Qwen3.5's built-in format will do."""
    names = f"{metadata.get('general.name')} {metadata.get('general.finetune')} {path.name}"
    end_token = metadata["tokenizer.ggml.tokens"][metadata["tokenizer.ggml.eos_token_id"]]
    if "base" in names.lower() and end_token == "<|endoftext|>":
        return None
    template = metadata.get("tokenizer.chat_template")
    if isinstance(template, str):
        return template
    return "" if config.architecture == "qwen35" else None


def _split_fused(config: ModelConfig, stored: TensorInventory, shapes: Mapping[str, Shape]) -> Tensors:
    """The matrices that the file holds only as rows of a larger one."""
    found = {}
    for layer in range(config.num_layers + config.has_mtp):
        block = f"blk.{layer}."
        if config.experts and block + "ffn_gate_up_exps" in stored:
            num_rows = 2 * shapes[block + "ffn_up_exps"][0]
            both = stored.take(block + "ffn_gate_up_exps", (num_rows, config.hidden_size))
            found[block + "ffn_gate_exps"], found[block + "ffn_up_exps"] = gate_and_up(both, config.experts.ffn_size)
        for fused, parts in FUSED.items():
            if block + fused in stored and block + parts[0] in shapes:
                ends = np.cumsum([shapes[block + part][0] for part in parts]).tolist()
                whole = stored.take(block + fused, (ends[-1], config.hidden_size))
                for part, first, last in zip(parts, [0, *ends], ends):
                    found[block + part] = whole.take(np.arange(first, last))
    return found


def _ollama_mtp(config: ModelConfig, stored: TensorInventory, shapes: Mapping[str, Shape]) -> Tensors:
    """The MTP layer of Ollama's files, which keeps the release's conventions and most of its names."""
    block = f"blk.{config.num_layers}."
    found = {}
    for name, shape in shapes.items():
        if name.startswith(block):
            source = _our_name(release_name(config, name, ""))
            if source not in stored:
                source = f"mtp.layers.0.{name.removeprefix(block)}"
            found[name] = from_release(config, name, stored.take(source, shape))
    return found
