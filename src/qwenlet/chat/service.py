"""The chat layer's one entry: messages and options in, an engine request out."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from qwenlet.chat.attachments import Attachments, require_plausible
from qwenlet.chat.generation import Constraint, Generation, Sink
from qwenlet.chat.messages import Message, Messages, read_messages, read_tools
from qwenlet.chat.options import Options, default_sampling
from qwenlet.chat.prompt import Prompt, Prompter
from qwenlet.chat.qwen_format import last_query
from qwenlet.chat.reply import Event, Reply
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json
from qwenlet.engine.loop import Engine
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.request import Request
from qwenlet.model.vision import VisionTower

if TYPE_CHECKING:
    from qwenlet.chat.grammar import Grammars


class ChatService:
    """Safe from any thread. Requests are checked when they are made, and start when they are submitted."""

    def __init__(
        self,
        engine: Engine,
        prompter: Prompter,
        load_tower: Callable[[], VisionTower],
        published_sampling: Mapping[str, float],
    ) -> None:
        self.engine, self.prompter, self.tokenizer = engine, prompter, prompter.tokenizer
        self.attachments = Attachments(lambda: self.tower().checkpoint, engine.context)
        self._published_sampling, self._load_tower, self._loading = published_sampling, load_tower, threading.Lock()
        self._tower: VisionTower | None = None
        self._grammars: Grammars | None = None

    def tower(self) -> VisionTower:
        with self._loading:
            self._tower = self._tower or self._load_tower()
            return self._tower

    def thinks(self, options: Options) -> bool:
        return self.prompter.can_think and (self.prompter.thinks_by_default if options.think is None else options.think)

    def prompt(self, messages: Messages, options: Options) -> Prompt:
        return self._prompt(
            self.attachments.resolve(read_messages(messages), options), read_tools(options.tools), options
        )

    def _prompt(self, messages: list[Message], tools: Sequence[Json], options: Options) -> Prompt:
        *earlier, last = messages
        if not (options.continue_reply and earlier and last.role == "assistant" and not last.calls):
            return self.prompter.build(messages, tools, self.thinks(options))
        start = self.prompter.build(earlier, tools, think=False)
        return replace(start, ids=start.ids + self.tokenizer.encode(self.tokenizer.quote(last.content)), raw=not tools)

    def encode(self, text: str) -> list[int]:
        """Text as it is, control tokens included."""
        require_plausible([text], self.engine.context)
        return self.tokenizer.encode(valid_text(text))

    def pictures(self, prompt: Prompt) -> PromptPictures | None:
        return PromptPictures(self.tower(), prompt.pictures, len(prompt.ids)) if prompt.pictures else None

    def chat(self, messages: Messages, options: Options, sink: Sink) -> Request:
        read, tools = self.attachments.resolve(read_messages(messages), options), read_tools(options.tools)
        prompt = self._prompt(read, tools, options)
        in_tool_loop = any(message.role == "assistant" for message in read[last_query(read) + 1 :])

        def then_prepare(item: Event | Exception) -> None:
            if isinstance(item, Event) and item.reply and item.reply.finish_reason == "stop":
                self._prepare_next_turn(read, tools, item.reply, prompt.marks)
            sink(item)

        return self.request(prompt, tools, options, then_prepare if in_tool_loop else sink)

    def complete(self, ids: list[int], options: Options, sink: Sink) -> Request:
        """Continues tokens as plain text."""
        return self.request(Prompt(ids, raw=True), [], options, sink)

    def request(self, prompt: Prompt, tools: Sequence[Json], options: Options, sink: Sink) -> Request:
        room = max(self.engine.context - len(prompt.ids), 1)
        max_tokens = min(options.max_tokens or room, room)
        defaults = default_sampling(self.engine.decoder.config, self.thinks(options), self._published_sampling)
        request = Request(
            prompt.ids,
            sampling=options.sampling(defaults),
            max_tokens=max_tokens,
            marks=prompt.marks,
            keep_reply=bool(tools) or prompt.raw,
        )
        self.engine.check(request)
        request.pictures = self.pictures(prompt)
        constraint = self._constraint(tools, options, prompt.thinking)
        parsed = [] if options.tool_choice == "none" else tools
        request.listener = Generation(self.tokenizer, prompt, parsed, options, max_tokens, constraint, sink)
        return request

    def _constraint(self, tools: Sequence[Json], options: Options, after_reasoning: bool) -> Constraint | None:
        choice, names = options.tool_choice or "auto", [tool["function"]["name"] for tool in tools]
        if choice not in ("auto", "none", *(["required", *names] if tools else [])):
            raise RequestError(f"tool_choice is {choice!r:.80}, which asks for a tool that is not among the tools.")
        strict = any(tool["function"].get("strict") for tool in tools)
        if not (
            options.constrained or (tools and (choice != "auto" or strict or options.parallel_tool_calls is False))
        ):
            return None
        if not self._grammars:
            from qwenlet.chat.grammar import Grammars

            self._grammars = Grammars(
                self.tokenizer, min(self.tokenizer.num_tokens, self.engine.decoder.config.vocab_size)
            )
        return self._grammars.constraint(tools, options, after_reasoning)

    def _prepare_next_turn(
        self, messages: list[Message], tools: Sequence[Json], reply: Reply, marks: Sequence[int]
    ) -> None:
        """The next user message will make the template rewrite this finished tool loop, so read that while idle."""
        if self.engine.cache.enabled:
            with suppress(Error):
                start = self.prompter.next_turn_start([*messages, Message("assistant", reply.content)], tools)
                self.engine.submit(Request(start.ids, marks=marks[:-1], pictures=self.pictures(start), idle=True))
