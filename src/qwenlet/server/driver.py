"""Carries an exchange between a socket and the engine."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qwenlet.chat.generation import Sink
from qwenlet.chat.reply import Event, Reply
from qwenlet.core.json import Json
from qwenlet.engine.request import Request
from qwenlet.protocols.errors import Refusal, describe
from qwenlet.protocols.exchange import Exchange, Served
from qwenlet.server.metrics import Metrics

KEEP_ALIVE_SECONDS = 5.0

Item = tuple[int, Event | Exception] | None  # None: the client has gone


def json_response(data: Json, status: int = 200) -> Response:
    return Response(json.dumps(data), status, {"Retry-After": "1"} if status == 429 else None, "application/json")


class Driver:
    """Events wait in a queue for their own connection, so a slow reader holds up nobody."""

    def __init__(self, served: Served, max_queue: int) -> None:
        self.metrics = Metrics(served.service.engine)
        self._served, self._max_queue, self._num_open = served, max_queue, 0

    async def run(self, kind: type[Exchange], body: Json, scope: Scope, receive: Receive, send: Send) -> None:
        if self._num_open >= self._max_queue:
            raise Refusal(429, f"{self._max_queue} requests are in progress. Try again soon, or raise --max-queue.")
        loop, items = asyncio.get_running_loop(), asyncio.Queue[Item]()

        def prepare() -> tuple[Exchange, list[Request]]:
            exchange = kind(self._served, body)

            def sink_for(index: int) -> Sink:
                def sink(item: Event | Exception) -> None:
                    if isinstance(item, Event) and item.reply:
                        self.metrics.record(item.reply)
                    if isinstance(item, Exception) or item.reply or (exchange.stream and item.kind != "progress"):
                        with suppress(RuntimeError):  # the loop has closed
                            loop.call_soon_threadsafe(items.put_nowait, (index, item))

                return sink

            return exchange, exchange.requests(sink_for)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            cancel()
            items.put_nowait(None)

        def cancel() -> None:
            for request in requests:
                request.cancelled = True

        requests: list[Request] = []
        self._num_open += 1
        watcher = asyncio.create_task(watch())
        try:
            exchange, requests = await asyncio.to_thread(prepare)
            self._served.service.engine.submit(*requests)
            if exchange.stream:
                await self._stream(exchange, requests, items, scope["path"], send)
            elif (replies := await self._collect(len(requests), items)) is not None:
                await json_response(exchange.whole(replies))(scope, receive, send)
        finally:
            self._num_open -= 1
            watcher.cancel()
            cancel()

    async def _collect(self, count: int, items: asyncio.Queue[Item]) -> list[Reply] | None:
        replies: dict[int, Reply] = {}
        while len(replies) < count:
            if (item := await items.get()) is None:
                return None
            if isinstance(item[1], Exception):
                raise item[1]
            replies[item[0]] = item[1].reply or Reply()
        return [replies[index] for index in range(count)]

    async def _stream(
        self, exchange: Exchange, requests: list[Request], items: asyncio.Queue[Item], path: str, send: Send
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
        replies: dict[int, Reply] = {}
        try:
            await write(exchange.opening(requests))
            while len(replies) < len(requests):
                try:
                    async with asyncio.timeout_at(silent_until):
                        item = await items.get()
                except TimeoutError:
                    await write([exchange.keep_alive()])
                    continue
                if item is None:
                    return
                index, event = item
                if isinstance(event, Exception):
                    raise event
                if event.reply:
                    replies[index] = event.reply
                await write(exchange.chunks(index, event))
            await write(exchange.closing([replies[index] for index in range(len(requests))]))
        except Exception as error:
            await write([exchange.broken(describe(path, error)[1])])
        await send({"type": "http.response.body", "body": b""})
