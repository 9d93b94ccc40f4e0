"""Reads a BERT-type encoder from a folder of safetensors, under one set of names for all its relatives."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qwenlet.checkpoint.base import Shape, TensorInventory, layer_count, reading_settings
from qwenlet.checkpoint.embedder import DenseModule, foreign_embedder, holds_reranker, read_dense
from qwenlet.checkpoint.safetensors_model import read_json, read_shards
from qwenlet.core.config import AttentionConfig
from qwenlet.core.errors import ModelError
from qwenlet.core.json import Json
from qwenlet.core.tensors import Floats, StoredTensor

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
WORDS = "embeddings.word_embeddings.weight"
RELATIVE_BIAS = "encoder.relative_attention_bias.weight"
# Left from pre-training or from another task. The hidden states do not depend on them.
UNUSED = ("pooler.", "cls.", "lm_head.", "vocab_", "classifier.", "pre_classifier.")


@dataclass(frozen=True)
class EncoderNames:
    """What a kind of model calls a layer's parts and a cross-encoder's two last layers."""

    layer: str
    parts: tuple[str, ...]  # in the order of EncoderLayer's fields
    head: tuple[str, str]
    head_activation: str = "Tanh"
    positions_follow_padding: bool = False  # the first position is the padding token's id plus 1


_BERT_PARTS = (
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_MPNET_PARTS = (
    *("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o", "attention.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_DISTILBERT_PARTS = (
    *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"),
    *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
)
_ROBERTA_HEAD = ("classifier.dense", "classifier.out_proj")
_ROBERTA = EncoderNames("encoder.layer", _BERT_PARTS, _ROBERTA_HEAD, positions_follow_padding=True)
FAMILIES = {
    "bert": EncoderNames("encoder.layer", _BERT_PARTS, ("pooler.dense", "classifier")),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": EncoderNames("encoder.layer", _MPNET_PARTS, _ROBERTA_HEAD, positions_follow_padding=True),
    "distilbert": EncoderNames("transformer.layer", _DISTILBERT_PARTS, ("pre_classifier", "classifier"), "ReLU"),
}
DISTILBERT_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "activation": "hidden_act",
}


@dataclass(frozen=True)
class WeightAndBias:
    """A weight and its bias, of a linear layer or of a layer norm."""

    weight: StoredTensor
    bias: StoredTensor


@dataclass(frozen=True)
class EncoderLayer:
    query: WeightAndBias
    key: WeightAndBias
    value: WeightAndBias
    output: WeightAndBias
    attention_norm: WeightAndBias
    up: WeightAndBias
    down: WeightAndBias
    ffn_norm: WeightAndBias


@dataclass(frozen=True)
class EncoderCheckpoint:
    attention: AttentionConfig
    epsilon: float
    activation: str
    words: StoredTensor  # [vocabulary, width]
    positions: Floats  # [positions, width], from the first that a token can have
    segments: Floats  # [1 or more, width], for the first text of a pair and for the second
    embedding_norm: WeightAndBias
    layers: tuple[EncoderLayer, ...]
    relative_bias: Floats | None  # MPNet's: [buckets of distances, heads]
    head: tuple[DenseModule, ...]  # a cross-encoder's: from the first token's state to a score


def _inventory(folder: Path) -> TensorInventory:
    _, stored = read_shards(folder)
    prefix = next((name.removesuffix(WORDS) for name in stored if name.endswith(WORDS)), "")
    return TensorInventory(folder, {_modern_name(name.removeprefix(prefix)): tensor for name, tensor in stored.items()})


def _take_with_bias(tensors: TensorInventory, name: str, shape: Shape) -> WeightAndBias:
    return WeightAndBias(tensors.take(f"{name}.weight", shape), tensors.take(f"{name}.bias", shape[:1]))


def _modern_name(name: str) -> str:
    """The first BERT files have TensorFlow's names for a layer norm's parts."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def open_encoder(folder: Path) -> EncoderCheckpoint:
    """Opens an encoder. Whatever it has that would change the result, and is not run here, is refused by name."""
    given = read_json(folder / "config.json")
    settings = {DISTILBERT_SETTINGS.get(key, key): value for key, value in given.items()}
    with reading_settings(folder / "config.json"):
        _require_plain(folder, settings)
        tensors = _inventory(folder)
        checkpoint = _read(folder, settings, tensors)
    for name in tensors.left_over():
        if not name.startswith(UNUSED):
            raise foreign_embedder(folder, f"{settings['model_type']} with {name}")
    return checkpoint


