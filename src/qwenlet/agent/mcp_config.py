"""Reads the `mcpServers` JSON that MCP clients share."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import ConfigDict, PrivateAttr

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.core.validation import Must, Record
from qwenlet.documents.text import read_file

VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")
EXAMPLE = '{"mcpServers": {"NAME": {"command": "...", "args": [...]}}}'
URL = re.compile(r"(?P<scheme>https?://)(?:[^\s/?#]*@)?(?P<host>[^\s/?#'\"]+)[^\s'\"]*")
IN_URL = re.compile(r"(?<==)[^&#]+|(?<=:)[^/:@]+(?=@)|(?<=/)[^/?#.:]{16,}")  # a value, a password or a token
SECRET_NAME = re.compile(r"key|token|secret|pass|auth|cookie", re.IGNORECASE)
SHORTEST_SECRET = 4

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
    _variables: dict[str, str] = PrivateAttr(default_factory=dict)  # that were filled in, by name

    def without_secrets(self, complaint: str) -> str:
        """Hides what may be a key in an error, which may quote these settings. Of a URL, only the host stays."""
        named = [value for name, value in (*self.env.items(), *self.headers.items()) if SECRET_NAME.search(name)]
        in_url = IN_URL.findall(self.url or "")
        secrets = [*(word for value in named for word in value.split()[-1:]), *in_url, *map(unquote, in_url)]
        shown = dict.fromkeys(secrets, "***") | {value: f"${{{name}}}" for name, value in self._variables.items()}
        complaint = URL.sub(r"\g<scheme>\g<host>", complaint)
        for secret in sorted(shown, key=len, reverse=True):
            if len(secret) >= SHORTEST_SECRET:
                complaint = complaint.replace(secret, shown[secret])
        return complaint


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
    names = [match["name"] for match in VARIABLE.finditer(json.dumps(entry))]
    config._variables = {variable: os.environ[variable] for variable in names if variable in os.environ}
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
