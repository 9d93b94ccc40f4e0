"""Qwen3.5's chat format.

It gives the release's template's text wherever that accepts a conversation. It also takes what the template
refuses: a system message in mid-conversation, which stays in its place, and a history with no user turn.
"""

import json
from collections.abc import Sequence

from qwenlet.chat.messages import Message
from qwenlet.core.json import Json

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
        text = messages[index].content.strip()
        if messages[index].role == "user" and not (
            text.startswith("<tool_response>") and text.endswith("</tool_response>")
        ):
            return index
    return -1


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    """The same conversation with tools, calls and results written into plain turns."""
    turns: list[Message] = []
    for previous, message in zip([None, *messages], messages):
        text = message.content.strip()
        if message.role == "tool":
            text = f"<tool_response>\n{text}\n</tool_response>"
            if previous and previous.role == "tool":
                text = f"{turns.pop().content}\n{text}"
        elif message.role == "assistant" and message.calls:
            text += ("\n\n" if text else "") + "\n".join(_call(name, arguments) for name, arguments in message.calls)
        turns.append(Message("user" if message.role == "tool" else message.role, text, message.reasoning))
    if tools:
        text = TOOLS_START + "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools) + TOOLS_END
        own = turns.pop(0).content if turns[0].role == "system" else ""
        turns.insert(0, Message("system", f"{text}\n\n{own}" if own else text))
    return turns


def render(messages: Sequence[Message], tools: Sequence[Json], think: bool) -> str:
    turns = with_tools_as_text([reasoning_apart(message) for message in messages], tools)
    query, text = last_query(turns), []
    for index, turn in enumerate(turns):
        keeps_thought = turn.role == "assistant" and index > query
        thought = f"<think>\n{(turn.reasoning or '').strip()}\n</think>\n\n" if keeps_thought else ""
        text.append(f"<|im_start|>{turn.role}\n{thought}{turn.content}<|im_end|>\n")
    return "".join(text) + "<|im_start|>assistant\n" + ("<think>\n" if think else "<think>\n\n</think>\n\n")


def reasoning_apart(message: Message) -> Message:
    if message.role != "assistant" or message.reasoning is not None or "</think>" not in message.content:
        return message
    first, *_, last = message.content.split("</think>")
    return Message("assistant", last, first.rpartition("<think>")[2], message.calls)


def _call(name: str, arguments: Json) -> str:
    values = (json.dumps(v, ensure_ascii=False) if isinstance(v, dict | list) else str(v) for v in arguments.values())
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in zip(arguments, values))
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
