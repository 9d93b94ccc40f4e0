"""Messages to token ids, with the places where a later prompt is likely to branch off."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qwenlet.chat import qwen_format
from qwenlet.chat.messages import Json, Message
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import ModelError, RequestError

SMALLEST_THINKER = 2560  # the 4B's width: it and the 9B think unless told not to
SHORTEST_MARK = 32


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    marks: Sequence[int] = ()
    thinking: bool = False  # it ends inside a think block
    raw: bool = False  # the model continues it as plain text


class Prompter:
    def __init__(self, tokenizer: Tokenizer, config: ModelConfig, template: str | None, use_template: bool) -> None:
        self.tokenizer, self.is_base = tokenizer, template is None
        hybrid = config.architecture == "qwen35"
        self.can_think = not self.is_base and "</think>" in tokenizer.added
        self.thinks_by_default = self.can_think and (not hybrid or config.hidden_size >= SMALLEST_THINKER)
        self._template = None
        if use_template and not template:
            raise ModelError("The model's files have no chat template. Leave out --file-template.")
        if template and (use_template or not hybrid):
            from qwenlet.chat.template import Template

            self._template = Template(template)
        # Replies are parsed in Qwen3.5's format, so other models are told about tools in that format too.
        self._template_has_tools = hybrid

    def build(self, messages: Sequence[Message], tools: Sequence[Json], think: bool) -> Prompt:
        quote = self.tokenizer.quote
        try:
            quoted = [
                Message(
                    m.role,
                    quote(m.content, markup=m.role == "tool"),
                    self._quoted(m.reasoning),
                    [(quote(name), self._quoted(arguments)) for name, arguments in m.calls],
                )
                for m in messages
            ]
            if self.is_base:
                return Prompt(self.tokenizer.encode("\n\n".join(m.content for m in quoted)), raw=True)
            text = self._render(quoted, self._quoted(list(tools)), think)
        except TypeError as error:
            raise RequestError(f"Tools and their arguments must be plain JSON data: {error}.") from error
        ids = self.tokenizer.encode(text)
        replies_since_query = sum(m.role == "assistant" for m in messages[qwen_format.last_query(messages) + 1 :])
        return Prompt(ids, self._marks(ids, replies_since_query), thinking=text.rstrip().endswith("<think>"))

    def next_turn_start(self, messages: Sequence[Message], tools: Sequence[Json]) -> list[int]:
        """How the prompt will begin when a user message follows these, whatever it says."""
        ids = self.build([*messages, Message("user", "?")], tools, think=False).ids
        return ids[: self._turn_starts(ids)[-2]] if len(self._turn_starts(ids)) > 1 else []

    def _render(self, messages: Sequence[Message], tools: Sequence[Json], think: bool) -> str:
        if not self._template:
            return qwen_format.render(messages, tools, think)
        if not self._template_has_tools and (tools or any(m.calls or m.role == "tool" for m in messages)):
            messages, tools = qwen_format.with_tools_as_text(messages, tools), []
        plain = [
            {"role": m.role, "content": m.content}
            | ({"reasoning_content": m.reasoning} if m.reasoning else {})
            | (
                {"tool_calls": [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in m.calls]}
                if m.calls
                else {}
            )
            for m in messages
        ]
        return self._template.render(
            messages=plain,
            tools=tools or None,
            add_generation_prompt=True,
            enable_thinking=think,
            bos_token=self.tokenizer.bos,
            eos_token=self.tokenizer.eos,
        )

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._quoted(item) for item in value]
        return self.tokenizer.quote(value) if isinstance(value, str) else json.loads(json.dumps(value))

    def _turn_starts(self, ids: list[int]) -> list[int]:
        start = self.tokenizer.added.get("<|im_start|>")
        return [index for index, token in enumerate(ids) if token == start]

    def _marks(self, ids: list[int], replies_since_query: int) -> list[int]:
        """Earlier replies lose their think blocks, so the next prompt leaves this one just after a reply's header:
        the last header within a tool loop, and the first since the user's query after it. Other chats leave it
        after the system text."""
        starts, header = self._turn_starts(ids), self.tokenizer.encode("<|im_start|>assistant\n")
        replies = [start + len(header) for start in starts if ids[start : start + len(header)] == header]
        system = [start for start in starts[1:2] if start >= SHORTEST_MARK and start + len(header) not in replies]
        return sorted({*system, *replies[-1:], *replies[-1 - replies_since_query :][:1]})
