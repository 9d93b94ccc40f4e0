"""Decides who may talk to the server."""

import hmac
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from qwenlet.protocols.errors import HttpError

# No web site can have these origins: they belong to programs that are installed on the machine.
DESKTOP_SCHEMES = ("app", "tauri", "vscode-webview", "vscode-file")


@dataclass(frozen=True)
class AccessPolicy:
    """The key that clients must send, and the host names and web origins that are allowed besides local ones."""

    api_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()  # `*` in one stands for any characters

    def check(self, headers: Headers, needs_key: bool) -> None:
        """Raises an HttpError unless the request may be answered."""
        host = headers.get("host", "localhost")
        name = _host_name(host)[:100]
        if not self._allows_host(name):
            raise HttpError(403, f"The host name {name!r} is not allowed. Start the server with --allow-host {name}")
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host and not self.allows_origin(origin):
            shown = origin[:100]
            raise HttpError(403, f"Pages from {shown!r} are not allowed. Start the server with --allow-origin {shown}")
        if needs_key and not self._has_key(headers):
            raise HttpError(401, "The API key is missing or wrong. Send the server's --api-key as a bearer token.")

    def allows_origin(self, origin: str) -> bool:
        """Whether a page from another origin may call the APIs."""
        scheme, _, host = origin.partition("://")
        if scheme in DESKTOP_SCHEMES:
            return True
        if scheme in ("http", "https") and _is_loopback(_host_name(host)):
            return True
        return any(fnmatchcase(origin.lower(), _only_stars(pattern)) for pattern in self.origins)

    def _allows_host(self, name: str) -> bool:
        """A web page reaches a local server by pointing a name of its own at it, so addresses are always safe."""
        if name == "localhost" or _address(name):
            return True
        return any(_host_name(host) in ("*", name) for host in self.hosts)

    def _has_key(self, headers: Headers) -> bool:
        if not self.api_key:
            return True
        bearer = headers.get("authorization", "").partition(" ")[2]
        offered = bearer, headers.get("x-api-key", "")
        return any(hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in offered)


def _only_stars(pattern: str) -> str:
    """The pattern for fnmatch, in which the brackets of an IPv6 address would be a set of characters."""
    return pattern.lower().rstrip("/").replace("[", "[[]")


def _host_name(host: str) -> str:
    """The name or address in `host:port`."""
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    if address := _address(name):
        return address.is_loopback or address.is_unspecified
    return name == "localhost" or name.endswith(".localhost")
