"""Reads what the sentence-transformers layout says around a model: pooling, later modules, prefixes and length."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from qwenlet.checkpoint.base import reading_settings, require_shape
from qwenlet.checkpoint.safetensors_model import read_json, read_shard
from qwenlet.core.errors import ModelError
from qwenlet.core.json import Json
from qwenlet.core.tensors import Floats, StoredTensor

DEFAULT_EMBEDDER = "ibm-granite/granite-embedding-107m-multilingual"
DEFAULT_RERANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet")
MODEL_TYPES = (*ENCODER_TYPES, "qwen3")

# Each pooling mode, by the switch that older files have for it. Several modes are joined in this order.
POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "Sigmoid")

TextKind = Literal["query", "document"]


@dataclass(frozen=True)
class Prefixes:
    """The words that a model expects before a query, before a document, and before a text that is neither."""

    query: str = ""
    document: str = ""
    default: str = ""

    def for_kind(self, kind: TextKind | None) -> str:
        if kind is None:
            return self.default
        return self.query if kind == "query" else self.document


# These families give their prefixes only in their model cards, so they are known by name.
CARD_PREFIXES = {
    r"\be5-(small|base|large)(?!-instruct)": Prefixes("query: ", "passage: "),
    r"\bbge-(small|base|large)-en": Prefixes("Represent this sentence for searching relevant passages: "),
}


@dataclass(frozen=True)
class DenseModule:
    """A layer that follows pooling."""

    weight: Floats  # [out, in]
    bias: Floats
    activation: str  # one of DENSE_ACTIVATIONS


@dataclass(frozen=True)
class NormalizeModule:
    """Scales a pooled vector to length 1."""


@dataclass(frozen=True)
class EmbedderLayout:
    """How a model's hidden states become one vector for each text."""

    pooling: tuple[str, ...]
    pools_prefix: bool = True
    modules: tuple[DenseModule | NormalizeModule, ...] = ()


@dataclass(frozen=True)
class TextSettings:
    """How text is prepared for a model."""

    max_tokens: int
    lower_case: bool
    prefixes: Prefixes


def foreign_embedder(source: object, model_type: object) -> ModelError:
    return ModelError(
        f"{source} holds a model of the kind {model_type!r:.60}. For embeddings and reranking, qwenlet runs "
        f"{', '.join(MODEL_TYPES)}; try {DEFAULT_EMBEDDER}."
    )


def holds_embedder(path: Path) -> bool:
    """Whether a path is the folder of an embedding model or a reranker, and not of a model that generates text."""
    return (path / "modules.json").is_file() or _settings_if_any(path).get("model_type") in ENCODER_TYPES


def holds_reranker(path: Path) -> bool:
    """Whether a path is the folder of a cross-encoder."""
    settings = _settings_if_any(path)
    classifies = "ForSequenceClassification" in str(settings.get("architectures"))
    return classifies and settings.get("model_type") in ENCODER_TYPES


def _settings_if_any(path: Path) -> Json:
    try:
        return read_json(path / "config.json")
    except ModelError:
        return {}


def read_layout(folder: Path, width: int, is_causal: bool) -> EmbedderLayout:
    """Reads the modules that follow the transformer. Without a list of them, it pools as sentence-transformers does."""
    path = folder / "modules.json"
    if not path.exists():
        return EmbedderLayout(("lasttoken",) if is_causal else ("mean",))
    with reading_settings(path):
        listed = _listed_modules(path)
        kinds = [kind for kind, _ in listed]
        if kinds[:2] != ["Transformer", "Pooling"]:
            raise _unsupported(folder, f"the modules {', '.join(kinds)}")
        pooling = read_json(listed[1][1] / "config.json")
        modes = _pooling_modes(folder, pooling)
        width *= len(modes)
        modules: list[DenseModule | NormalizeModule] = []
        for kind, place in listed[2:]:
            if kind == "Dense":
                dense = _read_dense(place, width)
                width = len(dense.bias)
                modules.append(dense)
            elif kind == "Normalize":
                modules.append(NormalizeModule())
            elif kind != "Dropout":  # which acts only in training
                raise _unsupported(folder, f"a {kind} module")
        return EmbedderLayout(modes, bool(pooling.get("include_prompt", True)), tuple(modules))


