"""Checks messages and tools in OpenAI's shape, and brings them to one plain form."""

import itertools
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from qwenlet.chat.functions import describe_function
from qwenlet.chat.size import BYTES_PER_MESSAGE, PromptSize
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json, require_shallow
from qwenlet.core.vision import Picture
from qwenlet.media.sizing import DETAIL_TOKENS
from qwenlet.media.sources import Attachment

Messages = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
SOURCE_KEYS = ("image_url", "video_url", "file_url", "image", "video", "file", "file_data", "url", "path")
LONGEST_TOOL_NAME = 256


@dataclass(frozen=True, kw_only=True)
class DetailedImage(Attachment):
    """An image whose part says how closely to look at it."""

    detail: str  # a key of DETAIL_TOKENS


@dataclass
class Message:
    """One message, with the role system, user, assistant or tool."""

    role: str
    content: str
    reasoning: str | None = None
    calls: list[tuple[str, Json]] = field(default_factory=list)  # names and arguments
    parts: Sequence[str | Attachment | Picture] = ()  # in place of the content, if there is more than text
    notices: Sequence[str] = ()  # what was left out of its attachments, or guessed


def read_messages(messages: Messages, size: PromptSize | None = None) -> list[Message]:
    """Reads a conversation, or a string as one user message. `size` counts its text, and refuses too much."""
    size = size or PromptSize(sys.maxsize)
    if isinstance(messages, str):
        size.add_text(messages)
        return [Message("user", messages)]
    return _conversation(messages, size)


def _conversation(messages: Sequence[Mapping[str, Any]], size: PromptSize) -> list[Message]:
    if not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a string or a list of at least one message.")
    size.add(len(messages) * BYTES_PER_MESSAGE)
    read = [_message(f"messages[{index}]", message, size) for index, message in enumerate(messages)]
    read = _with_speakers(messages, read, size)
    ordered = [read[index] for index in _results_in_call_order(messages)]
    last = ordered[-1]
    if len(ordered) > 1 and last.role == "assistant" and not (last.content.strip() or last.calls):
        ordered.pop()  # some clients append an empty message for the reply
    return _with_one_system_text(ordered)


def _with_speakers(given: Sequence[Mapping[str, Any]], read: list[Message], size: PromptSize) -> list[Message]:
    """Where several users take part, begins their messages with their `name`, which no chat format has a place for."""
    names = {
        index: message["name"]
        for index, message in enumerate(given)
        if message["role"] == "user" and isinstance(message.get("name"), str) and message["name"]
    }
    if len(set(names.values())) < 2:
        return read
    named = list(read)
    for index, name in names.items():
        size.add_text(name)
        message = read[index]
        parts = [f"{name}: ", *message.parts] if message.parts else ()
        named[index] = replace(message, content=f"{name}: {message.content}", parts=parts)
    return named


def _with_one_system_text(messages: list[Message]) -> list[Message]:
    """Joins the system messages at the start, as far as they are only text."""
    leading = list(itertools.takewhile(lambda message: message.role == "system" and not message.parts, messages))
    if len(leading) < 2:
        return messages
    texts = [message.content.strip() for message in leading]
    return [Message("system", "\n\n".join(filter(None, texts))), *messages[len(leading) :]]


def _results_in_call_order(messages: Sequence[Mapping[str, Any]]) -> Iterator[int]:
    """The messages' indices, with tool results sorted: the model sees no ids, and matches results to calls by order."""
    places: dict[str, int] = {}  # of the last message's calls, by id

    def is_result(index: int) -> bool:
        return bool(messages[index]["role"] == "tool")

    def place_of(index: int) -> int:
        return places.get(_id_key(messages[index].get("tool_call_id")), sys.maxsize)

    for are_results, group in itertools.groupby(range(len(messages)), is_result):
        indices = list(group)
        if are_results:
            yield from sorted(indices, key=place_of)
            continue
        yield from indices
        places = {}
        for place, call in enumerate(messages[indices[-1]].get("tool_calls") or ()):
            places.setdefault(_id_key(call.get("id")), place)


def _id_key(call_id: object) -> str:
    """An id may be any JSON value, or missing."""
    return str(call_id) if isinstance(call_id, str | int | float) else ""


