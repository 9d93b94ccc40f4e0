"""Decides which cells name or hold files, and turns them into the parts of a message."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qwenlet.chat.messages import read_part
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.documents.pages import split_pages
from qwenlet.jobs.prompts.format import Piece
from qwenlet.tables.folders import DATA_URL, FILE_COLUMN, MAX_PATH_CHARACTERS, PART_KINDS, kind_of
from qwenlet.tables.results import files_folder
from qwenlet.tables.rows import SAMPLE_ROWS, Row, Table, as_text, is_among, is_filled, structured

URL = re.compile(r"https?://", re.IGNORECASE)

MOST_WORDS_IN_A_NAME = 4  # of a file that does not exist; more are taken for a sentence
MEDIA_COLUMNS = ("images", "image", "videos", "video", "files", FILE_COLUMN)
NO_MEDIA = "none"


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


def entries(cell: Any) -> list[Any]:
    """Returns what a cell lists, or else the cell alone, or nothing if it is empty."""
    if isinstance(cell, str) and cell.startswith('["'):
        with suppress(RequestError):
            cell = structured(cell, "files")
    if isinstance(cell, list):
        return [entry for entry in cell if is_filled(entry)]
    return [cell] if is_filled(cell) else []


class FileColumns:
    """The columns that `--media` names, or else those of the candidates that are seen to hold files."""

    def __init__(self, table: Table, named: Sequence[str], candidates: Sequence[str]) -> None:
        self._table = table
        self._guessed = not (named or table.lists_files)
        self._reported: set[str] = set()
        self.names: list[str]
        if list(named) == [NO_MEDIA]:
            self.names = []
        elif table.lists_files:
            self.names = [FILE_COLUMN]
        elif named:
            table.require(named)
            self.names = list(named)
        else:
            self.names = [name for name in dict.fromkeys(candidates) if self._holds_files(name)]

    def pieces(self, row: Row, column: str) -> list[Piece]:
        """Returns a cell as it goes into a message: as its files, or as text."""
        cell = row.get(column)
        folder = files_folder(self._table, row)
        listed = entries(cell)
        if not is_among(column, self.names):
            self._report_if_file(row, column, listed)
            return [as_text(cell)]
        if self._guessed and not all(kind_of(entry) or exists(folder, entry) for entry in listed):
            self._report(row, column, "is no file that can be read")
            return [as_text(cell)]
        return [file_part(folder, as_text(entry)) for entry in listed]

    def _holds_files(self, column: str) -> bool:
        """Whether most of a column's first cells are paths, or any is a picture or a PDF that exists."""
        table = self._table
        cells = ((files_folder(table, row), entry) for row in table.rows() for entry in entries(row.get(column)))
        sample = list(itertools.islice(cells, SAMPLE_ROWS))
        paths = [(folder, cell) for folder, cell in sample if looks_like_file(folder, cell)]
        existing = [cell for folder, cell in paths if exists(folder, cell)]
        if any(kind_of(cell) != "file" or ".pdf" in cell.lower() for cell in existing):
            return True
        if 2 * len(paths) <= len(sample):
            return False
        if not existing:
            folder, cell = paths[0]
            raise RequestError(
                f"The column {column} of {table.name} names files such as {cell!r:.200}, which are not in "
                f"{folder.absolute()}. Correct the paths, or add --media none to send the names as text."
            )
        return True

    def _report_if_file(self, row: Row, column: str, listed: Sequence[Any]) -> None:
        if not (self._guessed and listed and kind_of(listed[0])):
            return
        if URL.match(listed[0]):
            self._report(row, column, "is a URL, which is not fetched")
        elif looks_like_file(files_folder(self._table, row), listed[0]):
            self._report(row, column, "looks like a file, unlike most of its column")

    def _report(self, row: Row, column: str, remark: str) -> None:
        if column not in self._reported:
            self._reported.add(column)
            notice(
                "%s, %s: %.80r %s, and is sent as text. `--media %s` attaches the column's files.",
                *(self._table.name, row.place, row.get(column), remark, column),
            )
