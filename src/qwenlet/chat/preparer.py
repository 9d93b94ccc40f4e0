"""Does the work before the engine: messages and options in, a prepared request out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from qwenlet.chat.attachments import Attachments, require_plausible
from qwenlet.chat.messages import Message, Messages, read_messages, read_tools
from qwenlet.chat.options import Options, default_sampling
from qwenlet.chat.prepared import Constraint, PreparedRequest
from qwenlet.chat.prompt import Prompt, Prompter
from qwenlet.chat.qwen_format import last_query
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.engine.request import Request

if TYPE_CHECKING:
    from qwenlet.chat.grammar import Grammars


class Preparer:
    """Prepares the requests of one model. Safe from any thread, and slow enough to belong on none that others need."""

    def __init__(
        self,
        config: ModelConfig,
        prompter: Prompter,
        attachments: Attachments,
        published_sampling: Mapping[str, float],
        check: Callable[[Request], None],
    ) -> None:
        """`check` raises for a request that the engine would refuse."""
        self.prompter = prompter
        self._config = config
        self._tokenizer = prompter.tokenizer
        self._attachments = attachments
        self._published_sampling = published_sampling
        self._check = check

    def thinks(self, options: Options) -> bool:
        """Whether a reply with these options begins by reasoning."""
        if options.think is None:
            return self.prompter.thinks_by_default
        return options.think and self.prompter.can_think

    def encode(self, text: str) -> list[int]:
        """Tokenizes text as it is, control tokens included."""
        require_plausible([text], self._config.context)
        return self._tokenizer.encode(valid_text(text))

    def prompt(self, messages: Messages, options: Options) -> Prompt:
        """The prompt that `chat` would give the model."""
        conversation = self._attachments.resolve(read_messages(messages), options)
        return self._prompt(conversation, read_tools(options.tools), options)

    def chat(self, messages: Messages, options: Options) -> PreparedRequest:
        """Prepares the next reply of a conversation."""
        conversation = self._attachments.resolve(read_messages(messages), options)
        tools = read_tools(options.tools)
        prepared = self._prepare(self._prompt(conversation, tools, options), tools, options)
        since_query = conversation[last_query(conversation) + 1 :]
        if any(message.role == "assistant" for message in since_query):
            return replace(prepared, tool_loop=conversation)
        return prepared

    def completion(self, prompt: Prompt, options: Options) -> PreparedRequest:
        """Prepares the continuation of tokens that are already in the model's format."""
        return self._prepare(prompt, [], options)

    def _prompt(self, messages: list[Message], tools: Sequence[Json], options: Options) -> Prompt:
        *earlier, last = messages
        continues = options.continue_reply and earlier and last.role == "assistant" and not last.calls
        if not continues:
            return self.prompter.build(messages, tools, self.thinks(options))
        start = self.prompter.build(earlier, tools, think=False)
        reply_so_far = self._tokenizer.encode(self._tokenizer.quote(last.content))
        return replace(start, ids=start.ids + reply_so_far, raw=not tools)

    def _prepare(self, prompt: Prompt, tools: Sequence[Json], options: Options) -> PreparedRequest:
        room = max(self._config.context - len(prompt.ids), 1)
        max_tokens = min(options.max_tokens or room, room)
        defaults = default_sampling(self._config, self.thinks(options), self._published_sampling)
        sampling = options.sampling(defaults)
        self._check(Request(prompt.ids, sampling=sampling, max_tokens=max_tokens))
        constraint = self._constraint(tools, options, prompt.thinking)
        keep_reply = bool(tools) or prompt.raw
        return PreparedRequest(prompt, options, tools, sampling, max_tokens, constraint, keep_reply)

    def _constraint(self, tools: Sequence[Json], options: Options, after_reasoning: bool) -> Constraint | None:
        """The grammar for the answer and its calls, if the request needs one."""
        choice = options.tool_choice or "auto"
        known = ["auto", "none"]
        if tools:
            known += ["required", *(tool["function"]["name"] for tool in tools)]
        if choice not in known:
            raise RequestError(f"tool_choice is {choice!r:.80}, which asks for a tool that is not among the tools.")
        strict = any(tool["function"].get("strict") for tool in tools)
        limits_calls = choice != "auto" or strict or not options.parallel_tool_calls
        if options.constrained or (tools and limits_calls):
            return self._grammars.constraint(tools, options, after_reasoning)
        return None

    @cached_property
    def _grammars(self) -> "Grammars":
        from qwenlet.chat.grammar import Grammars

        return Grammars(self._tokenizer, min(self._tokenizer.num_tokens, self._config.vocab_size))
