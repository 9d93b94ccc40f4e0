"""Stops the work before the engine (decoding, tokenizing, compiling a grammar) when its client has left."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
