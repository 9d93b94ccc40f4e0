"""Describes a model from the headers of its files, without loading it."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from qwenlet.chat.prompt import PromptBuilder
from qwenlet.checkpoint.embedder import ENCODER_TYPES, read_text_settings
from qwenlet.checkpoint.encoder import open_encoder
from qwenlet.checkpoint.safetensors_model import read_json
from qwenlet.checkpoint.templates import needs_own_template
from qwenlet.hub.locate import has_vision, open_checkpoint
from qwenlet.runtime.library import AvailableModel, ModelKind, safetensors_bytes


@dataclass(frozen=True)
class ModelCard:
    """What clients want to know of a model before they use it."""

    architecture: str
    context: int
    hidden_size: int
    num_layers: int
    size_bytes: int  # on disk
    modified: float  # in seconds since 1970
    capabilities: tuple[str, ...]  # in Ollama's words
    num_parameters: int = 0  # 0 if unknown
    weight_type: str = ""  # the one that takes the most bytes
    thinks_by_default: bool = False


def card_of(model: AvailableModel) -> ModelCard:
    """Reads the card, or remembers it if the model's files are unchanged."""
    modified = model.path.stat().st_mtime
    if model.kind is ModelKind.CHAT:
        return _chat_card(model.path, model.context, model.settings.mmproj, modified)
    return _embedder_card(model.path, model.kind, modified)


@lru_cache(256)
def _chat_card(path: Path, context: int | None, mmproj: Path | None, modified: float) -> ModelCard:
    checkpoint = open_checkpoint(path)
    config = checkpoint.config
    tokenizer = checkpoint.load_tokenizer()
    prompter = PromptBuilder(tokenizer, config, checkpoint.chat_template, needs_own_template(checkpoint))
    abilities = {
        "completion": True,
        "tools": True,
        "thinking": prompter.can_think,
        "vision": config.architecture == "qwen35" and has_vision(path, mmproj),
        "insert": "<|fim_middle|>" in tokenizer.added,
    }
    type_bytes = Counter[str]()
    for tensor in checkpoint.tensors.values():
        type_bytes[tensor.type.name] += tensor.size_bytes
    return ModelCard(
        architecture=config.architecture,
        context=context or config.context,
        hidden_size=config.hidden_size,
        num_layers=config.num_layers,
        size_bytes=sum(file.stat().st_size for file in checkpoint.paths),
        modified=modified,
        capabilities=tuple(name for name, able in abilities.items() if able),
        num_parameters=sum(map(math.prod, config.tensor_shapes().values())),
        weight_type=type_bytes.most_common(1)[0][0],
        thinks_by_default=prompter.thinks_by_default,
    )


@lru_cache(256)
def _embedder_card(folder: Path, kind: ModelKind, modified: float) -> ModelCard:
    config = read_json(folder / "config.json")
    is_encoder = config.get("model_type") in ENCODER_TYPES
    num_positions = len(open_encoder(folder).positions) if is_encoder else config.get("max_position_embeddings", 0)
    return ModelCard(
        architecture=str(config.get("model_type")),
        context=read_text_settings(folder, num_positions).max_tokens,
        hidden_size=config.get("hidden_size", 0),
        num_layers=config.get("num_hidden_layers", 0),
        size_bytes=safetensors_bytes(folder),
        modified=modified,
        capabilities=("embedding" if kind is ModelKind.EMBEDDER else "reranking",),
    )
