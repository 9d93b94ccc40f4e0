"""Runs Python functions as tools."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

import pydantic
import pydantic_core
from PIL import Image

from qwenlet.agent.loop import ChatFunction, RunnableTool, ToolResult, run_loop
from qwenlet.chat.functions import describe_function
from qwenlet.chat.messages import Messages
from qwenlet.chat.reply import Reply
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice


def act(
    chat: ChatFunction,
    messages: Messages,
    functions: Iterable[Callable[..., Any]],
    max_steps: int,
    options: Mapping[str, Any],
) -> Reply:
    """`Model.act`, given `Model.chat`."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence):
        raise RequestError("messages must be a string or a list of at least one message.")
    if not isinstance(functions, Iterable):
        raise RequestError("tools must be a list of Python functions.")
    reply = run_loop(chat, list(messages), list(map(function_tool, functions)), max_steps, options)
    if reply.finish_reason == "tool_calls":
        notice("The model still calls tools at the limit of max_steps=%d, so there is no answer.", max_steps)
    return reply


def function_tool(function: Callable[..., Any]) -> RunnableTool:
    """A tool whose arguments are converted to the function's types, and whose exceptions become its result."""
    if not callable(function):
        raise RequestError(f"act runs its tools, so each must be a Python function, not {function!r:.60}.")
    description = describe_function(function)
    return RunnableTool(description, partial(_run, pydantic.TypeAdapter(cast(Any, function))))


def _run(caller: "pydantic.TypeAdapter[Any]", arguments: Json) -> ToolResult:
    try:
        value = caller.validate_python(arguments)
        return _as_result(_wait_for(value) if inspect.isawaitable(value) else value)
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        return f"Error: {'; '.join(faults)}"
    except Exception as error:
        return f"Error: {type(error).__name__}: {error}"


def _wait_for(awaitable: Awaitable[Any]) -> Any:
    """Awaits on a thread of its own, since the caller's may already run a loop, as in a notebook."""

    async def wait() -> Any:
        return await awaitable

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, wait()).result()


def _as_result(value: Any) -> ToolResult:
    items = value if isinstance(value, list | tuple) else [value]
    if not any(isinstance(item, Image.Image) for item in items):
        return _as_text(value)
    return [
        {"type": "image", "image": item} if isinstance(item, Image.Image) else {"type": "text", "text": _as_text(item)}
        for item in items
    ]


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    plain = pydantic_core.to_jsonable_python(value, fallback=str)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
