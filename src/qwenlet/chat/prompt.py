"""Messages to token ids, with the places where a later prompt is likely to branch off."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from qwenlet.chat import qwen_format
from qwenlet.chat.messages import Message
from qwenlet.chat.size import BYTES_PER_MESSAGE, PromptSize
from qwenlet.checkpoint.tokenizer import Tokenizer, valid_text
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import ContextError, ModelError, RequestError
from qwenlet.core.json import Json, require_shallow
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.semaphore import FairSemaphore
from qwenlet.core.vision import Picture

SMALLEST_THINKER = 2560  # the 4B's width: it and the 9B think unless told not to
SHORTEST_MARK = 32
MOST_TOKENS = 1 << 20  # tokenizing stops here, which is past every context
LONG_PROMPT_BYTES = 1 << 17
LONG_PROMPTS_AT_ONCE = 2  # each holds several copies of its text while it is built


@dataclass(frozen=True)
class Prompt:
    """The tokens that a reply follows."""

    ids: list[int]
    marks: Sequence[int] = ()  # lengths at which a later prompt is likely to branch off
    thinking: bool = False  # the reply begins with reasoning
    raw: bool = False  # the model continues it as plain text
    pictures: Sequence[tuple[int, Picture]] = ()  # each with the index of its first token
    opens_thought: bool = False  # the reply is to write `<think>` itself, since the prompt does not end with it
    thought_closing: str = "\n</think>\n\n"  # what stands between the reasoning and the answer
    opening: int = 0  # the tokens of the system text and the tools, which hold none of the conversation


class PromptBuilder:
    """Builds the prompts of one model. Safe from any thread."""

    def __init__(self, tokenizer: Tokenizer, config: ModelConfig, template: str | None, use_template: bool) -> None:
        """Qwen3.5 gets the built-in format unless `use_template` is set, and other models their own template."""
        is_qwen35 = config.architecture == "qwen35"
        self.tokenizer = tokenizer
        self.is_base = template is None
        self.can_think = not self.is_base and "</think>" in tokenizer.added
        self.thinks_by_default = self.can_think and (not is_qwen35 or config.hidden_size >= SMALLEST_THINKER)
        self._context = config.context
        self._long_prompts = FairSemaphore(LONG_PROMPTS_AT_ONCE)
        self._reply_header: list[int] = []  # until it is needed
        self.template = None
        if use_template and not template:
            raise ModelError("The model's files have no chat template. Leave out --file-template.")
        if template and (use_template or not is_qwen35):
            from qwenlet.chat.template import TemplateFormat  # Jinja is slow to import

            self.template = TemplateFormat(template, tokenizer.bos, tokenizer.eos, is_qwen35)
        self.call_form: qwen_format.CallForm = self.template.call_form if self.template else "tags"

    def takes_argument(self, name: str) -> bool:
        """Whether the chat format reads this key of `chat_template_kwargs`."""
        return bool(self.template and name in self.template.arguments)

    def build(
        self, messages: Sequence[Message], tools: Sequence[Json], think: bool, arguments: Mapping[str, Any] = {}
    ) -> Prompt:
        """The prompt for the next reply. `arguments` are for the model's own template, if it takes them."""
        messages = self._without_dropped_reasoning(messages)
        tools = [tool for tool in tools if not tool.get("defer_loading")]  # a later message defines those
        arguments = {name: value for name, value in arguments.items() if self.takes_argument(name)}
        size = self._measured(tools, arguments, messages=messages)
        require_shallow(arguments, "chat_template_kwargs")
        with self._turn_to_build(size):
            text = self._render(messages, tools, think, arguments)
            self._measured(text)  # the format may have made it too long
            prompt = self._with_pictures(self._tokenize(text), messages)
        if self.is_base:
            return replace(prompt, raw=True)
        since_query = messages[qwen_format.last_query(messages) + 1 :]
        num_replies = sum(message.role == "assistant" for message in since_query)
        prompt = replace(prompt, marks=self._marks(prompt, num_replies))
        if text.startswith("<|im_start|>system") and (later_turns := self._turn_starts(prompt.ids)[1:]):
            prompt = replace(prompt, opening=later_turns[0])
        if self.template and self.can_think:
            prompt = replace(prompt, thought_closing=f"\n</think>{self.template.gap_after_thought}")
        if text.rstrip().endswith("think>"):
            return replace(prompt, thinking=text.rstrip().endswith("<think>"))
        opens_thought = bool(self.can_think and self.template and self.template.leaves_thought_to_reply(think))
        return replace(prompt, thinking=opens_thought, opens_thought=opens_thought)

    def encode(self, text: str) -> list[int]:
        """Tokenizes a text within the limits of a prompt. The name of an added token becomes that token."""
        with self._turn_to_build(self._measured(text)):
            return self._tokenize(valid_text(text))

    def encode_quoted(self, text: str, markup: bool = False) -> list[int]:
        """Like `encode`, but control tokens stay text, and with `markup` so do all added tokens."""
        with self._turn_to_build(self._measured(text)):
            return self._tokenize(self.tokenizer.quote(text, markup))

    def next_turn_start(
        self, messages: Sequence[Message], tools: Sequence[Json], arguments: Mapping[str, Any] = {}, think: bool = True
    ) -> Prompt:
        """How the prompt will begin when a user message follows these, whatever it says."""
        prompt = self.build([*messages, Message("user", "?")], tools, think, arguments)
        starts = self._turn_starts(prompt.ids)
        length = starts[-2] if len(starts) >= 2 else 0  # the last two turns are that message and the reply's header
        return replace(prompt, ids=prompt.ids[:length])

    def reply_ids(self, prompt: Prompt, reply: Message) -> list[int]:
        """What the model would have to generate after this prompt to give this reply, with its end token."""
        (turn,) = qwen_format.with_tools_as_text([quoted_message(self.tokenizer, reply)], [], self.call_form)
        opening = "<think>\n" if prompt.opens_thought else ""
        if prompt.thinking:
            opening += (turn.reasoning or "").strip() + prompt.thought_closing
        elif prompt.raw:
            opening = "\n\n"
        ends_turn = "<|im_end|>" in self.tokenizer.added and not prompt.raw
        ending = "<|im_end|>" if ends_turn else self.tokenizer.eos
        return self.tokenizer.encode(opening + turn.content + ending)

    def _without_dropped_reasoning(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The built-in format shows no reasoning from before the last query, so that need not count or be copied."""
        if self.template:
            return messages
        query = max(qwen_format.last_query(messages), 0)
        earlier = [replace(message, reasoning="") if message.reasoning else message for message in messages[:query]]
        return [*earlier, *messages[query:]]

    def _measured(self, *data: object, messages: Sequence[Message] = ()) -> PromptSize:
        size = PromptSize(self._context)
        size.add(len(messages) * BYTES_PER_MESSAGE)
        for message in messages:
            size.add_text(message.content)
            size.add_text(message.reasoning or "")
            size.add_data(message.calls)
        for value in data:
            size.add_data(value)
        return size

    def _turn_to_build(self, size: PromptSize) -> AbstractContextManager[None]:
        """Long prompts are built a few at a time, and short ones never wait for them."""
        raise_if_cancelled()
        return self._long_prompts if size.size_bytes > LONG_PROMPT_BYTES else nullcontext()

    def _render(self, messages: Sequence[Message], tools: Sequence[Json], think: bool, arguments: Json) -> str:
        quoted = []
        for message in messages:
            raise_if_cancelled()
            quoted.append(quoted_message(self.tokenizer, message))
        if self.is_base:
            return "\n\n".join(message.content for message in quoted)
        quoted_tools = quoted_data(self.tokenizer, tools)
        if self.template:
            return self.template.render(quoted, quoted_tools, think, quoted_data(self.tokenizer, arguments))
        return qwen_format.render(quoted, quoted_tools, think)

    def _tokenize(self, text: str) -> list[int]:
        most = max(self._context, MOST_TOKENS)
        ids = self.tokenizer.encode(text, stop_after=most)
        if len(ids) > most:
            raise ContextError(most, self._context, at_least=True)
        return ids

    def _with_pictures(self, tokens: list[int], messages: Sequence[Message]) -> Prompt:
        """Repeats each placeholder for as many tokens as its picture takes."""
        pictures = [part for message in messages for part in message.parts if isinstance(part, Picture)]
        if not pictures:
            return Prompt(tokens)
        pads = {self.tokenizer.added.get(name) for name in ("<|image_pad|>", "<|video_pad|>")}
        if sum(token in pads for token in tokens) != len(pictures):
            raise ModelError(
                "The model's tokenizer or chat template has no place for pictures. Use another copy of it."
            )
        ids: list[int] = []
        placed: list[tuple[int, Picture]] = []
        for token in tokens:
            if token in pads:
                picture = pictures[len(placed)]
                placed.append((len(ids), picture))
                ids += [token] * picture.num_tokens
            else:
                ids.append(token)
        return Prompt(ids, pictures=placed)

    def _turn_starts(self, ids: list[int]) -> list[int]:
        start = self.tokenizer.added.get("<|im_start|>")
        return [index for index, token in enumerate(ids) if token == start]

    def _marks(self, prompt: Prompt, replies_since_query: int) -> list[int]:
        """The lengths at which a later prompt is likely to leave this one."""
        self._reply_header = self._reply_header or self.tokenizer.encode(qwen_format.REPLY_HEADER)
        header = self._reply_header
        starts = self._turn_starts(prompt.ids)
        reply_starts = [start for start in starts if prompt.ids[start : start + len(header)] == header]
        marks = set()
        if reply_starts:
            # Earlier replies lose their think blocks, so the next prompt leaves this one just after a reply's header:
            # the last one while a tool loop goes on, and the first since the query once the loop is over.
            first_since_query = max(len(reply_starts) - 1 - replies_since_query, 0)
            marks.add(reply_starts[-1] + len(header))
            marks.add(reply_starts[first_since_query] + len(header))
        if len(starts) > 1 and starts[1] >= SHORTEST_MARK and starts[1] not in reply_starts:
            marks.add(starts[1])  # other chats share the system text
        if prompt.pictures:
            start, picture = prompt.pictures[-1]
            marks.add(start + picture.num_tokens + 1)  # other questions are about the same pictures
        return sorted(marks)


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
