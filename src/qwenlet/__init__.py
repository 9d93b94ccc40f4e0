"""Run Qwen3.5 Small on the computer you already own. The names here are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qwenlet.core.errors import Error

if TYPE_CHECKING:
    from qwenlet.api import Model, load
    from qwenlet.chat.parser import parse_reply
    from qwenlet.chat.reply import Event, Reply, ToolCall, Usage
    from qwenlet.documents.reader import read_document
    from qwenlet.media.images import box_to_pixels
    from qwenlet.retrieval.asking import SourcedAnswer
    from qwenlet.retrieval.index import Hit, search
    from qwenlet.retrieval.support import Quote
    from qwenlet.runtime.embedder import Embedder, load_embedder

__version__ = "0.3.0"
__all__ = [
    "Embedder",
    "Error",
    "Event",
    "Hit",
    "Model",
    "Quote",
    "Reply",
    "SourcedAnswer",
    "ToolCall",
    "Usage",
    "box_to_pixels",
    "load",
    "load_embedder",
    "parse_reply",
    "read_document",
    "search",
]

_MODULES = {
    "Embedder": "runtime.embedder",
    "Event": "chat.reply",
    "Hit": "retrieval.index",
    "Model": "api",
    "Quote": "retrieval.support",
    "Reply": "chat.reply",
    "SourcedAnswer": "retrieval.asking",
    "ToolCall": "chat.reply",
    "Usage": "chat.reply",
    "box_to_pixels": "media.images",
    "load": "api",
    "load_embedder": "runtime.embedder",
    "parse_reply": "chat.parser",
    "read_document": "documents.reader",
    "search": "retrieval.index",
}


def __getattr__(name: str) -> Any:
    """Imports a public name at its first use, so that `qwenlet --help` is instant."""
    if name not in _MODULES:
        raise AttributeError(f"module 'qwenlet' has no attribute {name!r}")
    return getattr(import_module(f"qwenlet.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """Lets a notebook complete the names that are not imported yet."""
    return sorted({*globals(), *__all__})
