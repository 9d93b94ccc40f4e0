"""Does the work before the engine: messages and options in, a prepared request out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from qwenlet.chat.attachments import AttachmentDecoder
from qwenlet.chat.formats import FormatCompiler
from qwenlet.chat.messages import Message, Messages, read_messages, read_tools
from qwenlet.chat.options import Options, default_sampling
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt, PromptBuilder
from qwenlet.chat.qwen_format import last_query
from qwenlet.chat.size import PromptSize
from qwenlet.core.config import ModelConfig
from qwenlet.core.json import Json
from qwenlet.core.lru_cache import LruCache
from qwenlet.core.report import listed, notice
from qwenlet.engine.request import Request
from qwenlet.engine.sampling import Sampling

LOGGED_BYTES = 1 << 16


class RequestPreparer:
    """Prepares the requests of one model. Safe from any thread, and slow enough to belong on none that others need."""

    def __init__(
        self,
        config: ModelConfig,
        prompter: PromptBuilder,
        attachments: AttachmentDecoder,
        published_sampling: Mapping[str, float],
        check: Callable[[Request], None],
    ) -> None:
        """`check` raises for a request that the engine would refuse."""
        self.prompter = prompter
        self.attachments = attachments
        self._config = config
        self._formats = FormatCompiler(prompter.tokenizer, config.vocab_size, prompter.call_form)
        self._published_sampling = published_sampling
        self._check = check
        self._logged = LruCache[str, bool](LOGGED_BYTES)  # notices, so that each turn of a chat does not repeat one

    def thinks(self, options: Options) -> bool:
        """Whether a reply with these options begins by reasoning."""
        think = options.think
        if think is None:
            think = options.chat_template_kwargs.get("enable_thinking")
        if not isinstance(think, bool):
            return self.prompter.thinks_by_default
        return think and self.prompter.can_think

    def default_sampling(self, think: bool, has_pictures: bool) -> Sampling:
        """The model's own sampling for such a reply."""
        return default_sampling(self._config, think, self._published_sampling, has_pictures)

    def prompt(self, messages: Messages, options: Options) -> Prompt:
        """The prompt that `chat` would give the model."""
        conversation, tools = self._read(messages, options)
        return self._prompt(conversation, tools, options)

    def chat(self, messages: Messages, options: Options) -> PreparedRequest:
        """Prepares the next reply of a conversation."""
        conversation, tools = self._read(messages, options)
        prepared = self.completion(self._prompt(conversation, tools, options), options, tools)
        notices = [text for message in conversation for text in message.notices]
        prepared = replace(prepared, notices=[*notices, *self._unused_arguments(options)])
        since_query = conversation[last_query(conversation) + 1 :]
        if any(message.role == "assistant" for message in since_query):
            return replace(prepared, tool_loop=conversation)
        return prepared

    def completion(self, prompt: Prompt, options: Options, tools: Sequence[Json] = ()) -> PreparedRequest:
        """Prepares the continuation of tokens that are already in the model's format."""
        room = max(self._config.context - len(prompt.ids), 1)
        max_tokens = min(options.max_tokens or room, room)
        sampling = options.sampling(self.default_sampling(self.thinks(options), bool(prompt.pictures)))
        self._check(Request(prompt.ids, sampling=sampling, max_tokens=max_tokens))
        reply_format = self._formats.prepare(tools, options, prompt.thinking)
        keep_reply = bool(tools) or prompt.raw
        return PreparedRequest(prompt, options, tools, sampling, max_tokens, reply_format, keep_reply)

    def _unused_arguments(self, options: Options) -> list[str]:
        """A notice of the `chat_template_kwargs` that change nothing. Clients send such keys to every model alike."""
        arguments = dict(options.chat_template_kwargs)
        if arguments.get("enable_thinking") is self.thinks(options):
            del arguments["enable_thinking"]
        unused = [f"{name!r:.40}" for name in arguments if not self.prompter.takes_argument(name)]
        if not unused:
            return []
        text = f"These chat_template_kwargs have no effect with this model's chat format: {listed(unused)}."
        if self._logged.get(text) is None:
            self._logged.put(text, True, len(text))
            notice(text)
        return [text]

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
