"""Does the work before the engine: messages and options in, a prepared request out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from qwenlet.chat.attachments import Attachments
from qwenlet.chat.formats import Formats
from qwenlet.chat.messages import Message, Messages, read_messages, read_tools
from qwenlet.chat.options import Options, default_sampling
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt, Prompter
from qwenlet.chat.qwen_format import last_query
from qwenlet.chat.size import PromptSize
from qwenlet.core.config import ModelConfig
from qwenlet.core.json import Json
from qwenlet.engine.request import Request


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
        self.attachments = attachments
        self._config = config
        self._formats = Formats(prompter.tokenizer, config.vocab_size)
        self._published_sampling = published_sampling
        self._check = check

    def thinks(self, options: Options) -> bool:
        """Whether a reply with these options begins by reasoning."""
        think = options.think
        if think is None:
            think = options.chat_template_kwargs.get("enable_thinking")
        if not isinstance(think, bool):
            return self.prompter.thinks_by_default
        return think and self.prompter.can_think

    def prompt(self, messages: Messages, options: Options) -> Prompt:
        """The prompt that `chat` would give the model."""
        conversation, tools = self._read(messages, options)
        return self._prompt(conversation, tools, options)

    def chat(self, messages: Messages, options: Options) -> PreparedRequest:
        """Prepares the next reply of a conversation."""
        conversation, tools = self._read(messages, options)
        prepared = self._prepare(self._prompt(conversation, tools, options), tools, options)
        since_query = conversation[last_query(conversation) + 1 :]
        if any(message.role == "assistant" for message in since_query):
            return replace(prepared, tool_loop=conversation)
        return prepared

    def completion(self, prompt: Prompt, options: Options) -> PreparedRequest:
        """Prepares the continuation of tokens that are already in the model's format."""
        return self._prepare(prompt, [], options)

    def _read(self, messages: Messages, options: Options) -> tuple[list[Message], list[Json]]:
        """Checks the messages and tools, and only then decodes the attachments."""
        size = PromptSize(self._config.context)
        unresolved = read_messages(messages, size)
        tools = read_tools(options.tools, size)
        return self.attachments.resolve(unresolved, options), tools

    def _prompt(self, messages: list[Message], tools: Sequence[Json], options: Options) -> Prompt:
        arguments = options.chat_template_kwargs
        *earlier, last = messages
        continues = options.continue_reply and earlier and last.role == "assistant" and not last.calls
        if not continues:
            return self.prompter.build(messages, tools, self.thinks(options), arguments)
        start = self.prompter.build(earlier, tools, False, arguments)
        reply_so_far = self.prompter.encode_quoted(last.content)
        return replace(start, ids=start.ids + reply_so_far, raw=not tools)

    def _prepare(self, prompt: Prompt, tools: Sequence[Json], options: Options) -> PreparedRequest:
        room = max(self._config.context - len(prompt.ids), 1)
        max_tokens = min(options.max_tokens or room, room)
        defaults = default_sampling(self._config, self.thinks(options), self._published_sampling)
        sampling = options.sampling(defaults)
        self._check(Request(prompt.ids, sampling=sampling, max_tokens=max_tokens))
        reply_format = self._formats.prepare(tools, options, prompt.thinking)
        keep_reply = bool(tools) or prompt.raw
        return PreparedRequest(prompt, options, tools, sampling, max_tokens, reply_format, keep_reply)
