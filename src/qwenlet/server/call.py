"""One HTTP request while it is being answered: its body, its worker threads and its response."""

import asyncio
import io
import itertools
import json
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, asynccontextmanager
from typing import TypeVar

import numpy as np
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from qwenlet.core.json import Json
from qwenlet.core.parallel import Cancelled, cancelled_by, raise_if_cancelled
from qwenlet.hub.catalog import NotDownloaded
from qwenlet.hub.repo import NoSuchRepo
from qwenlet.protocols.errors import BodyTooLarge, HttpError, describe, diagnose
from qwenlet.protocols.limits import MAX_BODY_BYTES, parse_body
from qwenlet.runtime.library import NoSuchModel
from qwenlet.runtime.models import ModelRemoved
from qwenlet.server.log import CLIENT_LEFT, LogEntry, PrivateHttpError

BODY_SECONDS = 120
SMALL_BODY_BYTES = 256 << 10  # is parsed on the event loop, and waits for no other
LARGE_BODIES_BYTES = 64 << 20  # being received and prepared at once; more wait in their sockets
PIECE_CHARACTERS = 1 << 19  # an answer in JSON that is longer is written while it is sent
TOO_MANY_BYTES = f"{MAX_BODY_BYTES >> 20} MiB"


class LargeBodyQueue:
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


async def _receive(pieces: AsyncIterator[bytes], data: bytearray, limit_bytes: int) -> bool:
    """Adds to `data` until the body ends, which gives True, or passes the limit."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in pieces:
                data += piece
                if len(data) > limit_bytes:
                    return False
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, "The body did not arrive. Send the request again.") from None
    return True


Result = TypeVar("Result")


class LongResponse(Response):
    """An answer that `HttpCall.respond` sends a piece at a time, so that it is never in memory whole."""

    def __init__(self, pieces: Iterator[str]) -> None:
        super().__init__()
        self.pieces = pieces


def json_response(data: Json, status: int = 200) -> Response:
    """The data may hold NumPy's vectors, each of which becomes a list only when it is written."""
    # `json.dumps` would hold the GIL for all of a large answer.
    tokens = json.JSONEncoder(default=np.ndarray.tolist).iterencode(data)
    pieces = iter(lambda: _next_piece(tokens), "")
    first = next(pieces)
    if status == 200 and len(first) >= PIECE_CHARACTERS:
        return LongResponse(itertools.chain([first], pieces))
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(first + "".join(pieces), status, headers, "application/json")


def _next_piece(tokens: Iterator[str]) -> str:
    piece = io.StringIO()
    while piece.tell() < PIECE_CHARACTERS and (text := "".join(itertools.islice(tokens, 1024))):
        piece.write(text)
    return piece.getvalue()


class HttpCall:
    """Gives a route the request's body, worker threads that stop when the client leaves, and ways to answer."""

    def __init__(self, request: Request, send: Send, workers: Executor, large_bodies: LargeBodyQueue) -> None:
        self.request = request
        self.path: str = request.scope["path"]
        self.log = LogEntry(request.method, self.path)
        self.resources = ExitStack()  # released when the answer is sent
        self.streaming = False
        self._send = send
        self._workers = workers
        self._large_bodies = large_bodies
        self._cancelled = threading.Event()
        self._client_left = False
        self._on_cancel: list[Callable[[], object]] = []

    @asynccontextmanager
    async def body(self) -> AsyncIterator[Json]:
        """Gives the parsed body. A large one holds up other large ones until the block ends."""
        most_bytes = int(self.request.headers.get("content-length", MAX_BODY_BYTES))
        if most_bytes > MAX_BODY_BYTES:
            raise BodyTooLarge(TOO_MANY_BYTES)
        pieces = self.request.stream()
        data = bytearray()
        if await _receive(pieces, data, SMALL_BODY_BYTES):
            self.watch_the_client()
            yield parse_body(data)
            return
        async with self._large_bodies.room_for(most_bytes):
            if not await _receive(pieces, data, MAX_BODY_BYTES):
                raise BodyTooLarge(TOO_MANY_BYTES)
            self.watch_the_client()
            yield await self.in_thread(parse_body, data)

    def watch_the_client(self) -> None:
        """From now on, cancels the work if the client leaves. Whatever it still sends is discarded."""

        async def watch() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            self._client_left = True
            self.cancel()

        self.resources.callback(asyncio.create_task(watch()).cancel)

    async def in_thread(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Runs work off the event loop. If the call is cancelled, it raises `Cancelled` once the work has stopped."""

        def run() -> Result:
            with cancelled_by(self._cancelled):
                raise_if_cancelled()
                return work(*arguments)

        return await asyncio.get_running_loop().run_in_executor(self._workers, run)

    def cancel(self) -> None:
        """Stops the work, because the client has left or the server is stopping."""
        self._cancelled.set()
        for stop in self._on_cancel:
            stop()

    def on_cancel(self, stop: Callable[[], object]) -> None:
        self._on_cancel.append(stop)
        if self._cancelled.is_set():
            stop()

    async def respond(self, response: Response) -> None:
        if not isinstance(response, LongResponse):
            await response(self.request.scope, self.request.receive, self._send)
            return
        await self.start_stream("application/json")
        while piece := await self.in_thread(next, response.pieces, ""):
            await self.write([piece])
        await self.end_stream()

    async def respond_in_thread(self, answer: Callable[[], Json]) -> None:
        """Sends an answer that is worked out and serialized off the event loop."""
        await self.respond(await self.in_thread(lambda: json_response(answer())))

    async def start_stream(self, media_type: str) -> None:
        headers = [
            (b"content-type", media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        self.streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, chunks: Iterable[str]) -> bool:
        """Sends more of a stream, and says whether there was anything to send."""
        text = "".join(chunks)
        if not text:
            return False
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await asyncio.sleep(0)  # with events queued, nothing else would let a disconnect be noticed
        return True

    async def end_stream(self) -> None:
        await self._send({"type": "http.response.body", "body": b""})

    def failure(self, error: Exception | Cancelled) -> tuple[int, Json]:
        """Notes a failure for the log, and returns its status and its body in the shape of the API that was called."""
        if isinstance(error, Cancelled):
            error = HttpError(503, "The server is stopping. Send the request again when it is back.")
        if isinstance(error, NoSuchModel | ModelRemoved | NotDownloaded | NoSuchRepo):
            error = HttpError(404, str(error))
        status, body = describe(self.path, error)
        diagnosis = diagnose(error)
        cause = error.cause if isinstance(error, PrivateHttpError) else diagnosis.cause
        self.log.status = CLIENT_LEFT if self._client_left else status
        self.log.cause = "The client left." if self._client_left else cause or diagnosis.message
        return status, body
