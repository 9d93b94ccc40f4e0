"""Runs a function over many items on a bounded number of threads."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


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
        outcome = finished.get()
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
