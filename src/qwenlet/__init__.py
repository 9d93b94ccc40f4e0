"""Run Qwen3.5 Small on the computer you already own. The names here are the whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from qwenlet.core.errors import Error

if TYPE_CHECKING:
    from qwenlet.api import Model, load
    from qwenlet.chat.parser import parse_reply
    from qwenlet.chat.reply import Event, Reply, ToolCall, Usage
    from qwenlet.media.images import box_to_pixels

__version__ = "0.1.0"
__all__ = ["Error", "Event", "Model", "Reply", "ToolCall", "Usage", "box_to_pixels", "load", "parse_reply"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `qwenlet --help` is instant."""
    if name not in __all__:
        raise AttributeError(f"module 'qwenlet' has no attribute {name!r}")
    module = {"Model": "api", "load": "api", "parse_reply": "chat.parser", "box_to_pixels": "media.images"}.get(
        name, "chat.reply"
    )
    return getattr(import_module(f"qwenlet.{module}"), name)
