"""Checks messages and tools in OpenAI's shape, and brings them to one plain form."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json, require_shallow
from qwenlet.core.vision import Picture
from qwenlet.media.sources import Attachment

Messages = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
SOURCE_KEYS = ("image_url", "video_url", "file_url", "image", "video", "file", "file_data", "url", "path")


@dataclass
class Message:
    role: str
    content: str
    reasoning: str | None = None
    calls: list[tuple[str, Json]] = field(default_factory=list)  # names and arguments
    parts: Sequence[str | Attachment | Picture] = ()  # in place of the content, if there is more than text


def read_messages(messages: Messages) -> list[Message]:
    if isinstance(messages, str):
        return [Message("user", messages)]
    if not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a string or a list of at least one message.")
    read = [_message(index, message) for index, message in enumerate(_results_in_call_order(messages))]
    if len(read) > 1 and read[-1].role == "assistant" and not (read[-1].content.strip() or read[-1].calls):
        read.pop()  # some clients append a placeholder for the reply
    while len(read) > 1 and read[0].role == read[1].role == "system" and not (read[0].parts or read[1].parts):
        read[:2] = [Message("system", f"{read[0].content.strip()}\n\n{read[1].content.strip()}")]
    return read


def _results_in_call_order(messages: Sequence[Any]) -> list[Any]:
    """The model never sees call ids, so it matches results to calls by their order."""
    keyed, turn = [], 0
    places: list[object] = []
    for message in messages:
        if isinstance(message, Mapping) and message.get("role") == "tool":
            call_id = message.get("tool_call_id")
            keyed.append(((turn, 1 + (places.index(call_id) if call_id in places else len(places))), message))
            continue
        calls = message.get("tool_calls") if isinstance(message, Mapping) else None
        places = [call.get("id") for call in calls if isinstance(call, Mapping)] if isinstance(calls, list) else []
        turn += 1
        keyed.append(((turn, 0), message))
    return [message for _, message in sorted(keyed, key=lambda pair: pair[0])]


def _message(index: int, message: Any) -> Message:
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str) or role not in ROLES:
        raise RequestError(f"{where} must be an object whose role is one of {', '.join(ROLES)}.")
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, Sequence):
        raise RequestError(f"{where}.tool_calls must be a list.")
    content = message.get("content")
    if not isinstance(content, Sequence | None):
        raise RequestError(f"{where}.content must be a string or a list of parts.")
    parts = [content] if isinstance(content, str) else [read_part(where, part) for part in content or ()]
    plain = all(isinstance(part, str) for part in parts)
    if role == "assistant" and not plain:
        raise RequestError(
            f"{where} is the assistant's, and can hold only text. Move its attachments to a user message."
        )
    return Message(
        ROLES[role],
        "".join(part for part in parts if isinstance(part, str)),
        reasoning if isinstance(reasoning, str) else None,
        [_call(where, call) for call in calls],
        () if plain else parts,
    )


def read_part(where: str, part: Any) -> str | Attachment:
    """Takes the shapes of OpenAI's two APIs, of vLLM and of Qwen's own examples."""
    fields = part if isinstance(part, Mapping) else {"text": part}
    if isinstance(text := fields.get("text", fields.get("refusal")), str):
        return text
    name = str(fields.get("type") or next(iter(fields), ""))
    kind, source = name.removeprefix("input_").removesuffix("_url"), part
    for _ in range(2):
        if isinstance(source, Mapping):
            source = next((source[key] for key in SOURCE_KEYS if source.get(key) is not None), None)
    if kind not in ("image", "video", "file") or source is None:
        raise RequestError(
            f"{where} has a {name!r:.40} part with no text, image, video or file in it. Send the content itself."
        )
    return Attachment(kind, source, None if fields.get("pages") is None else str(fields["pages"]))


def _call(where: str, call: Any) -> tuple[str, Json]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"Each of {where}.tool_calls needs a function with a name.")
    arguments = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):  # a call that was cut short must not break every later turn
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    require_shallow(arguments, f"A tool call in {where}")
    return function["name"], dict(arguments) if isinstance(arguments, Mapping) else {"arguments": arguments}


def read_tools(tools: Tools | None) -> list[Json]:
    """Each as {"type": "function", "function": {...}}."""
    if tools is not None and (isinstance(tools, str) or not isinstance(tools, Sequence)):
        raise RequestError("tools must be a list.")
    read = []
    for index, tool in enumerate(tools or []):
        if callable(tool):
            from qwenlet.chat.functions import describe_function

            tool = describe_function(tool)
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
            raise RequestError(f"tools[{index}] needs a function with a name.")
        if not name or len(name) > 256 or any(char in name for char in "<>\r\n"):
            raise RequestError(f"The name of tools[{index}] must be 1 to 256 characters, without <, > or line breaks.")
        if not isinstance(function.get("parameters") or {}, dict):
            raise RequestError(f"The parameters of tools[{index}] must be a JSON Schema object.")
        require_shallow(function, f"tools[{index}]")
        bare = {key: value for key, value in function.items() if key != "type"}
        read.append(dict(tool) if "function" in tool else {"type": "function", "function": bare})
    return read
