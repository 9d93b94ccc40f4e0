"""The program of a decoding child: jobs come in on stdin, and batches go out on stdout. See `decoders`."""

import io
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from qwenlet.core.errors import RequestError
from qwenlet.media.decoders import DecodedBatch, DecodeRequest

TURN_SECONDS = 0.25
TURN_ITEMS = 8


def _items(job: DecodeRequest) -> Iterator[Any]:
    with io.BytesIO(job.source) if isinstance(job.source, bytes) else Path(job.source).open("rb") as file:
        yield from job.decode(file, job.num_skipped)


def _one_turn(items: Iterator[Any]) -> DecodedBatch:
    """Takes items for a moment, or for as long again as the first took, so that reopening a file never dominates."""
    taken = []
    start = time.monotonic()
    try:
        for item in items:
            taken.append(item)
            seconds = time.monotonic() - start
            if len(taken) == 1:
                first_seconds = seconds
            enough = seconds > TURN_SECONDS or len(taken) >= TURN_ITEMS
            if enough and seconds >= 2 * first_seconds:
                return DecodedBatch(taken, finished=False)
    except (RequestError, MemoryError) as error:
        return DecodedBatch(taken, finished=True, error=error)
    except Exception as error:
        failure = RequestError(f"The file cannot be decoded: {error!r:.200}. Export it again.")
        return DecodedBatch(taken, finished=True, error=failure)
    return DecodedBatch(taken, finished=True)


def _exit_with_parent() -> None:
    """Ends a decoder that is deep in a page when its parent is killed, and nobody watches its limits any more."""
    parent = psutil.Process().parent()
    while parent and parent.is_running() and os.getppid() == parent.pid:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    """Works until stdin ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the answers
    pickle.dump(os.getpid(), answers)
    items: Iterator[Any] = iter(())
    while True:
        answers.flush()
        try:
            job = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        if job:
            items = _items(job)
        del job
        pickle.dump(_one_turn(items), answers, protocol=pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    main()
