"""Reads the `mcpServers` JSON that MCP clients share."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.core.validation import Must, Record
from qwenlet.documents.text import read_file

VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
EXAMPLE = '{"mcpServers": {"NAME": {"command": "...", "args": [...]}}}'

Text = Annotated[str, Must("a string")]
Texts = Annotated[Mapping[str, str], Must("an object whose values are strings")]
Transport = Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"]


class McpServerConfig(Record):
    """How to start one server, or where to reach it."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: Annotated[Transport, Must("stdio, http or sse")] | None = None
    command: Text | None = None
    args: Annotated[Sequence[str], Must("a list of strings")] = ()
    env: Texts = {}
    cwd: Text | None = None
    url: Text | None = None
    headers: Texts = {}


def read_servers(path: Path) -> dict[str, McpServerConfig]:
    """The servers in a file that are not disabled, by name."""
    try:
        content = json.loads(read_file(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError(f"{path} is not valid JSON: {error}.") from None
    listed = content.get("mcpServers", content.get("servers")) if isinstance(content, dict) else None
    if not isinstance(listed, dict) or not all(isinstance(entry, dict) for entry in listed.values()):
        raise RequestError(f"{path} must list MCP servers, as in {EXAMPLE}.")
    servers = {}
    for name, entry in listed.items():
        if not entry.pop("disabled", False):
            try:
                servers[name] = _server(name, entry)
            except RequestError as error:
                raise RequestError(f"The MCP server {name} in {path} is not set up rightly: {error}") from None
    if not servers:
        raise RequestError(f"{path} has no MCP server that is enabled. Add one, as in {EXAMPLE}.")
    return servers


def _server(name: str, entry: dict[str, Any]) -> McpServerConfig:
    if unknown := [key for key in entry if key not in McpServerConfig.model_fields and key != "description"]:
        notice("These settings of the MCP server %s are not used: %s.", name, ", ".join(unknown))
    config = McpServerConfig.of({key: _expanded(entry[key]) for key in McpServerConfig.model_fields if key in entry})
    if bool(config.command) == bool(config.url):
        raise RequestError("it needs either a command or a url.")
    if config.url and not config.url.startswith(("http://", "https://")):
        raise RequestError("its url must begin with http:// or https://.")
    return config


def _expanded(value: Any) -> Any:
    """Fills in ${NAME} and ${NAME:-default}, in a string or in the strings of a list or an object."""
    if isinstance(value, list):
        return list(map(_filled_in, value))
    if isinstance(value, dict):
        return {key: _filled_in(item) for key, item in value.items()}
    return _filled_in(value)


def _filled_in(value: Any) -> Any:
    return VARIABLE.sub(_variable, value) if isinstance(value, str) else value


def _variable(match: re.Match[str]) -> str:
    value = os.environ.get(match["name"], match["default"])
    if value is None:
        raise RequestError(f"it uses the environment variable {match['name']}, which is not set.")
    return value
