"""Message parts in the shape that `chat.messages` reads."""

from qwenlet.core.json import Json

Part = str | Json


def inline(kind: str, base64: str) -> Json:
    """An image, video or file that came as base64. Its format is found from its bytes."""
    url = base64 if base64.startswith("data:") else f"data:;base64,{base64}"
    return {"type": kind, kind: url}
