"""The tools of `qwenlet run --mcp`: each call is shown, and is run only if the user allows it."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from qwenlet.agent.loop import RunnableTool, ToolResult
from qwenlet.agent.mcp_client import McpTools, connect
from qwenlet.agent.mcp_config import read_servers
from qwenlet.agent.signals import exiting_on_termination
from qwenlet.cli.output import dimmed, visible_json
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import printable

KEYBOARD = "CON" if os.name == "nt" else "/dev/tty"
SHOWN_CHARACTERS = 300  # of a result


@contextmanager
def supervised_tools(config: Path, allowed: Sequence[str], timeout_seconds: float) -> Iterator[McpTools]:
    """The tools of the servers in a file. Those whose names match one of `allowed` run without a question."""
    logging.getLogger("mcp").addHandler(logging.NullHandler())  # the SDK logs tracebacks of what we report in words
    with exiting_on_termination(), connect(read_servers(config), timeout_seconds) as offered:
        names = [tool.name for tool in offered.tools]
        trusted: set[str] = set()
        for pattern in allowed:
            matching = {name for name in names if fnmatchcase(name, pattern)}
            if not matching:
                raise RequestError(f"--allow {pattern} matches no tool. These are the tools: {', '.join(names)}.")
            trusted |= matching
        tools = [replace(tool, run=partial(_run_if_allowed, tool, trusted)) for tool in offered.tools]
        yield replace(offered, tools=tools)


def _run_if_allowed(tool: RunnableTool, trusted: set[str], arguments: Json) -> ToolResult:
    print(f"{printable(tool.name)}({visible_json(arguments)})", file=sys.stderr, flush=True)
    if tool.name not in trusted:
        answer = _ask(tool.name)
        if answer in ("a", "always"):
            trusted.add(tool.name)
        elif answer not in ("y", "yes"):
            dimmed("  Not run.\n")
            return "Error: The user did not allow this call."
    result = tool.run(arguments)
    dimmed(f"  {_summary(result)}\n")
    return result


def _ask(name: str) -> str:
    """Asks at the keyboard even when stdin is a pipe, whose text is the prompt and must not give consent."""
    is_typed = sys.stdin and sys.stdin.isatty()
    try:
        with nullcontext(sys.stdin) if is_typed else Path(KEYBOARD).open(errors="replace") as keyboard:
            print("  Run it? [y]es, [N]o, [a]lways for this tool: ", end="", file=sys.stderr, flush=True)
            return keyboard.readline().strip().lower()
    except OSError:
        raise RequestError(f"There is no terminal in which to ask about this call. Add --allow {name}.") from None


def _summary(result: ToolResult) -> str:
    if not isinstance(result, str):
        result = " ".join(part.get("text", f"[{part['type']}]") for part in result)
    line = " ".join(result.split())
    return line if len(line) <= SHOWN_CHARACTERS else f"{line[:SHOWN_CHARACTERS]} ..."
