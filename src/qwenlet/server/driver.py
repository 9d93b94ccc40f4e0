"""Carries an exchange between a socket and the engine."""

import asyncio
import json
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.core.json import Json
from qwenlet.protocols.errors import Refusal, describe
from qwenlet.protocols.exchange import Exchange, Served
from qwenlet.runtime.submission import NO_EVENTS, OUTPUT_EVENTS, Submission
from qwenlet.server.metrics import Metrics

KEEP_ALIVE_SECONDS = 5.0


def json_response(data: Json, status: int = 200) -> Response:
    return Response(json.dumps(data), status, {"Retry-After": "1"} if status == 429 else None, "application/json")


class Driver:
    """Events wait in a queue for their own connection, so a slow reader holds up nobody."""

    def __init__(self, served: Served, max_queue: int) -> None:
        self.metrics = Metrics(served.model)
        self._served, self._max_queue, self._num_open = served, max_queue, 0

    async def run(self, kind: type[Exchange], body: Json, scope: Scope, receive: Receive, send: Send) -> None:
        if self._num_open >= self._max_queue:
            raise Refusal(429, f"{self._max_queue} requests are in progress. Try again soon, or raise --max-queue.")
        self._num_open += 1
        try:
            exchange = await asyncio.to_thread(kind, self._served, body)
            requests = await asyncio.to_thread(exchange.prepare)
            events = OUTPUT_EVENTS if exchange.stream else NO_EVENTS
            with self._served.model.submit(requests, events, self.metrics.record) as submission:
                watcher = asyncio.create_task(self._cancel_on_disconnect(receive, submission))
                try:
                    if exchange.stream:
                        await self._stream(exchange, requests, submission, scope["path"], send)
                    else:
                        async for _ in submission:
                            pass
                        await json_response(exchange.whole(submission.replies()))(scope, receive, send)
                finally:
                    watcher.cancel()
        finally:
            self._num_open -= 1

    async def _cancel_on_disconnect(self, receive: Receive, submission: Submission) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        submission.cancel()

    async def _stream(
        self, exchange: Exchange, requests: list[PreparedRequest], submission: Submission, path: str, send: Send
    ) -> None:
        clock = asyncio.get_running_loop().time
        silent_until = clock() + KEEP_ALIVE_SECONDS

        async def write(chunks: Iterable[str]) -> None:
            if text := "".join(chunks):
                nonlocal silent_until
                silent_until = clock() + KEEP_ALIVE_SECONDS
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                await asyncio.sleep(0)  # with events queued, nothing else would let a disconnect be noticed

        headers = [
            (b"content-type", exchange.media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await write(exchange.opening(requests))
            while True:
                try:
                    async with asyncio.timeout_at(silent_until):
                        index, event = await anext(submission)
                except TimeoutError:
                    await write([exchange.keep_alive()])
                except StopAsyncIteration:
                    break
                else:
                    await write(exchange.chunks(index, event))
            await write(exchange.closing(submission.replies()))
        except Exception as error:
            await write([exchange.broken(describe(path, error)[1])])
        await send({"type": "http.response.body", "body": b""})
