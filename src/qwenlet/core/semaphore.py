"""Lets a few threads at a time into a block, in the order in which they came."""

import threading
from collections import deque

from qwenlet.core.parallel import POLL_SECONDS, raise_if_cancelled


class FairSemaphore:
    """A semaphore for `with` blocks that is first come, first served, and whose wait can be cancelled."""

    def __init__(self, width: int = 1) -> None:
        self._num_free = width
        self._waiting = deque[threading.Event]()  # each is set when its thread is handed a place
        self._lock = threading.Lock()

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def __enter__(self) -> None:
        with self._lock:
            if self._num_free:
                self._num_free -= 1
                return
            admitted = threading.Event()
            self._waiting.append(admitted)
        try:
            while not admitted.wait(POLL_SECONDS):
                raise_if_cancelled()
        except BaseException:
            with self._lock:
                if admitted.is_set():
                    self._hand_on()
                else:
                    self._waiting.remove(admitted)
            raise

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._hand_on()

    def _hand_on(self) -> None:
        if self._waiting:
            self._waiting.popleft().set()
        else:
            self._num_free += 1