def _require_plain(folder: Path, settings: Json) -> None:
    kind = settings["model_type"]
    if kind not in FAMILIES:
        raise foreign_embedder(folder, kind)
    for feature in ("is_decoder", "auto_map", "quantization_config"):
        if settings.get(feature):
            raise foreign_embedder(folder, f"{kind} with {feature}")
    positions = settings.get("position_embedding_type") or "absolute"
    if positions != "absolute":
        raise foreign_embedder(folder, f"{kind} with {positions} positions")
    if settings["hidden_act"] not in ACTIVATIONS:
        raise foreign_embedder(folder, f"{kind} with the activation {settings['hidden_act']}")
    for key in ("hidden_size", "intermediate_size"):
        if settings[key] % 32:
            raise ModelError(f"The {key} of {folder} is {settings[key]}; qwenlet runs multiples of 32.")


def _read(folder: Path, settings: Json, tensors: TensorInventory) -> EncoderCheckpoint:
    family = FAMILIES[settings["model_type"]]
    width = settings["hidden_size"]
    num_heads = settings["num_attention_heads"]
    if width % num_heads:
        raise ValueError(f"{num_heads} heads")

    table = tensors.take("embeddings.position_embeddings.weight", (settings["max_position_embeddings"], width))
    first_position = settings.get("pad_token_id", 1) + 1 if family.positions_follow_padding else 0
    segments = np.zeros((1, width), np.float32)
    if settings["model_type"] not in ("mpnet", "distilbert"):
        num_segments = settings.get("type_vocab_size", 2)
        segments = tensors.take("embeddings.token_type_embeddings.weight", (num_segments, width)).floats()
    relative_bias = None
    if settings["model_type"] == "mpnet":
        num_buckets = settings.get("relative_attention_num_buckets", 32)
        relative_bias = tensors.take(RELATIVE_BIAS, (num_buckets, num_heads)).floats()

    num_layers = layer_count(settings["num_hidden_layers"])
    return EncoderCheckpoint(
        # There is no rotation, so the least that attention takes is given the angle 0.
        attention=AttentionConfig(num_heads, num_heads, width // num_heads, rotary_size=2, gated=False, qk_norm=False),
        epsilon=float(settings.get("layer_norm_eps", 1e-12)),
        activation=ACTIVATIONS[settings["hidden_act"]],
        words=tensors.take(WORDS, (settings["vocab_size"], width)),
        positions=table.floats()[first_position:],
        segments=segments,
        embedding_norm=_take_with_bias(tensors, "embeddings.LayerNorm", (width,)),
        layers=tuple(
            _layer(tensors, family, index, width, settings["intermediate_size"]) for index in range(num_layers)
        ),
        relative_bias=relative_bias,
        head=_head(folder, family, tensors.tensors, width) if holds_reranker(folder) else (),
    )


def _layer(tensors: TensorInventory, family: EncoderNames, index: int, width: int, ffn_size: int) -> EncoderLayer:
    square = (width, width)
    shapes = [square, square, square, square, (width,), (ffn_size, width), (width, ffn_size), (width,)]
    names = [f"{family.layer}.{index}.{part}" for part in family.parts]
    return EncoderLayer(*(_take_with_bias(tensors, name, shape) for name, shape in zip(names, shapes)))


def _head(
    folder: Path, family: EncoderNames, stored: Mapping[str, StoredTensor], width: int
) -> tuple[DenseModule, DenseModule]:
    inner, last = family.head
    scores = stored.get(f"{last}.weight")
    if scores and scores.num_rows != 1:
        raise ModelError(
            f"{folder} sorts texts into {scores.num_rows} classes. Name a reranker, which gives one score."
        )
    return (
        read_dense(folder, stored, inner, (width, width), family.head_activation),
        read_dense(folder, stored, last, (1, width), "Identity"),
    )
