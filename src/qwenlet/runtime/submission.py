"""Carries events from the engine's thread to whoever waits for them, in a thread or in an event loop."""

import asyncio
import os
import queue
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from qwenlet.chat.generation import Sink
from qwenlet.chat.reply import Event, Reply
from qwenlet.core.parallel import next_item
from qwenlet.engine.request import Request
from qwenlet.runtime.ownership import require_process

# Which events a caller wants besides `done`. Each one wakes a thread, which slows the engine's when there are many.
NO_EVENTS: frozenset[str] = frozenset()
OUTPUT_EVENTS = frozenset({"reasoning", "content", "tool_call", "arguments"})
ALL_EVENTS = OUTPUT_EVENTS | {"progress"}


class EventQueue:
    """Holds events until they are read. The engine's thread never blocks on it, so a slow reader holds up nobody."""

    def __init__(self, kinds: Collection[str]) -> None:
        self.items = queue.SimpleQueue[tuple[int, Event | Exception]]()
        self.wake: Callable[[], object] | None = None  # set by a reader in an event loop
        self._kinds = {*kinds, "done"}

    def sink(self, index: int) -> Sink:
        """Where the request with this index sends its events."""
        return partial(self._put, index)

    def _put(self, index: int, item: Event | Exception) -> None:
        if isinstance(item, Event) and item.kind not in self._kinds:
            return
        self.items.put((index, item))
        if self.wake:
            with suppress(RuntimeError):  # the loop has closed
                self.wake()


class Submission:
    """Requests that were submitted together. Use it in a `with` block, whose end cancels those still running.

    Iterating, with `for` or `async for`, gives each event with the index of its request, until every request is done.
    A request's error is raised.
    """

    def __init__(self, requests: Sequence[Request], events: EventQueue) -> None:
        self._running = dict(enumerate(requests))
        self._replies: dict[int, Reply] = {}
        self._events = events
        self._pid = os.getpid()
        self._arrived: asyncio.Event | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Ends the requests within a step. Each still gets its `done` event. Safe from any thread."""
        for request in list(self._running.values()):
            request.cancelled = True

    def replies(self) -> list[Reply]:
        """Waits until every request is done, and returns the replies in the order of the requests."""
        while self._running:
            self._take()
        return [self._replies[index] for index in sorted(self._replies)]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, Event]:
        if not self._running:
            raise StopIteration
        return self._take()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Event]:
        """Waits for the next event. A timeout or a cancellation of the wait loses none."""
        if not self._running:
            raise StopAsyncIteration
        require_process(self._pid)
        arrived = self._arrived or self._listen_in_this_loop()
        while self._events.items.empty():
            await arrived.wait()
            arrived.clear()
        return self._take()

    def _listen_in_this_loop(self) -> asyncio.Event:
        self._arrived = asyncio.Event()
        self._events.wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._arrived.set)
        return self._arrived

    def _take(self) -> tuple[int, Event]:
        require_process(self._pid)
        index, item = next_item(self._events.items)
        if isinstance(item, Exception):
            self._running.pop(index, None)
            raise item
        if item.reply:
            self._running.pop(index, None)
            self._replies[index] = item.reply
        return index, item
