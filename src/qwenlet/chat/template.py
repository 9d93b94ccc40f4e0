"""Writes a conversation with a model's own template, which is a stranger's code and gets a sandbox and a time limit."""

import json
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from propcache import cached_property

from qwenlet.chat.messages import Message
from qwenlet.chat.qwen_format import CallForm, last_query, with_tools_as_text
from qwenlet.checkpoint.added_tokens import QUOTE
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import raise_if_cancelled

OUR_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "enable_thinking", "bos_token", "eos_token"})
JSON_CALL = re.compile(r'"arguments\\?": ')
# SmolLM3's template obeys these anywhere in the system text and cuts them out, which could join a control token's name.
SWITCH = "(?:no_think|think|system_override)"
ONLY_LIKE_A_SWITCH = re.compile(rf"(?<=\w)/(?={SWITCH})|/(?={SWITCH}[^\s.,;:!])")
MAX_SECONDS = 5
SECONDS_PER_MESSAGE = 0.005  # more, so that a long conversation is not taken for a broken template
MAX_LENGTH = 1 << 26


class TemplateFormat:
    """A template, with the variables that it expects. What it would leave out is written into plain turns."""

    def __init__(self, source: str, bos: str, eos: str, is_qwen35: bool) -> None:
        self.source = source
        self._template = Template(source)
        self._bos = bos
        self._eos = eos
        self.call_form: CallForm = "json" if "<tool_call>" in source and JSON_CALL.search(source) else "tags"
        self.lists_tools = is_qwen35 or self.call_form == "json"  # any other asks for calls that nothing here reads
        self.writes_calls = self.lists_tools and "tool_calls" in source
        self.has_switches = "/no_think" in source
        # SmolLM3's first template has the other name.
        self.tools_variable = "tools" if "tools" in self._template.variables else "xml_tools"
        self.arguments = self._template.variables - OUR_VARIABLES  # the names that a request may set

    def render(
        self, messages: Sequence[Message], tools: Sequence[Json], think: bool, arguments: Mapping[str, Any]
    ) -> str:
        """The prompt for the next reply."""
        if self.has_switches and messages[0].role == "system":
            messages = [_with_only_meant_switches(messages[0], bool(tools)), *messages[1:]]
        if not self.writes_calls and (tools or any(message.calls or message.role == "tool" for message in messages)):
            messages = with_tools_as_text(messages, [] if self.lists_tools else tools, self.call_form)
        if any(message.role == "system" for message in messages[1:]) and not self.shows_later_system_text:
            messages = _in_usual_order(messages)
        try:
            return self._render(messages, tools, think, arguments)
        except TemplateRefusal:
            return self._render(_in_usual_order(messages), tools, think, arguments)
        except ModelError:
            if not arguments:
                raise
        self._render(messages, tools, think, {})  # raises if the fault is the template's own
        names = ", ".join(arguments)
        raise RequestError(f"The model's chat template fails with these chat_template_kwargs: {names}. Check them.")

    def leaves_thought_to_reply(self, think: bool) -> bool:
        """Whether a prompt that ends with no think block asks the model to open one."""
        return "enable_thinking" in self._template.variables and (think or self.has_switches)

    @cached_property
    def gap_after_thought(self) -> str:
        """The line breaks that the model knows after `</think>`. With others, its answer can go astray."""
        ending = self._probe(Message("user", "?")).rpartition("</think>")[2]
        return ending if ending.isspace() else "\n\n"

    @cached_property
    def shows_later_system_text(self) -> bool:
        """Some templates refuse a system message in mid-conversation, and some pass over it."""
        return QUOTE in self._probe(Message("user", "?"), Message("system", QUOTE))

    def _probe(self, *messages: Message) -> str:
        """The prompt for a made-up conversation, or nothing if the template will not have it."""
        try:
            return self._render(messages, [], False, {})
        except (TemplateRefusal, ModelError):
            return ""

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Json], think: bool, arguments: Mapping[str, Any]
    ) -> str:
        if tools and self.lists_tools:
            arguments = {**arguments, self.tools_variable: tools}
        return self._template.render(
            **{"tools": None, **arguments},
            messages=[_as_json(message) for message in messages],
            add_generation_prompt=True,
            enable_thinking=think,
            bos_token=self._bos,
            eos_token=self._eos,
        )


def _with_only_meant_switches(system: Message, has_tools: bool) -> Message:
    """Quotes what merely looks like a switch, such as a part of an address or of `</think>`."""
    text = ONLY_LIKE_A_SWITCH.sub(f"/{QUOTE}", system.content)
    if has_tools and "/system_override" in text:
        raise RequestError("With /system_override the model's chat template leaves out the tools. Remove it.")
    return replace(system, content=text)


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


class TemplateRefusal(RequestError):
    """The template raised an exception of its own."""


class Template:
    """A compiled Jinja template, in the dialect of transformers."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.filters["string"] = _to_string
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            self._template = sandbox.from_string(source)
            self.variables = frozenset(jinja2.meta.find_undeclared_variables(sandbox.parse(source)))  # that it reads
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise _unusable(error) from error

    def render(self, /, **variables: Any) -> str:
        """The template's text. Raises RequestError if it refuses the messages, and ModelError if it fails."""
        seconds = MAX_SECONDS + SECONDS_PER_MESSAGE * len(variables.get("messages", ()))
        deadline = time.monotonic() + seconds

        def watch(*_: Any) -> Any:  # a loop in a template calls nothing that could check the time
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {seconds:.0f} seconds")
            raise_if_cancelled()
            return watch

        previous = sys.gettrace()
        sys.settrace(watch)
        try:
            return self._text(variables)
        except RequestError:
            raise
        except Exception as error:
            raise _unusable(error) from error
        finally:
            sys.settrace(previous)

    def _text(self, variables: dict[str, Any]) -> str:
        pieces = []
        length = 0
        for piece in self._template.generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > MAX_LENGTH:
                raise OverflowError("it writes an enormous text")
        return "".join(pieces)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the replies for transformers' trainer, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also refuses the arithmetic that could fill the memory in one step."""

    intercepted_binops = frozenset({"*", "**", "+"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        size = _size(left) * _size(right) if operator == "*" else _size(left) + _size(right)
        if operator == "**" or size > MAX_LENGTH:
            raise OverflowError("it builds an enormous value")
        return super().call_binop(context, operator, left, right)


def _size(value: Any) -> float:
    return abs(value) if isinstance(value, int | float) else len(value)


def _refuse(message: str) -> NoReturn:
    raise TemplateRefusal(f"The model's chat template refuses these messages: {message!s:.300}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _to_string(value: Any) -> str:
    """Like `str`, but the strings in a dict or a list keep their quoting marks, which `repr` would spell out."""
    if isinstance(value, str):
        return value
    return re.sub(r"\\\\|\\ud800", lambda escape: QUOTE if escape[0] == r"\ud800" else escape[0], str(value))


def _unusable(error: Exception) -> ModelError:
    return ModelError(f"The model's chat template cannot be run: {error!s:.200}. Use another copy of the model.")
