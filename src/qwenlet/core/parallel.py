"""Work on other threads: running much of it at once, and stopping it when nobody waits any more."""

import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
POLL_SECONDS = 0.1  # how soon a waiting thread sees a Ctrl-C, or that it is cancelled

_client_left = ContextVar[threading.Event | None]("client_left", default=None)


class Cancelled(BaseException):
    """Nobody is waiting for the result any more. Like asyncio's, it passes through `except Exception`."""


@contextmanager
def cancelled_by(client_left: threading.Event) -> Iterator[None]:
    """Within the block, `raise_if_cancelled` watches this event."""
    token = _client_left.set(client_left)
    try:
        yield
    finally:
        _client_left.reset(token)


def raise_if_cancelled() -> None:
    """Call it between the pieces of any work that can take longer than a moment, such as the pages of a PDF."""
    client_left = _client_left.get()
    if client_left and client_left.is_set():
        raise Cancelled


def process_lock() -> threading.Lock:
    """A lock for a module's own use. A fork waits for it, since the thread that holds it would not be in the child."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def next_item(items: "queue.SimpleQueue[Item]") -> Item:
    """Waits for an item. On Windows, Ctrl-C cannot interrupt a wait, so this is a series of short ones."""
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=POLL_SECONDS)


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], width: int) -> Iterator[tuple[Item, Result]]:
    """Yields each item with its result, as they finish, with at most `width` in progress.

    An item is taken only when there is room for it. The threads are daemons, so they never delay an exit.
    """
    finished = queue.SimpleQueue[tuple[Item, Result] | BaseException]()

    def run(item: Item) -> None:
        try:
            finished.put((item, work(item)))
        except BaseException as error:
            finished.put(error)

    def take() -> tuple[Item, Result]:
        outcome = next_item(finished)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    num_running = 0
    for item in items:
        threading.Thread(target=run, args=[item], daemon=True).start()
        num_running += 1
        while num_running == width or not finished.empty():
            num_running -= 1
            yield take()
    for _ in range(num_running):
        yield take()
