"""Brings the usual shapes of chat data to OpenAI's: ShareGPT, Alpaca's history, and what Arrow has padded."""

import re
from collections.abc import Sequence
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.tables.rows import as_text, structured

SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
MEDIA_PLACE = re.compile("<image>|<video>")
BARE_PARTS = ({"type": "image"}, {"type": "video"})  # transformers' stand-ins for the next listed file


def read_turns(cell: Any) -> list[Json]:
    """Returns the messages in a cell, which are in OpenAI's shape or ShareGPT's."""
    turns = structured(cell, "messages")
    if not isinstance(turns, list):
        raise RequestError("Its messages are not a list. Write [{...}, ...].")
    return list(map(_message, turns))


def _message(turn: Any) -> Json:
    if not isinstance(turn, dict):
        raise RequestError("Each of its messages must be an object with a role and content.")
    if "from" not in turn:
        return turn
    speaker = str(turn["from"]).lower()
    if speaker == "function_call":
        calls = structured(turn.get("value"), "function call")
        message: Json = {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
    else:
        message = {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    if turn.get("weight") is not None:
        message["weight"] = turn["weight"]
    return message


def read_history(cell: Any) -> list[Json]:
    """Returns the messages in Alpaca's `history`, a list of pairs of a question and its answer."""
    history = structured(cell, "history") or []
    if isinstance(history, list) and all(isinstance(turn, dict) for turn in history):
        return read_turns(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise RequestError('Its history is not a list of pairs. Write [["question", "answer"], ...].')
    messages = []
    for question, answer in history:
        messages.append({"role": "user", "content": as_text(question)})
        messages.append({"role": "assistant", "content": as_text(answer)})
    return messages


def with_listed_files(messages: Sequence[Json], files: Sequence[Json]) -> list[Json]:
    """Puts files where the text says <image> or <video>, and the rest before the first question."""
    left = list(files)
    placed = [_with_places_filled(message, left) for message in messages]
    questions = [index for index, message in enumerate(placed) if message.get("role") == "user"]
    if left and not questions:
        raise RequestError("It has files, and no user's message to attach them to. Add one.")
    if left:
        content = placed[questions[0]].get("content")
        parts = content if isinstance(content, list) else [content]
        placed[questions[0]] = placed[questions[0]] | {"content": [*left, *parts]}
    return placed


def _with_places_filled(message: Json, files: list[Json]) -> Json:
    """Takes what it uses out of `files`."""
    content = message.get("content")
    if isinstance(content, list):
        return message | {"content": [files.pop(0) if files and part in BARE_PARTS else part for part in content]}
    if message.get("role") != "user" or not isinstance(content, str) or not MEDIA_PLACE.search(content):
        return message
    first, *later = MEDIA_PLACE.split(content)
    if len(later) > len(files):
        raise RequestError("Its text has more places for images than it lists. Add the missing ones.")
    parts: list[Any] = [first]
    for text in later:
        parts += [files.pop(0), text]
    return message | {"content": parts}


def with_system(messages: Sequence[Json], before: str, after: str) -> list[Json]:
    """Adds text on both sides of the conversation's own system message, or makes one."""
    if not (before or after):
        return list(messages)
    own = ""
    if messages and messages[0].get("role") == "system" and isinstance(messages[0].get("content"), str):
        own = messages[0]["content"]
        messages = messages[1:]
    texts = dict.fromkeys(text for text in (before, own, after) if text)
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages]


def has_null_parameters(tools: Any) -> bool:
    """Whether tools show Arrow's padding, which survives an export to JSON. No schema's property can be null."""
    if isinstance(tools, list):
        return any(map(has_null_parameters, tools))
    if not isinstance(tools, dict):
        return False
    properties = tools.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return has_null_parameters(list(tools.values()))


def without_nulls(value: Any) -> Any:
    """Removes the null fields that Arrow adds to give every object in a column the same keys."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(without_nulls, value))
    return value
