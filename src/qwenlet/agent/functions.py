"""Runs Python functions as tools."""

import asyncio
import inspect
import json
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import pydantic
import pydantic_core
from PIL import Image

from qwenlet.agent.loop import RunnableTool, ToolFailure, ToolLoop, ToolResult
from qwenlet.agent.results import ResultFitter, text_part
from qwenlet.chat.functions import describe_function
from qwenlet.chat.messages import Messages
from qwenlet.chat.reply import Reply
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import process_lock
from qwenlet.core.report import notice
from qwenlet.media.sources import png_url

LOOP_THREAD = "qwenlet-tools"
_starting_loop = process_lock()


def function_loop(
    messages: Messages,
    functions: Iterable[Callable[..., Any]],
    max_steps: int,
    options: Mapping[str, Any],
    fitter: ResultFitter,
) -> ToolLoop:
    """Returns the tool loop for the arguments of `Model.act`."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence):
        raise RequestError("messages must be a string or a list of at least one message.")
    if not isinstance(functions, Iterable):
        raise RequestError("tools must be a list of Python functions.")
    return ToolLoop(list(messages), list(map(function_tool, functions)), max_steps, options, fitter)


def noting_no_answer(reply: Reply, max_steps: int) -> Reply:
    """Returns a loop's last reply, with a notice if it is no answer."""
    if reply.finish_reason == "tool_calls":
        text = f"The model still calls tools at the limit of max_steps={max_steps}, so there is no answer."
        reply.notices.append(text)
        notice(text)
    return reply


def function_tool(function: Callable[..., Any]) -> RunnableTool:
    """A tool whose arguments are converted to the function's types, and whose exceptions are failures of the call."""
    if not callable(function):
        raise RequestError(f"act runs its tools, so each must be a Python function, not {function!r:.60}.")
    description = describe_function(function)
    adapter = pydantic.TypeAdapter[Any](cast(Any, function))

    def call(arguments: Json) -> Any:
        with _as_failure():
            return adapter.validate_python(arguments)

    def run(arguments: Json) -> ToolResult:
        with _as_failure():
            value = call(arguments)
            return _as_result(_wait_for(value) if inspect.isawaitable(value) else value)

    async def arun(arguments: Json) -> ToolResult:
        with _as_failure():
            is_async = inspect.iscoroutinefunction(function)
            value = call(arguments) if is_async else await asyncio.to_thread(call, arguments)
            return await asyncio.to_thread(_as_result, await value if inspect.isawaitable(value) else value)

    return RunnableTool(description, run, arun)


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except ToolFailure:
        raise
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        raise ToolFailure("; ".join(faults)) from error
    except Exception as error:
        raise ToolFailure(f"{type(error).__name__}: {error}") from error


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    """Awaits on the tools' own thread, since the caller's may already run a loop, as in a notebook."""

    async def wait() -> Any:
        return await awaitable

    if threading.current_thread().name == LOOP_THREAD:
        raise RequestError("Inside an async tool, act would wait for itself. Await aact there.")
    with _starting_loop:
        event_loop = _event_loop(os.getpid())
    running = asyncio.run_coroutine_threadsafe(wait(), event_loop)
    try:
        return running.result()
    finally:
        running.cancel()  # after Ctrl-C


@cache
def _event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """The one loop of a process's async tools. It stays open, since a client that they share is bound to it."""
    event_loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a tool's, which its caller gets
                event_loop.run_forever()

    threading.Thread(target=serve, name=LOOP_THREAD, daemon=True).start()
    return event_loop


def _as_result(value: Any) -> ToolResult:
    items = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(item, Image.Image) for item in items):
        return _as_text(value)
    return [
        {"type": "image", "image": png_url(item)} if isinstance(item, Image.Image) else text_part(_as_text(item))
        for item in items
    ]


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    plain = pydantic_core.to_jsonable_python(value, fallback=str)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
