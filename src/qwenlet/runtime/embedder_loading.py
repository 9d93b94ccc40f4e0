"""Puts the parts of an embedding model or a reranker together."""

from dataclasses import dataclass
from pathlib import Path

import xxhash

from qwenlet.backends.native.quantizer import in_paired_8_bits, quantize_rows
from qwenlet.checkpoint.embedder import (
    ENCODER_TYPES,
    MODEL_TYPES,
    DenseModule,
    EmbedderLayout,
    TextSettings,
    foreign_embedder,
    read_layout,
    read_text_settings,
)
from qwenlet.checkpoint.embedder_tokenizer import EmbedderTokenizer
from qwenlet.checkpoint.encoder import open_encoder
from qwenlet.checkpoint.safetensors_model import open_safetensors, read_json, read_shards
from qwenlet.core.errors import ModelError, ResourceError
from qwenlet.core.ops import Backend
from qwenlet.model.causal_encoder import CausalEncoder
from qwenlet.model.encoder import SAMPLE_TEXTS, Encoder


@dataclass(frozen=True)
class EmbedderParts:
    """Nothing in it refers back to it, so dropping it frees the memory."""

    network: Encoder | CausalEncoder
    tokenizer: EmbedderTokenizer
    layout: EmbedderLayout
    text: TextSettings
    hidden_size: int
    is_reranker: bool = False

    @property
    def width(self) -> int:
        """Of the result."""
        dense = [module for module in self.layout.modules if isinstance(module, DenseModule)]
        return len(dense[-1].bias) if dense else self.hidden_size * len(self.layout.pooling)


def assemble_embedder(folder: Path, backend: Backend, exact: bool) -> EmbedderParts:
    """Loads the tokenizer and the weights. Unless it is `exact`, products run in 8 bits."""
    if not folder.is_dir():
        raise ModelError(f"{folder} is one file. Name the embedding model's repo or folder of safetensors instead.")
    model_type = read_json(folder / "config.json").get("model_type")
    if model_type not in MODEL_TYPES:
        raise foreign_embedder(folder, model_type)
    load = _load_encoder if model_type in ENCODER_TYPES else _load_decoder
    try:
        return load(folder, backend, exact)
    except MemoryError:
        raise ResourceError(f"{folder} does not fit in memory. Close other programs, or take a smaller one.") from None


def _load_tokenizer(folder: Path, num_positions: int) -> tuple[EmbedderTokenizer, TextSettings]:
    text = read_text_settings(folder, num_positions)
    tokenizer = EmbedderTokenizer(folder, text.lower_case)
    if text.max_tokens <= tokenizer.num_special_in_pair:
        raise ModelError(f"{folder} gives its length as {text.max_tokens}, which cannot be right. Download it again.")
    return tokenizer, text


def _load_encoder(folder: Path, backend: Backend, exact: bool) -> EmbedderParts:
    checkpoint = open_encoder(folder)
    width = checkpoint.words.shape[1]
    if checkpoint.head:
        layout = EmbedderLayout(("cls",), modules=checkpoint.head)
    else:
        layout = read_layout(folder, width, is_causal=False)
    first_only = layout.pooling == ("cls",) and layout.pools_prefix
    tokenizer, text = _load_tokenizer(folder, len(checkpoint.positions))
    room = len(checkpoint.positions) - tokenizer.num_special
    sample = [tokenizer.single(ids[:room]) for ids in tokenizer.encode(SAMPLE_TEXTS)]
    encoder = Encoder(backend, checkpoint, first_only)
    encoder.load_weights(None if exact else in_paired_8_bits, sample)
    return EmbedderParts(encoder, tokenizer, layout, text, width, is_reranker=bool(checkpoint.head))


def _load_decoder(folder: Path, backend: Backend, exact: bool) -> EmbedderParts:
    if not (folder / "modules.json").exists():
        raise ModelError(
            f"{folder} has no modules.json, so it is not an embedding model. Name one, such as "
            "Qwen/Qwen3-Embedding-0.6B."
        )
    settings = read_json(folder / "config.json")
    if settings.get("auto_map") or settings.get("is_causal") is False or settings.get("use_bidirectional_attention"):
        raise foreign_embedder(folder, "qwen3 with its own code or bidirectional attention")
    checkpoint = open_safetensors(folder, with_head=False)
    config = checkpoint.config
    layout = read_layout(folder, config.hidden_size, is_causal=True)
    tokenizer, text = _load_tokenizer(folder, config.context)
    network = CausalEncoder(backend, checkpoint, None if exact else quantize_rows)
    return EmbedderParts(network, tokenizer, layout, text, config.hidden_size)


def fingerprint(folder: Path, parts: EmbedderParts) -> str:
    """Hashes the settings and one row of each tensor, which any training changes."""
    digest = xxhash.xxh3_128(repr((parts.text, parts.layout.pooling, parts.layout.pools_prefix)).encode())
    for name, tensor in sorted(read_shards(folder)[1].items()):
        digest.update(name.encode() + tensor.read(0, 1).tobytes())
    for module in parts.layout.modules:
        if isinstance(module, DenseModule):
            digest.update(module.weight.tobytes())
    return digest.hexdigest()
