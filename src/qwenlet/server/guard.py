"""Decides who may talk to the server."""

import hmac
import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from qwenlet.protocols.errors import Refusal


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def check(self, headers: Headers, needs_key: bool) -> None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._knows(name := _name_of(host)):
            raise Refusal(
                403, f"The host name {name[:100]!r} is not allowed. Start the server with --allow-host {name[:100]}"
            )
        if origin is not None and origin.partition("://")[2] != host and not {"*", origin} & set(self.origins):
            raise Refusal(
                403, f"Pages from {origin[:100]!r} are not allowed. Start the server with --allow-origin {origin[:100]}"
            )
        if self.api_key and needs_key:
            offered = headers.get("authorization", "").partition(" ")[2], headers.get("x-api-key", "")
            if not any(hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in offered):
                raise Refusal(401, "The API key is missing or wrong. Send the server's --api-key as a bearer token.")

    def _knows(self, name: str) -> bool:
        """A web page reaches a local server by pointing a name of its own at it, so addresses are always safe."""
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        return name == "localhost" or bool({"*", name} & set(map(_name_of, self.hosts)))


def _name_of(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or host
    return host
