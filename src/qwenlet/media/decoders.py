"""Runs decoders in child processes, which take turns.

A small file can make a native decoder take gigabytes, run for minutes or crash, and PDFium is not thread-safe. A child
can be stopped at a memory limit, or when the client leaves, at any point of its work.
"""

import io
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import psutil

from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.semaphore import FairSemaphore

MAX_MEMORY_BYTES = 450_000_000  # of a child, with what it has already given
MAX_TURN_SECONDS = 60  # of CPU, for one page or picture
NUM_PROCESSES = 2
IDLE_SECONDS = 30  # a child that has had no work for this long exits
KEPT_MEMORY_BYTES = 150_000_000  # a child that is larger than this after a file exits at once
WATCH_SECONDS = 0.005

Item = TypeVar("Item")
# Gives the items of a file, after skipping a number of them. It must be picklable.
Decode = Callable[[BinaryIO, int], Iterator[Item]]


@dataclass(frozen=True)
class DecodeRequest:
    """What a child is sent to begin on a file, or to take it over from another child."""

    decode: Decode[Any]
    source: bytes | str  # the content, or a path
    num_skipped: int


@dataclass(frozen=True)
class DecodedBatch:
    """What a child sends back after one turn."""

    items: list[Any]
    finished: bool
    error: Exception | None = None


class _Child:
    """One decoding process. It exits by itself when its parent is gone."""

    def __init__(self) -> None:
        self.job_id: object = None  # of the file that it has open
        self.idle_timer: threading.Timer | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "qwenlet.media.decoder_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        )
        self._messages = queue.SimpleQueue[Any]()
        self._usage: psutil.Process | None = None
        threading.Thread(target=self._receive, name="qwenlet-decoder", daemon=True).start()

    def _receive(self) -> None:
        assert self._process.stdout
        with self._process.stdout, suppress(Exception):  # the pipe ends, perhaps within a message
            while True:
                self._messages.put(pickle.load(self._process.stdout))
        self._messages.put(None)
        self._process.wait()

    def work(self, job: DecodeRequest | None, name: str, max_bytes: int) -> DecodedBatch:
        """Has the child do one turn of a new job, or of the one that it has."""
        assert self._process.stdin
        usage = self._started()
        try:
            last_second = usage.cpu_times().user + MAX_TURN_SECONDS
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            while True:
                with suppress(queue.Empty):
                    batch: DecodedBatch | None = self._messages.get(timeout=WATCH_SECONDS)
                    break
                raise_if_cancelled()
                if usage.memory_info().rss > max_bytes:
                    raise too_large(name)
                if usage.cpu_times().user > last_second:
                    raise RequestError(
                        f"A part of {name} takes over {MAX_TURN_SECONDS} seconds to decode. "
                        "Give a page range, or export a simpler copy."
                    )
        except (OSError, psutil.Error):
            batch = None
        if not batch:
            raise RequestError(f"{name} crashed its decoder, so it is damaged or memory is short. Export it again.")
        return batch

    def _started(self) -> psutil.Process:
        """Waits for the child's own process id, since on Windows a launcher stands between."""
        if not self._usage:
            process_id = self._messages.get()
            if not process_id:
                raise ResourceError(
                    f"The decoder's process did not start. Run {sys.executable} -m qwenlet.media.decoder_process "
                    "to see why."
                )
            self._usage = psutil.Process(process_id)
        return self._usage

    def is_worth_keeping(self) -> bool:
        """Whether it is alive, and either at work on a file or small."""
        return self._process.poll() is None and (self.job_id is not None or self.size_bytes() < KEPT_MEMORY_BYTES)

    def size_bytes(self) -> int:
        """Its resident memory."""
        with suppress(psutil.Error):
            return int(self._started().memory_info().rss)
        return 0

    def stop(self) -> None:
        assert self._process.stdin
        with suppress(psutil.Error):
            (self._usage or self._process).kill()
        with suppress(OSError):
            self._process.stdin.close()


class _Pool:
    """The children of this process."""

    def __init__(self) -> None:
        self._turns = FairSemaphore(NUM_PROCESSES)
        self._idle: list[_Child] = []
        self._num_busy = 0
        self._lock = threading.Lock()

    @contextmanager
    def child_for(self, job_id: object) -> Iterator[_Child]:
        """Waits for a turn, and lends a child for it. A child whose turn fails is stopped."""
        with self._turns:
            child = self._take(job_id)
            keep = False
            try:
                yield child
                keep = child.is_worth_keeping()
            finally:
                self._give_back(child, keep)

    def _take(self, job_id: object) -> _Child:
        """The child that has this file open, or else one that has no other's."""
        with self._lock:
            for dead in [child for child in self._idle if not child.is_worth_keeping()]:
                self._idle.remove(dead)
                dead.stop()
            own = [child for child in self._idle if child.job_id is job_id]
            free = [child for child in self._idle if child.job_id is None]
            if own or free or len(self._idle) + self._num_busy >= NUM_PROCESSES:
                child = (own or free or self._idle)[0]
                self._idle.remove(child)
                if not own and child.size_bytes() > KEPT_MEMORY_BYTES:  # another's memory must not count against it
                    child.stop()
                    child = _Child()
            else:
                child = _Child()
            self._num_busy += 1
            if child.idle_timer:
                child.idle_timer.cancel()
            return child

    def _give_back(self, child: _Child, keep: bool) -> None:
        with self._lock:
            self._num_busy -= 1
            if not keep:
                child.stop()
                return
            self._idle.append(child)
            child.idle_timer = threading.Timer(IDLE_SECONDS, self._retire, [child])
            child.idle_timer.daemon = True
            child.idle_timer.start()

    def _retire(self, child: _Child) -> None:
        with self._lock:
            if child in self._idle:
                self._idle.remove(child)
                child.stop()


_pools: dict[int, _Pool] = {}  # by process id, since a forked process cannot share its parent's children


def too_large(name: str) -> RequestError:
    """The error for a file whose decoding passes the memory limit."""
    return RequestError(
        f"{name} takes too much memory to decode: the limit is 500 MB for a request. "
        "Give a page range, split the file, or scale its pictures down."
    )


def decoded(
    decode: Decode[Item], file: BinaryIO, name: str, max_bytes: Callable[[], int] = lambda: MAX_MEMORY_BYTES
) -> Generator[Item, None, None]:
    """Yields what `decode` gives for a file. Nothing is held between turns, so the caller may take its time.

    `max_bytes` is asked before each turn how much memory the child may have.
    """
    pool = _pools.setdefault(os.getpid(), _Pool())
    source = file.getvalue() if isinstance(file, io.BytesIO) else os.fspath(file.name)
    job_id = object()
    num_given = 0
    while True:
        with pool.child_for(job_id) as child:
            job = None if child.job_id is job_id else DecodeRequest(decode, source, num_given)
            batch = child.work(job, name, max_bytes())
            child.job_id = None if batch.finished else job_id
        num_given += len(batch.items)
        yield from batch.items
        if isinstance(batch.error, MemoryError):
            raise too_large(name)
        if batch.error:
            raise batch.error
        if batch.finished:
            return
