"""Notices and progress bars, on stderr."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

notice = logging.getLogger("qwenlet").warning


def human_bytes(size_bytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.{2 if unit == 'GB' else 0}f} {unit}"
    return f"{size_bytes:.0f} B"


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how much is done. Away from a terminal, only the label is printed."""
    if not (sys.stderr and sys.stderr.isatty()):
        notice("%s ...", label)
        yield lambda done: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda done: bar.update(task, completed=done)
