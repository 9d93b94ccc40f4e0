"""Messages to token ids, with the places where a later prompt is likely to branch off."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from qwenlet.chat import qwen_format
from qwenlet.chat.messages import Message
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.vision import Picture

SMALLEST_THINKER = 2560  # the 4B's width: it and the 9B think unless told not to
SHORTEST_MARK = 32


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    marks: Sequence[int] = ()
    thinking: bool = False  # it ends inside a think block
    raw: bool = False  # the model continues it as plain text
    pictures: Sequence[tuple[int, Picture]] = ()  # each with the index of its first token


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
        try:
            quoted = list(map(self._quoted_message, messages))
            if self.is_base:
                return replace(self._encode("\n\n".join(m.content for m in quoted), messages), raw=True)
            text = self._render(quoted, self._quoted(list(tools)), think)
        except TypeError as error:
            raise RequestError(f"Tools and their arguments must be plain JSON data: {error}.") from error
        prompt = self._encode(text, messages)
        replies_since_query = sum(m.role == "assistant" for m in messages[qwen_format.last_query(messages) + 1 :])
        return replace(
            prompt, marks=self._marks(prompt, replies_since_query), thinking=text.rstrip().endswith("<think>")
        )

    def next_turn_start(self, messages: Sequence[Message], tools: Sequence[Json]) -> Prompt:
        """How the prompt will begin when a user message follows these, whatever it says."""
        prompt = self.build([*messages, Message("user", "?")], tools, think=False)
        return replace(prompt, ids=prompt.ids[: (self._turn_starts(prompt.ids)[-2:-1] or [0])[0]])

    def reply_ids(self, prompt: Prompt, reply: Message) -> list[int]:
        """What the model would have to generate after this prompt to give this reply, with its end token."""
        quoted = self._quoted_message(reply)
        thought = f"{(quoted.reasoning or '').strip()}\n</think>\n\n" if prompt.thinking else "\n\n" * prompt.raw
        ending = "<|im_end|>" if "<|im_end|>" in self.tokenizer.added and not prompt.raw else self.tokenizer.eos
        return self.tokenizer.encode(thought + qwen_format.with_tools_as_text([quoted], [])[0].content + ending)

    def _quoted_message(self, message: Message) -> Message:
        calls = [(self.tokenizer.quote(name), self._quoted(arguments)) for name, arguments in message.calls]
        return Message(message.role, self._content(message), self._quoted(message.reasoning), calls)

    def _content(self, message: Message) -> str:
        """Text is quoted, and a picture is one placeholder for now."""
        pieces = []
        for is_text, run in itertools.groupby(message.parts or [message.content], lambda part: isinstance(part, str)):
            if is_text:  # joined first, so that two parts cannot spell a token between them
                pieces.append(self.tokenizer.quote("".join(map(str, run)), markup=message.role == "tool"))
            for picture in () if is_text else run:
                assert isinstance(picture, Picture)
                stamp, kind = (
                    ("", "image") if picture.seconds is None else (f"<{picture.seconds:.1f} seconds>", "video")
                )
                pieces.append(f"{stamp}<|vision_start|><|{kind}_pad|><|vision_end|>")
        return "".join(pieces)

    def _encode(self, text: str, messages: Sequence[Message]) -> Prompt:
        tokens = self.tokenizer.encode(text)
        if not (pictures := [part for message in messages for part in message.parts if isinstance(part, Picture)]):
            return Prompt(tokens)
        pads = {self.tokenizer.added.get(f"<|{kind}_pad|>") for kind in ("image", "video")}
        if sum(token in pads for token in tokens) != len(pictures):
            raise ModelError(
                "The model's tokenizer or chat template has no place for pictures. Use another copy of it."
            )
        ids: list[int] = []
        placed: list[tuple[int, Picture]] = []
        for token in tokens:
            if token in pads:
                placed.append((len(ids), pictures[len(placed)]))
            ids += [token] * (placed[-1][1].num_tokens if token in pads else 1)
        return Prompt(ids, pictures=placed)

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

    def _marks(self, prompt: Prompt, replies_since_query: int) -> list[int]:
        """Earlier replies lose their think blocks, so the next prompt leaves this one just after a reply's header:
        the last header within a tool loop, and the first since the user's query after it. Other chats leave it
        after the system text, and other questions after the last picture."""
        ids = prompt.ids
        seen = [start + picture.num_tokens + 1 for start, picture in prompt.pictures[-1:]]
        starts, header = self._turn_starts(ids), self.tokenizer.encode("<|im_start|>assistant\n")
        replies = [start + len(header) for start in starts if ids[start : start + len(header)] == header]
        system = [start for start in starts[1:2] if start >= SHORTEST_MARK and start + len(header) not in replies]
        return sorted({*system, *seen, *replies[-1:], *replies[-1 - replies_since_query :][:1]})
