"""Turns cells that name or hold files into the parts of a message."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qwenlet.chat.messages import read_part
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.documents import split_pages
from qwenlet.tables.folders import DATA_URL, MAX_PATH_CHARACTERS, PART_KINDS, kind_of

URL = re.compile(r"https?://", re.IGNORECASE)

MOST_WORDS_IN_A_NAME = 4  # of a file that does not exist; more are taken for a sentence


def locate(folder: Path, name: str) -> tuple[Path, str | None]:
    """Returns the path that a cell names, and its page range if it has one, as in `a.pdf#2-3`."""
    name = name.removeprefix("file://")
    for spelling in (name, name.replace("\\", "/")):  # the table may have been made on Windows
        path, pages = split_pages(str(folder / os.path.expanduser(spelling)))  # noqa: PTH111  (it never raises)
        if os.path.isfile(path):  # noqa: PTH113  (nor does this)
            break
    return Path(path), pages


def exists(folder: Path, cell: Any) -> bool:
    """Whether a cell holds a file, or names one that is there."""
    if not isinstance(cell, str):
        return False
    if DATA_URL.match(cell):
        return True
    return len(cell) <= MAX_PATH_CHARACTERS and os.path.isfile(locate(folder, cell)[0])  # noqa: PTH113


def looks_like_file(folder: Path, cell: Any) -> bool:
    """Whether a cell is a file, or a path to one that may be missing, as opposed to a sentence or a URL."""
    if not kind_of(cell) or URL.match(cell):
        return False
    name = re.split(r"[/\\]", cell)[-1]
    is_short = len(name.split()) <= MOST_WORDS_IN_A_NAME and len(cell.split()) <= 2 * MOST_WORDS_IN_A_NAME
    is_address = "@" in name or name.lower().endswith(".org")  # Org mode's ending is more often a domain's
    return (is_short and not is_address) or exists(folder, cell)


def file_part(folder: Path, cell: str, pages: str | None = None) -> Json:
    """Returns the part of a message that attaches a cell's file. A path starts from `folder`."""
    kind = kind_of(cell) or "file"
    if DATA_URL.match(cell):
        return {"type": kind, kind: cell}
    if URL.match(cell):
        raise RequestError(f"It names the URL {cell!r:.200}, and none is fetched. Download the file, and name that.")
    if not exists(folder, cell):
        raise RequestError(f"Cannot read {cell!r:.200}: there is no such file in {folder.absolute()}. Check the path.")
    path, named_pages = locate(folder, cell)
    pages = pages or named_pages
    if not pages:
        return {"type": kind, kind: str(path.absolute())}
    return {"type": "file", "file": str(path.absolute()), "pages": pages}


def with_files_from(folder: Path, messages: Sequence[Json]) -> list[Json]:
    """Returns the same messages, with the paths in them starting from this folder."""
    placed = []
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            message = message | {"content": [_placed(folder, part) for part in content]}
        placed.append(message)
    return placed


def _placed(folder: Path, part: Any) -> Json:
    read = read_part("A message", part)
    if isinstance(read, str):
        return {"type": "text", "text": read}
    if not isinstance(read.source, str) or read.source.startswith("data:") or URL.match(read.source):
        return dict(part)
    return file_part(folder, read.source, read.pages)


def named_file(part: Any) -> Path | None:
    """Returns the path in a part that `file_part` made, if it has one."""
    if not isinstance(part, dict) or part.get("type") not in PART_KINDS:
        return None
    source = part.get(part["type"])
    if not isinstance(source, str) or source.startswith("data:") or URL.match(source):
        return None
    return Path(source)


def parts_in(messages: Sequence[Json]) -> Iterator[Any]:
    """Yields the parts of those messages that have more than one text."""
    for message in messages:
        content = message.get("content")
        if isinstance(content, list):
            yield from content


def files_in(messages: Sequence[Json]) -> list[Path]:
    """Returns the files on this machine that messages attach."""
    return [path for path in map(named_file, parts_in(messages)) if path]


def file_label(part: Json) -> str:
    """Returns an attached file's name and pages, or else its kind, for people."""
    path = named_file(part)
    name = path.name if path else str(part.get("type"))
    return f"{name}#{part['pages']}" if part.get("pages") else name
