"""Offers the tools of MCP servers to the tool loop, through the official SDK, which runs on a thread of its own."""

import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO, cast

import anyio
import httpx2
import mcp
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from qwenlet.agent.loop import RunnableTool, ToolResult
from qwenlet.agent.mcp_config import McpServerConfig
from qwenlet.agent.results import text_part
from qwenlet.chat.functions import drop_titles
from qwenlet.core.errors import Error
from qwenlet.core.json import Json
from qwenlet.core.report import notice

MAX_TOOLS = 10_000
LOG_TAIL_BYTES = 16_384  # more than is shown, so that no secret is cut in two
SHOWN_CHARACTERS = 600
CLOSING_SECONDS = 10


class McpError(Error):
    """An MCP server could not be started or reached, hung, or ended."""


@dataclass(frozen=True)
class McpTools:
    """What the servers offer."""

    tools: list[RunnableTool]
    instructions: list[str]  # on how to use them, for the system message


@contextmanager
def connect(configs: Mapping[str, McpServerConfig], timeout_seconds: float) -> Iterator[McpTools]:
    """Starts or reaches the servers, and lets go of them at the end. Each has this long to start, and for each call."""
    with start_blocking_portal() as portal, ExitStack() as stack:
        servers = []
        for name, config in configs.items():
            servers.append(_McpConnection(name, config, portal, timeout_seconds))
            stack.callback(servers[-1].close)
        listed = [(server, tool) for server in servers for tool in server.wait_for_tools()]
        uses = Counter(tool.name for _, tool in listed)
        tools = []
        for server, tool in listed:
            name = tool.name if uses[tool.name] == 1 else f"{server.name}__{tool.name}"
            tools.append(RunnableTool(_description(name, tool), partial(server.call, tool.name)))
        if not tools:
            raise McpError("The MCP servers offer no tools. Check their settings.")
        yield McpTools(tools, [server.instructions for server in servers if server.instructions])


def _description(name: str, tool: types.Tool) -> Json:
    parameters = dict(tool.input_schema)
    drop_titles(parameters)
    function = {"name": re.sub(r"[<>\s]", "_", name), "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": function}


