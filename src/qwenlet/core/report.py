"""Notices and progress bars, on stderr."""

import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

notice = logging.getLogger("qwenlet").warning
LOG_SECONDS = 15


def human_bytes(size_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.{2 if unit == 'GB' else 0}f} {unit}"
    return f"{size_bytes:.0f} B"


@contextmanager
def progress(label: str, total: int, counted: bool = False) -> Iterator[Callable[..., None]]:
    """Yields a function that takes how much is done, and perhaps a remark.

    Away from a terminal the label is printed, and if the work is `counted`, a line now and then."""
    if not (sys.stderr and sys.stderr.isatty()):
        notice("%s ...", label)
        last = time.monotonic(), 0

        def log(done: int, remark: str = "") -> None:
            nonlocal last
            if counted and (seconds := time.monotonic() - last[0]) > LOG_SECONDS and done > last[1]:
                left = datetime.timedelta(seconds=round((total - done) * seconds / (done - last[1])))
                notice("%s of %s done, about %s left. %s", f"{done:,}", f"{total:,}", left, remark)
                last = time.monotonic(), done

        yield log
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = [*Progress.get_default_columns(), *[MofNCompleteColumn()] * counted]
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda done, remark="": bar.update(task, completed=done, description=escape(f"{label} {remark}"))
