"""Writes a conversation in the chat format of a model's own template."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qwenlet.chat.messages import Message
from qwenlet.chat.qwen_format import last_query, with_tools_as_text
from qwenlet.chat.template import Refused, Template
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.json import Json

OUR_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "enable_thinking", "bos_token", "eos_token"})


class TemplateFormat:
    """A template, with the variables that it expects."""

    def __init__(self, source: str, bos: str, eos: str, writes_tools: bool) -> None:
        """Replies are parsed in Qwen3.5's format, so only a template that writes calls that way is given tools."""
        self._template = Template(source)
        self._bos = bos
        self._eos = eos
        self._writes_tools = writes_tools
        self.arguments = self._template.variables - OUR_VARIABLES  # the names that a request may set

    def render(
        self, messages: Sequence[Message], tools: Sequence[Json], think: bool, arguments: Mapping[str, Any]
    ) -> str:
        """The prompt for the next reply."""
        uses_tools = tools or any(message.calls or message.role == "tool" for message in messages)
        if uses_tools and not self._writes_tools:
            messages = with_tools_as_text(messages, tools)
            tools = []
        try:
            return self._render(messages, tools, think, arguments)
        except Refused:
            return self._render(_in_usual_order(messages), tools, think, arguments)
        except ModelError:
            if not arguments:
                raise
        self._render(messages, tools, think, {})  # raises if the fault is the template's own
        names = ", ".join(arguments)
        raise RequestError(f"The model's chat template fails with these chat_template_kwargs: {names}. Check them.")

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Json], think: bool, arguments: Mapping[str, Any]
    ) -> str:
        return self._template.render(
            **arguments,
            messages=[_as_json(message) for message in messages],
            tools=tools or None,
            add_generation_prompt=True,
            enable_thinking=think,
            bos_token=self._bos,
            eos_token=self._eos,
        )


def _in_usual_order(messages: Sequence[Message]) -> list[Message]:
    """What Qwen's templates insist on: a system message only at the start, and at least one query.

    A later system message keeps its place as a user's, and a missing query is an empty one.
    """
    ordered = list(messages)
    for index, message in enumerate(ordered):
        if index and message.role == "system":
            ordered[index] = replace(message, role="user")
    if last_query(ordered) < 0:
        first_turn = 1 if ordered[0].role == "system" else 0
        ordered.insert(first_turn, Message("user", ""))
    return ordered


def _as_json(message: Message) -> Json:
    """A message in the shape that transformers gives to templates."""
    data: Json = {"role": message.role, "content": message.content}
    if message.reasoning:
        data["reasoning_content"] = message.reasoning
    if message.calls:
        data["tool_calls"] = [
            {"type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in message.calls
        ]
    return data
