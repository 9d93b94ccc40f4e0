"""Lists and describes models in the shapes of OpenAI's, Anthropic's and Ollama's APIs."""

import hashlib
import json
import math
import time
from datetime import UTC, datetime

from qwenlet.core.json import Json
from qwenlet.hub.modelfile import PLAIN_TEMPLATE, parameters_of, write_modelfile
from qwenlet.hub.repo import FileProgress
from qwenlet.runtime.cards import ModelCard
from qwenlet.runtime.library import AvailableModel
from qwenlet.runtime.models import ResidentModel

OLLAMA_VERSION = "0.13.4"  # clients decide by it which features to use, and `codex --oss` refuses an older one
NEVER = "2999-01-01T00:00:00Z"
# Continue looks for `.Suffix` in the template before it asks to fill in the middle.
INFILL_TEMPLATE = (
    "{{ if .Suffix }}<|fim_prefix|>{{ .Prompt }}<|fim_suffix|>{{ .Suffix }}<|fim_middle|>"
    "{{ else }}{{ .Prompt }}{{ end }}"
)


def openai_model(model: AvailableModel, card: ModelCard, think: bool | None) -> Json:
    """An entry of /v1/models, which Anthropic's clients can read too. `think` is the model's default here."""
    thinks = card.thinks_by_default if think is None else think
    return {
        "id": model.name,
        "object": "model",
        "created": int(card.modified),
        "owned_by": "qwenlet",
        "type": "model",
        "display_name": model.name,
        "created_at": timestamp(card.modified),
        "lifecycle": "active",
        "max_model_len": card.context,
        "max_input_tokens": card.context,
        "features": list(card.capabilities),  # Anthropic's `capabilities` has another shape
        "thinks": thinks and "thinking" in card.capabilities,
    }


def ollama_tag(model: AvailableModel, card: ModelCard) -> Json:
    """An entry of /api/tags."""
    return {
        "name": model.name,
        "model": model.name,
        "digest": _digest(model.name),
        "size": card.size_bytes,
        "size_vram": 0,
        "details": _details(card),
        "modified_at": timestamp(card.modified),
        "expires_at": NEVER,
        "context_length": card.context,
    }


def ollama_process(model: AvailableModel, card: ModelCard, resident: ResidentModel, on_gpu: bool) -> Json:
    """An entry of /api/ps."""
    forever = resident.seconds_left > 1e9
    return ollama_tag(model, card) | {
        "size": resident.size_bytes,
        "size_vram": resident.size_bytes if on_gpu else 0,
        "expires_at": NEVER if forever else timestamp(time.time() + resident.seconds_left),
    }


def ollama_show(model: AvailableModel, card: ModelCard) -> Json:
    """The answer of /api/show. It has no path in it."""
    preset = model.preset
    parameters = parameters_of(preset.options, card.context)
    family = card.architecture
    return {
        "modelfile": write_modelfile(preset),
        "system": preset.system,
        "messages": preset.messages,
        "license": preset.license,
        "parameters": "\n".join(f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in parameters),
        "template": INFILL_TEMPLATE if "insert" in card.capabilities else PLAIN_TEMPLATE,
        "details": _details(card),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": card.num_parameters,
            f"{family}.context_length": card.context,
            f"{family}.embedding_length": card.hidden_size,
            f"{family}.block_count": card.num_layers,
        },
        "capabilities": list(card.capabilities),
        "modified_at": timestamp(card.modified),
    }


def ollama_unloaded(route: str, name: str) -> Json:
    """The answer to a request that only unloads a model."""
    text: Json = {"message": {"role": "assistant", "content": ""}} if route == "/api/chat" else {"response": ""}
    return {"model": name, "created_at": timestamp(time.time()), **text, "done": True, "done_reason": "unload"}


def ollama_progress(progress: FileProgress) -> Json:
    """A line of /api/pull. Ollama's command draws one bar for each digest."""
    return {
        "status": f"pulling {progress.name}",
        "digest": f"sha256:{_digest(progress.name + progress.digest)}",
        "total": progress.total_bytes,
        "completed": progress.done_bytes,
    }


def _details(card: ModelCard) -> Json:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": _parameter_size(card.num_parameters),
        "quantization_level": card.weight_type,
    }


def _parameter_size(count: int) -> str:
    if not count:
        return ""
    return f"{count / 1e9:.1f}B" if count >= 5e8 else f"{math.ceil(count / 1e6)}M"


def _digest(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()


def timestamp(seconds: float) -> str:
    """A time since 1970 as RFC 3339 spells it."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
