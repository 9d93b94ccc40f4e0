"""Keeps a process that was forked from using, or freeing, a model that its parent loaded."""

import ctypes
import os

from qwenlet.core.errors import Error


def require_process(owner_pid: int) -> None:
    """Raises in a forked process, where waiting for the model's threads would never end."""
    if os.getpid() != owner_pid:
        raise Error(
            "The model was loaded before this process was forked, and its threads did not survive the fork. "
            "Load it inside the worker process, or share one model between threads, whose requests run as one batch."
        )


def never_free(value: object) -> None:
    """Keeps an object to the end of the process. A native thread pool's destructor would wait for lost threads."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
