"""What the user gives a command besides its prompt."""

import os
import re
import stat
import sys
import threading
from pathlib import Path
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.media.text import read_text


def attachment(kind: str, given: str) -> dict[str, Any]:
    """A message part for a URL or a path, which may end in a page range: contract.pdf#1-3,7."""
    path, pages = given, None
    if (match := re.fullmatch(r"(.+)#([\d, -]+)", given)) and not os.path.exists(given):  # noqa: PTH110
        path, pages = match.groups()
    if "://" not in path and not os.path.exists(path := os.path.expanduser(path)):  # noqa: PTH110, PTH111
        raise RequestError(f"There is no file {path}. Check the path.")
    if "://" not in path and Path(path).is_fifo():  # such as <(command)
        return {"type": "text", "text": read_file(Path(path)) + "\n\n"}
    return {"type": kind, kind: path, "pages": pages}


def read_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, path)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_piped() -> str:
    """What a pipe or a redirected file holds; nothing if stdin is anything else."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return ""
    reminder = threading.Timer(5, notice, ["Waiting for stdin to end. If there is no input, add < /dev/null."])
    reminder.start()
    try:
        return read_text(sys.stdin.buffer, "The piped input")
    finally:
        reminder.cancel()
