"""Waiting for other threads."""

import queue
import threading

from qwenlet.core import parallel


def test_no_wait_is_endless_since_windows_could_not_interrupt_it(monkeypatch):
    timeouts = []
    go_on = threading.Event()

    class Watched(queue.SimpleQueue):
        def get(self, block=True, timeout=None):
            timeouts.append(timeout)
            if len(timeouts) == 1 and timeout:
                raise queue.Empty
            go_on.set()
            return super().get(block, timeout)

    monkeypatch.setattr(queue, "SimpleQueue", Watched)
    assert list(parallel.in_parallel(lambda item: go_on.wait() and item * 2, [21], 1)) == [(21, 42)]
    assert len(timeouts) >= 2 and all(timeouts)
