"""Training data in its usual shapes, as messages in OpenAI's."""

import re
from dataclasses import dataclass, field
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.tables.prompts import as_text, media_part, structured, with_files_from
from qwenlet.tables.read import Row, Table

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "question", "instruction", "input", "query", "user")
ANSWER_COLUMNS = ("answer", "response", "completion", "output", "assistant", "expected", "label")
COLUMNS = (*CHAT_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS)
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


@dataclass
class Conversation:
    place: str
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)


def _from_sharegpt(turn: Any) -> Json:
    if not isinstance(turn, dict):
        raise RequestError("Each of its messages must be an object with a role and content.")
    if "from" not in turn:
        return turn
    if (speaker := str(turn["from"]).lower()) != "function_call":
        return {
            "role": SHAREGPT_ROLES.get(speaker, speaker),
            "content": turn.get("value"),
            "weight": turn.get("weight"),
        }
    calls = structured(turn.get("value"), "function call")
    return {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}


def _from_columns(row: Row) -> list[Json]:
    if isinstance(prompt := row.get(*PROMPT_COLUMNS), list):  # trl's prompt and completion
        completion = row.get(*ANSWER_COLUMNS) or []
        ending = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
        return [_from_sharegpt(turn) | {"weight": 0} for turn in prompt] + list(map(_from_sharegpt, ending))
    if not (question := as_text(prompt)):
        raise RequestError(
            f"It has no messages and no prompt. Name a column {', '.join(PROMPT_COLUMNS[:3])} or messages."
        )
    if row.has("instruction") and (more := as_text(row.get("input"))):  # Alpaca's shape
        question = f"{question}\n\n{more}"
    messages: list[Json] = [{"role": "user", "content": question}]
    if answer := as_text(row.get(*ANSWER_COLUMNS)):
        thought = as_text(row.get("reasoning", "reasoning_content", "thinking")) or None
        messages.append({"role": "assistant", "content": answer, "reasoning_content": thought})
    return messages


def _with_listed_media(messages: list[Json], names: list[str], table: Table) -> list[Json]:
    """Files from a column go where the text says <image> or <video>, or else before the first question."""
    parts, placed = [media_part(table.folder, name) for name in names], []
    for message in messages:
        content = message.get("content")
        if message.get("role") == "user" and isinstance(content, str) and re.search("<image>|<video>", content):
            pieces = re.split("<image>|<video>", content)
            if len(pieces) - 1 > len(parts):
                raise RequestError("Its text has more places for images than it lists. Add the missing ones.")
            message = message | {"content": [pieces[0], *(x for text in pieces[1:] for x in (parts.pop(0), text))]}
        elif isinstance(content, list):  # transformers' {"type": "image"} stands for the next one
            bare = {"type": "image"}, {"type": "video"}
            message = message | {"content": [parts.pop(0) if parts and part in bare else part for part in content]}
        placed.append(message)
    for index, message in enumerate(placed):
        if parts and message.get("role") == "user":
            content = message.get("content")
            placed[index], parts = (
                message | {"content": [*parts, *(content if isinstance(content, list) else [content])]},
                [],
            )
    return placed


def read_conversation(row: Row, table: Table, system: str | None) -> Conversation:
    turns = structured(row.get(*CHAT_COLUMNS), "messages")
    if turns and not isinstance(turns, list):
        raise RequestError("Its messages are not a list. Write [{...}, ...].")
    messages = list(map(_from_sharegpt, turns)) if turns else _from_columns(row)
    if listed := row.get("images", "image", "videos", "video"):
        listed = structured(listed, "images") if as_text(listed).startswith("[") else [listed]
        messages = _with_listed_media(messages, list(map(as_text, listed)), table)
    if (system := as_text(row.get("system")) or system) and messages[:1] and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Conversation(row.place, with_files_from(table.folder, messages), structured(row.get("tools"), "tools") or [])