def _listed_modules(path: Path) -> list[tuple[str, Path]]:
    """Each module's kind and folder. A kind from another package keeps its whole name, so that it is refused."""
    listed = []
    for module in json.loads(path.read_bytes()):
        kind = module["type"]
        if kind.startswith("sentence_transformers."):
            kind = kind.rpartition(".")[2]
        place = module["path"]
        if Path(place).name != place or place == "..":
            raise ValueError(f"the module {place} is outside the folder")
        listed.append((kind, path.parent / place))
    return listed


def _unsupported(folder: Path, feature: str) -> ModelError:
    return ModelError(f"{folder} has {feature:.200}, which qwenlet does not run. Try {DEFAULT_EMBEDDER}.")


def _pooling_modes(folder: Path, settings: Json) -> tuple[str, ...]:
    named = settings.get("pooling_mode") or [mode for key, mode in POOLING_SWITCHES.items() if settings.get(key)]
    modes = (named,) if isinstance(named, str) else tuple(named)
    for mode in modes:
        if mode not in POOLING_SWITCHES.values():
            raise _unsupported(folder, f"the pooling mode {mode}")
    return modes or ("mean",)


def _read_dense(folder: Path, width: int) -> DenseModule:
    settings = read_json(folder / "config.json")
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in DENSE_ACTIVATIONS:
        raise _unsupported(folder, f"the activation {activation}")
    if settings.get("use_residual"):
        raise _unsupported(folder, "use_residual")
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise _unsupported(folder, f"the {key} {settings[key]}")
    path = folder / "model.safetensors"
    if not path.exists():
        raise ModelError(f"{folder} has no model.safetensors. Save the model again with sentence-transformers.")
    return read_dense(path, read_shard(path), "linear", (settings["out_features"], width), activation)


def read_dense(
    source: Path, stored: Mapping[str, StoredTensor], name: str, shape: tuple[int, int], activation: str
) -> DenseModule:
    """Reads `name.weight`, and `name.bias` if there is one."""
    weight = require_shape(source, f"{name}.weight", stored.get(f"{name}.weight"), shape).floats()
    bias = np.zeros(shape[0], np.float32)
    if f"{name}.bias" in stored:
        bias = require_shape(source, f"{name}.bias", stored[f"{name}.bias"], shape[:1]).floats()
    return DenseModule(weight, bias, activation)


def read_text_settings(folder: Path, num_positions: int) -> TextSettings:
    """Reads the prefixes, and the length at which the publisher cuts text, which `num_positions` bounds."""
    transformer = read_json(folder / "sentence_bert_config.json", optional=True)
    tokenizer = read_json(folder / "tokenizer_config.json", optional=True)
    with reading_settings(folder):
        stated = transformer.get("max_seq_length") or tokenizer.get("model_max_length") or num_positions
        return TextSettings(int(min(stated, num_positions)), bool(transformer.get("do_lower_case")), _prefixes(folder))


def _prefixes(folder: Path) -> Prefixes:
    settings = read_json(folder / "config_sentence_transformers.json", optional=True)
    prompts = {name: str(text) for name, text in (settings.get("prompts") or {}).items() if text}
    if prompts:
        document = prompts.get("document") or prompts.get("passage") or prompts.get("corpus", "")
        return Prefixes(prompts.get("query", ""), document, prompts.get(settings.get("default_prompt_name"), ""))
    # In huggingface_hub's cache, the name is two folders up from the files.
    place = folder.absolute()
    name = place.parent.parent.name if place.parent.name == "snapshots" else place.name
    for pattern, prefixes in CARD_PREFIXES.items():
        if re.search(pattern, name, re.IGNORECASE):
            return prefixes
    return Prefixes()
