"""Waiting for other threads."""

import queue
import subprocess
import sys
import threading

import pytest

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


FORK_WHILE_HELD = """
import os, threading
from qwenlet.core.parallel import process_lock

lock = process_lock()
lock.acquire()
threading.Timer(0.2, lock.release).start()
if os.fork():
    os.wait()
print(lock.acquire(blocking=False))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is fork safe enough to be anyone's default")
def test_a_lock_that_is_held_at_a_fork_is_free_in_both_processes():
    done = subprocess.run([sys.executable, "-c", FORK_WHILE_HELD], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["True", "True"]
