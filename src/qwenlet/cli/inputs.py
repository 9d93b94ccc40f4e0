"""What the user gives a command besides its prompt."""

import io
import json
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qwenlet.core.errors import ContextError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.documents.pages import split_pages
from qwenlet.documents.text import checked_encoding, read_bytes, read_file, read_text
from qwenlet.media.formats import HEAD_BYTES, format_of

STDIN_REMINDER_SECONDS = 5
LIKE_A_PATH = re.compile(r'[^,|"]*(\.[A-Za-z]{2,6}|[/\\][^,|"]*)')


def attachment(kind: str, given: str) -> dict[str, Any]:
    """A message part for a URL or a path, which may end in a page range: contract.pdf#1-3,7."""
    source, pages = split_pages(os.path.expanduser(given))  # noqa: PTH111
    if "://" in source:
        return {"type": kind, kind: source, "pages": pages}
    if not os.path.exists(source):  # noqa: PTH110  (pathlib raises for a name that is too long)
        raise RequestError(f"There is no file {source}. Check the path.")
    path = Path(source)
    if path.is_dir():
        raise RequestError(
            f"{source} is a folder. To answer from all that is in it, run: qwenlet ask {_quoted(source)} QUESTION"
        )
    if path.is_fifo():  # such as <(command)
        with path.open("rb") as pipe:
            return {"type": kind, kind: read_bytes(pipe, source), "pages": pages}
    return {"type": kind, kind: source, "pages": pages}


def _quoted(path: str) -> str:
    return path if re.fullmatch(r"[\w./\\:~-]+", path) else f'"{path}"'


@contextmanager
def pointing_to_ask(files: Sequence[str]) -> Iterator[None]:
    """If the prompt does not fit the context, adds to the error how else these files can be used."""
    try:
        yield
    except ContextError as error:
        if not files:
            raise
        paths = [split_pages(given)[0] for given in files]
        largest = max(paths, key=lambda path: Path(path).stat().st_size if Path(path).is_file() else 0)
        raise RequestError(
            f'{error} For a long file, give some of its pages, as in --file "{largest}#1-20", '
            f"or answer from its best passages: qwenlet ask {_quoted(largest)} QUESTION"
        ) from error


def text_or_file(given: str | None) -> str | None:
    """Returns the text of the file that @FILE names, and any other text as it is.

    "@alice wrote {text}" is no file's name. A single word after the @ is one, so a missing file is an error.
    """
    if not given or not given.startswith("@") or len(given) == 1:
        return given
    name = os.path.expanduser(given[1:])  # noqa: PTH111
    looks_like_a_path = re.fullmatch(r"[^{}\s]+|[^{}\n]+\.\w+", name)
    if looks_like_a_path or os.path.exists(name):  # noqa: PTH110
        return read_file(Path(name)).strip()
    return given


def json_or_file(given: str, what: str) -> Any:
    """Parses JSON that is given in place, or in a file."""
    text = given if given.lstrip().startswith(("{", "[")) else read_file(Path(given))
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from error


def schema_from_flag(given: str) -> Json:
    """The JSON Schema for a flag that holds JSON, fields such as `supplier, total float`, or a file with either."""
    from qwenlet.schema.reading import read_schema

    if given.lstrip().startswith(("{", "[")):
        return read_schema(given).json
    # Unlike Path's, these take any text, however long.
    path = os.path.expanduser(given.removeprefix("@"))  # noqa: PTH111
    if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
        return read_schema(read_file(Path(path))).json
    if given.startswith("@") or LIKE_A_PATH.fullmatch(given):
        raise RequestError(f"There is no file {path} with a schema. Check the path.")
    return read_schema(given).json


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validates a command's options and reads its schema, so that a bad flag does not wait for a download."""
    from qwenlet.chat.options import Options

    options = dict(options)
    if "schema" in options:
        options["schema"] = schema_from_flag(options["schema"])
    if options.get("encoding") is not None:
        checked_encoding(options["encoding"])
    Options.of(options)
    return options


def read_piped(encoding: str | None = None) -> str:
    """What a pipe or a redirected file holds; nothing if stdin is anything else."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return ""
    hint = "Waiting for stdin to end. If there is no input, add < /dev/null."
    reminder = threading.Timer(STDIN_REMINDER_SECONDS, notice, [hint])
    reminder.start()
    try:
        data = read_bytes(sys.stdin.buffer, "The piped input")
    finally:
        reminder.cancel()
    if format_of(data[:HEAD_BYTES], None) in ("pdf", "office", "tiff", "image", "video"):
        raise RequestError("The piped input is a document or a picture, and not plain text. Give it with --file.")
    return read_text(io.BytesIO(data), "The piped input", encoding)