class _McpConnection:
    """The connection to one server, which a task holds open."""

    def __init__(self, name: str, config: McpServerConfig, portal: BlockingPortal, timeout_seconds: float) -> None:
        self.name = name
        self.instructions: str | None = None
        self._config = config
        self._portal = portal
        self._timeout_seconds = timeout_seconds
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (for the server's stderr, until `close`)
        self._client: mcp.Client | None = None
        self._tools = Future[list[types.Tool]]()
        self._leaving = portal.call(anyio.Event)
        self._scope = portal.call(anyio.CancelScope)
        self._task = portal.start_task_soon(self._hold_open)

    def wait_for_tools(self) -> list[types.Tool]:
        """Waits until the server has started."""
        try:
            failure = self._tools.exception(self._timeout_seconds)
        except TimeoutError:
            raise self._too_slow("start") from None
        if failure:
            verb = "be reached" if self._config.url else "start"
            raise self._error(f"could not {verb}: {self._cause(failure)}. Check its settings.")
        return self._tools.result()

    def call(self, tool: str, arguments: Json) -> ToolResult:
        """Runs a tool. A refusal is a result like any other, but a server that is gone is an error."""
        assert self._client
        running = self._portal.start_task_soon(self._client.call_tool, tool, arguments)
        try:
            failure = running.exception(self._timeout_seconds)
        except TimeoutError:
            raise self._too_slow(f"finish {tool}") from None
        finally:
            running.cancel()
        if not failure:
            return _as_content(running.result())
        if isinstance(failure, mcp.MCPError) and failure.code != types.CONNECTION_CLOSED:
            return f"Error: {self._config.without_secrets(failure.message)}"
        raise self._error(f"failed while it ran {tool}: {self._cause(failure)}. Check the server.")

    def close(self) -> None:
        """Ends the session, and the process if there is one."""
        self._portal.call(self._leave)
        self._task.result()
        self._log.close()

    def _leave(self) -> None:
        self._leaving.set()
        self._scope.deadline = anyio.current_time() + (CLOSING_SECONDS if self._client else 0)

    async def _hold_open(self) -> None:
        with self._scope:
            try:
                async with mcp.Client(self._transport(), validate_tool_results=False) as client:
                    tools = await _all_tools(client)
                    self._client = client
                    self.instructions = client.instructions
                    self._tools.set_result(tools)
                    await self._leaving.wait()
            except Exception as error:  # after the start, the call that it breaks reports it
                if not self._tools.done():
                    self._tools.set_exception(error)

    def _transport(self) -> Any:
        config = self._config
        if config.url and config.type == "sse":
            return sse_client(config.url, dict(config.headers), self._timeout_seconds)
        if config.url:
            return _over_http(config.url, config.headers)
        parameters = mcp.StdioServerParameters(
            command=os.path.expanduser(config.command or ""),  # noqa: PTH111
            args=list(config.args),
            env=dict(config.env),
            cwd=config.cwd,
        )
        return mcp.stdio_client(parameters, errlog=cast(TextIO, self._log))  # only its descriptor is used

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        line = self._config.without_secrets(str(error)).partition("\n")[0]
        return line.rstrip(".")[:SHOWN_CHARACTERS] or type(error).__name__

    def _too_slow(self, what: str) -> McpError:
        return self._error(f"did not {what} in {self._timeout_seconds:g} s. If it needs longer, raise --mcp-timeout.")

    def _error(self, problem: str) -> McpError:
        log = self._log
        log.seek(max(log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
        lines = self._config.without_secrets(log.read().decode(errors="replace")).strip().splitlines()
        last_words = f" Its last output was: {lines[-1][-SHOWN_CHARACTERS:]}" if lines else ""
        return McpError(f"The MCP server {self.name} {problem}{last_words}")


@asynccontextmanager
async def _over_http(url: str, headers: Mapping[str, str]) -> AsyncIterator[Any]:
    async with (
        httpx2.AsyncClient(headers=dict(headers), timeout=None) as http,
        streamable_http_client(url, http_client=http) as streams,
    ):
        yield streams


async def _all_tools(client: mcp.Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        if len(tools) > MAX_TOOLS:
            raise McpError(f"it lists over {MAX_TOOLS:,} tools")
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _as_content(result: types.CallToolResult) -> ToolResult:
    """Text, images and PDFs reach the model. Anything else is named, to the model and to the user."""
    parts = [_part(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [text_part(json.dumps(result.structured_content, ensure_ascii=False))]
    for part in parts[:-1]:
        if "text" in part:
            part["text"] += "\n"
    if result.is_error:
        parts.insert(0, text_part("Error: "))
    if all("text" in part for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


def _part(block: types.ContentBlock) -> Json:
    if isinstance(block, types.TextContent):
        return text_part(block.text)
    if isinstance(block, types.ResourceLink):
        return text_part(f"{block.name}: {block.uri}")  # only named: a server must not make us read a file or a URL
    if not isinstance(block, types.EmbeddedResource):
        return _binary(block.mime_type, block.data)
    if isinstance(block.resource, types.TextResourceContents):
        return text_part(block.resource.text)
    return _binary(block.resource.mime_type or "binary", block.resource.blob)


def _binary(mime_type: str, encoded: str) -> Json:
    if mime_type.startswith("image/") and "svg" not in mime_type:
        return {"type": "image", "image": f"data:image/*;base64,{encoded}"}
    if mime_type == "application/pdf":
        return {"type": "file", "file": f"data:application/pdf;base64,{encoded}"}
    notice("A tool returned %.60s data, which the model cannot read, so it is left out.", mime_type)
    return text_part(f"[{mime_type[:60]} data, which cannot be shown]")
