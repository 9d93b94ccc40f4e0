"""Owns the parts of a loaded model, and keeps a forked process from using or freeing those of its parent."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from qwenlet.core.errors import ClosedError, Error

Parts = TypeVar("Parts")


class ClosedByWith:
    """Makes the end of a `with` block call `close`."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class PartsOwner(ClosedByWith, Generic[Parts]):
    """Holds the parts until it is closed or dropped, and then calls `stop`, which must not refer to the owner."""

    def __init__(self, parts: Parts, stop: Callable[[], object] | None = None) -> None:
        self._open_parts: Parts | None = parts
        self._pid = os.getpid()
        self._release = weakref.finalize(self, _release, parts, stop, self._pid)

    def close(self) -> None:
        """Stops the model's threads, if it has any, and frees its memory."""
        self._open_parts = None
        self._release()

    @property
    def _parts(self) -> Parts:
        require_process(self._pid)
        return self._parts_in_any_process

    @property
    def _parts_in_any_process(self) -> Parts:
        """For what needs none of the model's threads, and so still works after a fork."""
        parts = self._open_parts
        if not parts:
            raise ClosedError
        return parts


def _release(parts: object, stop: Callable[[], object] | None, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # never free them: a native thread pool's destructor would wait for lost threads
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(parts))
    elif stop:
        stop()


def require_process(owner_pid: int) -> None:
    """Raises in a forked process, where waiting for the model's threads would never end."""
    if os.getpid() != owner_pid:
        raise Error(
            "The model was loaded before this process was forked, and its threads did not survive the fork. "
            "Load it inside the worker process, or share one model between threads, whose requests run as one batch."
        )
