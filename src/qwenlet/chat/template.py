"""Runs a chat template from a model file. It is a stranger's code, so it gets a sandbox and a time limit."""

import json
import sys
import time
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qwenlet.core.errors import ModelError, RequestError

MAX_SECONDS = 5
MAX_LENGTH = 1 << 26


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(x) if isinstance(x, int | float) else len(x) for x in (left, right)]
        if operator == "**" or (sizes[0] * sizes[1] if operator == "*" else sum(sizes)) > MAX_LENGTH:
            raise OverflowError("it builds an enormous value")
        return super().call_binop(context, operator, left, right)


def _refuse(message: str) -> NoReturn:
    raise RequestError(f"The model's chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _unusable(error: Exception) -> ModelError:
    return ModelError(f"The model's chat template cannot be run: {error!s:.200}. Use another copy of the model.")


class Template:
    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = sandbox.from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise _unusable(error) from error

    def render(self, **variables: Any) -> str:
        deadline = time.monotonic() + MAX_SECONDS

        def watch(*_: Any) -> Any:  # a loop in a template calls nothing that could check the time
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {MAX_SECONDS} seconds")
            return watch

        previous = sys.gettrace()
        sys.settrace(watch)
        try:
            return self._template.render(variables)
        except RequestError:
            raise
        except Exception as error:
            raise _unusable(error) from error
        finally:
            sys.settrace(previous)
