"""The first come, first served semaphore."""

import threading

from helpers import wait_for

from qwenlet.core.parallel import Cancelled, cancelled_by
from qwenlet.core.semaphore import FairSemaphore


def test_threads_enter_in_order_and_one_that_is_cancelled_leaves_the_queue():
    gate = FairSemaphore(2)
    entered = []
    left = [threading.Event() for _ in range(5)]

    def enter(number):
        try:
            with cancelled_by(left[number]), gate:
                entered.append(number)
        except Cancelled:
            entered.append("cancelled")

    threads = [threading.Thread(target=enter, args=[number]) for number in range(5)]
    with gate:
        with gate:
            for count, thread in enumerate(threads, 1):
                thread.start()
                wait_for(lambda count=count: gate.num_waiting == count)
            left[2].set()
            threads[2].join()
        for thread in threads:
            thread.join()
    assert entered == ["cancelled", 0, 1, 3, 4]
    with gate, gate:
        assert gate.num_waiting == 0
