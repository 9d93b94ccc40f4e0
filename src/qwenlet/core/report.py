"""Notices and progress bars, on stderr. No text that passes through here can command the terminal."""

import datetime
import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

LOG_SECONDS = 15
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line feed


def printable(text: str) -> str:
    """Removes the characters with which a file's name, a server or a model could command a terminal."""
    return CONTROL_CHARACTERS.sub("", text)


def notice(message: str, *values: object) -> None:
    """Tells the user something, as a warning of the logger `qwenlet`. Any values fill the message's % fields."""
    text = message % values if values else message
    logging.getLogger("qwenlet").warning(printable(text), stacklevel=2)


def listed(items: Sequence[object], most: int = 8, separator: str = ", ") -> str:
    """The first few items, and how many more there are: `a, b and 3 more`."""
    shown = separator.join(map(str, items[:most]))
    if len(items) <= most:
        return shown
    return f"{shown}{separator.removeprefix(',')}and {len(items) - most:,} more"


def counted(number: int, noun: str) -> str:
    """A number with its noun: `1 page`, `1,200 pages`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def human_bytes(size_bytes: float) -> str:
    """A size in decimal units, such as `2.74 GB` or `270 MB`."""
    if size_bytes >= 1e9:
        return f"{size_bytes / 1e9:.2f} GB"
    if size_bytes >= 1e6:
        return f"{size_bytes / 1e6:.0f} MB"
    if size_bytes >= 1e3:
        return f"{size_bytes / 1e3:.0f} kB"
    return f"{size_bytes:.0f} B"


class ShowProgress(Protocol):
    def __call__(self, done: int, remark: str = "", /) -> None:
        """Says how much of the work is done."""


@contextmanager
def progress(label: str, total: int, counted: bool = False) -> Iterator[ShowProgress]:
    """Shows a progress bar, and yields the function that moves it.

    Away from a terminal the label is printed instead, and if the work is `counted`, a line now and then.
    """
    if _can_redraw():
        with progress_bar(label, total, counted) as show:
            yield show
        return
    last_time = time.monotonic()
    last_done = 0

    def log(done: int, remark: str = "", /) -> None:
        nonlocal last_time, last_done
        seconds = time.monotonic() - last_time
        if counted and seconds > LOG_SECONDS and done > last_done:
            seconds_each = seconds / (done - last_done)
            left = datetime.timedelta(seconds=round((total - done) * seconds_each))
            notice(f"{done:,} of {total:,} done, about {left} left. {remark}")
            last_time = time.monotonic()
            last_done = done

    notice("%s ...", label)
    yield log


def _can_redraw() -> bool:
    """Whether stderr is a terminal, or a notebook's cell."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def progress_bar(label: str, total: int, counted: bool = False, shown: bool | None = None) -> Iterator[ShowProgress]:
    """Yields the function that moves a bar. Unless `shown` says otherwise, it shows only where it can be redrawn."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = list(Progress.get_default_columns())
    if counted:
        columns.append(MofNCompleteColumn())
    is_live = _can_redraw()
    console = Console(stderr=True, force_terminal=is_live, force_jupyter=False)  # a notebook then needs no widgets
    is_hidden = not (is_live if shown is None else shown)
    with Progress(*columns, console=console, transient=is_live, redirect_stdout=False, disable=is_hidden) as bar:
        task = bar.add_task(escape(printable(label)), total=total)

        def show(done: int, remark: str = "", /) -> None:
            bar.update(task, completed=done, description=escape(printable(f"{label} {remark}")))

        yield show
