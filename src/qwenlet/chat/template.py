"""Runs a chat template from a model file. It is a stranger's code, so it gets a sandbox and a time limit."""

import json
import re
import sys
import time
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qwenlet.checkpoint.added_tokens import QUOTE
from qwenlet.core.cancellation import raise_if_cancelled
from qwenlet.core.errors import ModelError, RequestError

MAX_SECONDS = 5
SECONDS_PER_MESSAGE = 0.005  # more, so that a long conversation is not taken for a broken template
MAX_LENGTH = 1 << 26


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
        sandbox.globals["strftime_now"] = _format_now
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


def _format_now(form: str) -> str:
    return datetime.now().strftime(form)


def _unusable(error: Exception) -> ModelError:
    return ModelError(f"The model's chat template cannot be run: {error!s:.200}. Use another copy of the model.")
