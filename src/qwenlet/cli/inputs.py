"""What the user gives a command besides its prompt."""

import json
import os
import re
import stat
import sys
import threading
from pathlib import Path
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.media.text import read_file, read_text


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


def text_or_file(given: str | None) -> str | None:
    return read_file(Path(given[1:])).strip() if given and re.fullmatch(r"@[^{}\n]+\.\w+", given) else given


def json_or_file(given: str, what: str) -> Any:
    try:
        return json.loads(given if given.lstrip().startswith(("{", "[")) else read_file(Path(given)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from error


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """A bad flag must not wait for a download."""
    from qwenlet.chat.options import Options

    if "schema" in options:
        options["schema"] = json_or_file(options["schema"], "The schema")
    Options.of(options)
    return options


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
