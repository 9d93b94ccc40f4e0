"""Runs work that nobody waits for, on a thread that exists only while there is some."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from qwenlet.core.cancellation import Cancelled, cancelled_by


class BackgroundQueue:
    """A short queue of optional tasks. When it is full, the oldest is dropped. Safe from any thread."""

    def __init__(self, most_waiting: int) -> None:
        self._tasks = deque[Callable[[], object]](maxlen=most_waiting)
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return self._thread is not None

    def add(self, task: Callable[[], object]) -> None:
        """Queues a task, and returns at once."""
        with self._lock:
            if self._closed.is_set():
                return
            self._tasks.append(task)
            if self._thread:
                return
            thread = threading.Thread(target=self._serve, name="qwenlet-background", daemon=True)
            with suppress(RuntimeError):  # the interpreter is exiting
                thread.start()
                self._thread = thread

    def close(self) -> None:
        """Drops the waiting tasks, cancels the one in progress, and waits for that to end."""
        with self._lock:
            self._closed.set()
            self._tasks.clear()
            thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def _serve(self) -> None:
        with cancelled_by(self._closed):
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        with self._lock:
            if not self._tasks:
                self._thread = None
                return False
            task = self._tasks.popleft()
        with suppress(Exception, Cancelled):  # a task only saves time, and whoever needs its result meets the error
            task()
        return True
