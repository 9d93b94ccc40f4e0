"""Receives and parses request bodies, within limits that bound their memory and their hold on the GIL."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from starlette.requests import ClientDisconnect, Request

from qwenlet.core.json import Json, require_shallow
from qwenlet.protocols.errors import HttpError

MAX_BODY_BYTES = 32 << 20
MAX_BODY_NESTING = 100
MAX_VALUES = 1_200_000  # the longest context as token ids, and some more
MAX_CONTAINERS = 200_000
BODY_SECONDS = 120
SMALL_BODY_BYTES = 256 << 10  # is parsed on the event loop, and waits for no other
LARGE_BODIES_BYTES = 64 << 20  # being received and prepared at once; more wait in their sockets
COUNTED_AT_ONCE = 1 << 19


class LargeBodies:
    """Makes large bodies take turns, in order of arrival, so that together they take bounded memory."""

    def __init__(self) -> None:
        self._free_bytes = LARGE_BODIES_BYTES
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def room_for(self, size_bytes: int) -> AsyncIterator[None]:
        async with self._first_in_line:
            while size_bytes > self._free_bytes:
                self._freed.clear()
                await self._freed.wait()
            self._free_bytes -= size_bytes
        try:
            yield
        finally:
            self._free_bytes += size_bytes
            self._freed.set()


def _too_large() -> HttpError:
    return HttpError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less.")


class IncomingBody:
    """The bytes of one body, as they arrive."""

    def __init__(self, request: Request) -> None:
        self.data = bytearray()
        self.most_bytes = int(request.headers.get("content-length", MAX_BODY_BYTES))
        self._pieces = request.stream()
        if self.most_bytes > MAX_BODY_BYTES:
            raise _too_large()

    async def receive(self, limit_bytes: int) -> bool:
        """Reads until the body ends, which gives True, or passes the limit."""
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in self._pieces:
                    self.data += piece
                    if len(self.data) > limit_bytes:
                        return False
        except (TimeoutError, ClientDisconnect):
            raise HttpError(408, "The body did not arrive. Send the request again.") from None
        return True

    async def receive_the_rest(self) -> None:
        if not await self.receive(MAX_BODY_BYTES):
            raise _too_large()


def parse_body(data: bytearray) -> Json:
    """Parses a JSON object, and empties `data`."""
    num_values, num_containers = count_values(data)
    if num_values > MAX_VALUES or num_containers > MAX_CONTAINERS:
        limits = f"{MAX_VALUES:,} values, or {MAX_CONTAINERS:,} lists and objects"
        raise HttpError(413, f"The body has more than {limits}. Send less.")
    try:
        body = json.loads(data, parse_constant=_refuse_constant, parse_float=_finite_float, parse_int=_short_int)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"The body is not valid JSON: {error!s:.200}.") from None
    finally:
        data.clear()
    if not isinstance(body, dict):
        raise HttpError(400, "The body must be a JSON object.")
    require_shallow(body, "The body", MAX_BODY_NESTING)
    return body


def count_values(data: bytes | bytearray) -> tuple[int, int]:
    """Counts a JSON text's commas, and its lists and objects, without building them. Strings are passed over."""
    num_commas = 0
    num_containers = 0
    in_string = False
    start = 0
    while start < len(data):
        piece = bytes(data[start : start + COUNTED_AT_ONCE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        start += COUNTED_AT_ONCE
        if piece.endswith(b"\\"):  # the next character is escaped
            start += 1
        between_quotes = piece.split(b'"')
        structure = b"".join(between_quotes[in_string::2])
        num_commas += structure.count(b",")
        num_containers += structure.count(b"[") + structure.count(b"{")
        if len(between_quotes) % 2 == 0:
            in_string = not in_string
    return num_commas, num_containers


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the number {text:.20} is too large")
    return number


def _short_int(text: str) -> int:
    if len(text) > 400:  # converting takes quadratic time
        raise ValueError(f"the number {text:.20}... is too large")
    return int(text)
