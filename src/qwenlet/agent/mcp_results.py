"""Turns the result of an MCP tool into a message's content."""

import json

from mcp import types

from qwenlet.agent.loop import Result
from qwenlet.core.json import Json
from qwenlet.core.report import notice


def as_content(result: types.CallToolResult) -> Result:
    """Text, images and PDFs reach the model. Anything else is named, to the model and to the user."""
    parts = [_part(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [_text(json.dumps(result.structured_content, ensure_ascii=False))]
    for part in parts[:-1]:
        if "text" in part:
            part["text"] += "\n"
    if result.is_error:
        parts.insert(0, _text("Error: "))
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _part(block: types.ContentBlock) -> Json:
    if isinstance(block, types.TextContent):
        return _text(block.text)
    if isinstance(block, types.ResourceLink):
        return _text(f"{block.name}: {block.uri}")  # only named: a server must not make us read a file or a URL
    if not isinstance(block, types.EmbeddedResource):
        return _binary(block.mime_type, block.data)
    if isinstance(block.resource, types.TextResourceContents):
        return _text(block.resource.text)
    return _binary(block.resource.mime_type or "binary", block.resource.blob)


def _binary(mime_type: str, encoded: str) -> Json:
    if mime_type.startswith("image/") and "svg" not in mime_type:
        return {"type": "image", "image": f"data:image/*;base64,{encoded}"}
    if mime_type == "application/pdf":
        return {"type": "file", "file": f"data:application/pdf;base64,{encoded}"}
    notice("A tool returned %.60s data, which the model cannot read, so it is left out.", mime_type)
    return _text(f"[{mime_type[:60]} data, which cannot be shown]")
