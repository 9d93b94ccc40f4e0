"""Marks the text of messages and tools, so that nothing in it is encoded as a control token."""

import itertools
import json
from functools import partial
from typing import Any

from qwenlet.chat.messages import Message
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import RequestError
from qwenlet.core.vision import Picture


def quoted_message(tokenizer: Tokenizer, message: Message) -> Message:
    """A message whose text is quoted, and whose pictures are each one placeholder."""
    quoted_name = partial(_quoted_key, tokenizer, in_tag=True)
    calls = []
    for name, arguments in message.calls:
        values = {quoted_name(key): quoted_data(tokenizer, value) for key, value in arguments.items()}
        calls.append((quoted_name(name), values))
    return Message(message.role, _content(tokenizer, message), quoted_data(tokenizer, message.reasoning), calls)


def quoted_data(tokenizer: Tokenizer, data: Any) -> Any:
    """A copy of JSON data, with every string quoted."""
    if isinstance(data, str):
        return tokenizer.quote(data)
    if isinstance(data, dict):
        return {_quoted_key(tokenizer, key): quoted_data(tokenizer, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [quoted_data(tokenizer, value) for value in data]
    return _plain(data)


def _quoted_key(tokenizer: Tokenizer, key: object, in_tag: bool = False) -> Any:
    """A call's name and keys are written inside tags, where not even a tag such as `</tool_call>` belongs."""
    return tokenizer.quote(key, markup=in_tag) if isinstance(key, str) else _plain(key)


def _plain(value: object) -> object:
    """A number, a boolean or None as its built-in type. Anything else has no place in a prompt."""
    if value is None or type(value) in (bool, float):
        return value
    if isinstance(value, int | float):
        try:
            return json.loads(json.dumps(value))
        except ValueError:
            raise RequestError("A number among the tools or their arguments has too many digits. Shorten it.") from None
    raise RequestError(f"Tools and their arguments must be plain JSON data, and a {type(value).__name__} is not.")


def _content(tokenizer: Tokenizer, message: Message) -> str:
    pieces = []
    parts = message.parts or [message.content]
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            pieces.append(tokenizer.quote("".join(map(str, run)), markup=message.role == "tool"))
        else:
            pieces += map(_placeholder, run)
    return "".join(pieces)


def _placeholder(picture: object) -> str:
    assert isinstance(picture, Picture)
    if picture.seconds is None:
        return "<|vision_start|><|image_pad|><|vision_end|>"
    return f"<{picture.seconds:.1f} seconds><|vision_start|><|video_pad|><|vision_end|>"
