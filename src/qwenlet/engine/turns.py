"""Lets the engines of several models share one backend, each for an equal part of the time, and one budget."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from qwenlet.core.ops import Backend
from qwenlet.core.semaphore import FairSemaphore
from qwenlet.engine.scheduler import Scheduler


class Turns:
    """The right to run steps on one backend."""

    def __init__(self) -> None:
        self.gate = FairSemaphore()
        self._schedulers: list[Scheduler] = []
        self._last_step_seconds = 0.0

    @contextmanager
    def joined_by(self, scheduler: Scheduler) -> Iterator[None]:
        """Within the block, the scheduler shares one cache budget with the others on the backend."""
        with self.gate:
            for other in self._schedulers:
                scheduler.share_memory_with(other)
            self._schedulers.append(scheduler)
        try:
            yield
        finally:
            with self.gate:
                self._schedulers.remove(scheduler)
                scheduler.stop_sharing_memory()

    def take(self, step: Callable[[], bool]) -> None:
        """Waits for a turn, and runs `step` until it returns False or another thread's turn is due.

        A turn lasts as long as the step before it did, so a small model is not held to the pace of a large one.
        """
        with self.gate:
            now = time.perf_counter()
            end_of_turn = now + self._last_step_seconds
            while True:
                start = now
                has_more = step()
                now = time.perf_counter()
                if not has_more or (now >= end_of_turn and self.gate.num_waiting):
                    break
            self._last_step_seconds = now - start


_turns = WeakKeyDictionary[Backend, Turns]()


def turns_on(backend: Backend) -> Turns:
    """The turns that every engine on this backend takes."""
    return _turns.setdefault(backend, Turns())
