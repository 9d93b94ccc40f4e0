"""Qwen3.5's chat format.

It gives the release's template's text wherever that accepts a conversation. It also takes what the template
refuses: a system message in mid-conversation, which stays in its place, and a history with no user turn.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Literal

from qwenlet.chat.messages import Message
from qwenlet.core.json import Json

# What stands inside <tool_call>: Qwen3.5's <function=...> and <parameter=...>, or an object with a name and arguments.
CallForm = Literal["tags", "json"]

REPLY_HEADER = "<|im_start|>assistant\n"
TOOLS_START = "# Tools\n\nYou have access to the following functions:\n\n<tools>\n"
TOOLS_END = """
</tools>

If you choose to call a function ONLY reply in the following format with NO suffix:

<tool_call>
<function=example_function_name>
<parameter=example_parameter_1>
value_1
</parameter>
<parameter=example_parameter_2>
This is the value for the second parameter
that can span
multiple lines
</parameter>
</function>
</tool_call>

<IMPORTANT>
Reminder:
- Function calls MUST follow the specified format: an inner <function=...></function> block must be nested within \
<tool_call></tool_call> XML tags
- Required parameters MUST be specified
- You may provide optional reasoning for your function call in natural language BEFORE the function call, but NOT after
- If there is no function call available, answer the question like normal with your current knowledge and do not tell \
the user about function calls
</IMPORTANT>"""


def last_query(messages: Sequence[Message]) -> int:
    """The index of the last user message that is not a tool's result, or -1."""
    for index in reversed(range(len(messages))):
        if messages[index].role == "user" and not _is_result(messages[index].content):
            return index
    return -1


def _is_result(content: str) -> bool:
    text = content.strip()
    return text.startswith("<tool_response>") and text.endswith("</tool_response>")


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Json], form: CallForm = "tags") -> list[Message]:
    """The same conversation with tools, calls and results written into plain turns."""
    turns: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message.role):
        if role == "tool":
            results = [f"<tool_response>\n{message.content.strip()}\n</tool_response>" for message in run]
            turns.append(Message("user", "\n".join(results)))
        else:
            turns += [Message(role, _text_with_calls(message, form), message.reasoning) for message in run]
    if not tools:
        return turns
    system_text = TOOLS_START + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools) + TOOLS_END
    own_text = turns.pop(0).content if turns[0].role == "system" else ""
    if own_text:
        system_text += f"\n\n{own_text}"
    return [Message("system", system_text), *turns]


def render(messages: Sequence[Message], tools: Sequence[Json], think: bool) -> str:
    """The prompt for the next reply. Only the replies since the last query keep their reasoning."""
    turns = with_tools_as_text([reasoning_apart(message) for message in messages], tools)
    query = last_query(turns)
    pieces = []
    for index, turn in enumerate(turns):
        pieces.append(f"<|im_start|>{turn.role}\n")
        if turn.role == "assistant" and index > query:
            pieces.append(f"<think>\n{(turn.reasoning or '').strip()}\n</think>\n\n")
        pieces.append(f"{turn.content}<|im_end|>\n")
    pieces.append(REPLY_HEADER)
    pieces.append("<think>\n" if think else "<think>\n\n</think>\n\n")
    return "".join(pieces)


def reasoning_apart(message: Message) -> Message:
    """Moves a think block that a reply has in its content to its reasoning."""
    if message.role != "assistant" or message.reasoning is not None or "</think>" not in message.content:
        return message
    before = message.content.partition("</think>")[0]
    reasoning = before.rpartition("<think>")[2]
    answer = message.content.rpartition("</think>")[2]
    return Message("assistant", answer, reasoning, message.calls)


def _text_with_calls(message: Message, form: CallForm) -> str:
    text = message.content.strip()
    if message.role != "assistant" or not message.calls:
        return text
    calls = "\n".join(_call(name, arguments, form) for name, arguments in message.calls)
    return f"{text}\n\n{calls}" if text else calls


def _call(name: str, arguments: Json, form: CallForm) -> str:
    if form == "json":
        return f"<tool_call>\n{_value({'name': name, 'arguments': arguments})}\n</tool_call>"
    parameters = "".join(f"<parameter={key}>\n{_value(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _value(value: object) -> str:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False)
    return str(value)