def _message(where: str, message: Any, size: PromptSize) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in ROLES:
        raise RequestError(f"{where} must be an object whose role is one of {', '.join(ROLES)}.")
    calls = message.get("tool_calls") or []
    if not isinstance(calls, Sequence):
        raise RequestError(f"{where}.tool_calls must be a list.")
    size.add(len(calls) * BYTES_PER_MESSAGE)
    parts = _parts(where, message.get("content"), size)
    texts = [part for part in parts if isinstance(part, str)]
    only_text = len(texts) == len(parts)
    if role == "assistant" and not only_text:
        raise RequestError(
            f"{where} is the assistant's, and can hold only text. Move its attachments to a user message."
        )
    reasoning = message.get("reasoning_content") or message.get("reasoning")  # counted only if the format keeps it
    return Message(
        role=ROLES[role],
        content="".join(texts),
        reasoning=reasoning if isinstance(reasoning, str) else None,
        calls=[_call(where, call, size) for call in calls],
        parts=() if only_text else parts,
    )


def _parts(where: str, content: object, size: PromptSize) -> list[str | Attachment]:
    if content is None:
        return []
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, Sequence):
        raise RequestError(f"{where}.content must be a string or a list of parts.")
    size.add(len(content))
    parts = [read_part(where, part) for part in content]
    for part in parts:
        if isinstance(part, str):
            size.add_text(part)
    return parts


def read_part(where: str, part: Any) -> str | Attachment:
    """Reads one part of a message's content, in the shapes of OpenAI's two APIs, of vLLM and of Qwen's examples."""
    if isinstance(part, str):
        return part
    fields = part if isinstance(part, Mapping) else {"text": part}
    text = fields.get("text", fields.get("refusal"))
    if isinstance(text, str):
        return text
    part_type = str(fields.get("type") or next(iter(fields), ""))
    kind = part_type.removeprefix("input_").removesuffix("_url")
    source = _source_in(_source_in(part))
    if kind not in ("image", "video", "file") or source is None:
        raise RequestError(
            f"{where} has a {part_type!r:.40} part with no text, image, video or file in it. Send the content itself."
        )
    pages = None if fields.get("pages") is None else str(fields["pages"])
    if kind == "image" and (detail := _detail(where, fields)):
        return DetailedImage(kind, source, pages, _file_name(fields), detail=detail)
    return Attachment(kind, source, pages, _file_name(fields))


def _detail(where: str, fields: Mapping[str, Any]) -> str | None:
    """An image's `detail`, unless it asks for the usual size."""
    detail = fields.get("detail")
    if detail is None and isinstance(fields.get("image_url"), Mapping):
        detail = fields["image_url"].get("detail")
    if detail in (None, "", "auto", "medium"):
        return None
    if not isinstance(detail, str) or detail not in DETAIL_TOKENS:
        raise RequestError(f"The detail of an image in {where} must be auto or one of {', '.join(DETAIL_TOKENS)}.")
    return detail


def _source_in(value: object) -> object:
    """Unwraps one level of an object such as {"image_url": {"url": ...}}."""
    if not isinstance(value, Mapping):
        return value
    return next((value[key] for key in SOURCE_KEYS if value.get(key) is not None), None)


def _file_name(fields: Mapping[str, Any]) -> str | None:
    name = fields.get("filename")
    if name is None and isinstance(fields.get("file"), Mapping):
        name = fields["file"].get("filename")
    return name if isinstance(name, str) else None


def _call(where: str, call: Any, size: PromptSize) -> tuple[str, Json]:
    """The name and the arguments of an earlier tool call."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"Each of {where}.tool_calls needs a function with a name.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        size.add_json(arguments)
        with suppress(ValueError, RecursionError):  # a call that was cut short must not break every later turn
            arguments = json.loads(arguments)
    else:
        size.add_data(arguments)
    require_shallow(arguments, f"A tool call in {where}")
    if isinstance(arguments, Mapping):
        return function["name"], dict(arguments)
    return function["name"], {"arguments": arguments}


def read_tools(tools: Tools | None, size: PromptSize | None = None) -> list[Json]:
    """Gives each tool the shape {"type": "function", "function": {...}}. `size` counts them."""
    if tools is None:
        return []
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise RequestError("tools must be a list.")
    return [_tool(f"tools[{index}]", tool, size) for index, tool in enumerate(tools)]


def _tool(where: str, tool: Any, size: PromptSize | None) -> Json:
    if callable(tool):
        tool = describe_function(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} needs a function with a name.")
    name = function["name"]
    if not 0 < len(name) <= LONGEST_TOOL_NAME or any(char in name for char in "<>\r\n"):
        raise RequestError(
            f"The name of {where} must be 1 to {LONGEST_TOOL_NAME} characters, without <, > or line breaks."
        )
    if not isinstance(function.get("parameters") or {}, dict):
        raise RequestError(f"The parameters of {where} must be a JSON Schema object.")
    if size:
        size.add_data(tool)
    if "function" not in tool:
        tool = {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}
    for value in tool.values():
        require_shallow(value, where)
    return dict(tool)
