"""Makes a table of files, with a row for each."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.media.documents import split_pages
from qwenlet.media.formats import TEXT_ENDINGS
from qwenlet.tables.files import kind_of
from qwenlet.tables.rows import Row, Table, is_among

FILE_COLUMN = "file"
JUNK_FILES = ("thumbs.db", "desktop.ini", "__macosx")
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods")
HEADER_BYTES = 4096


def is_document(path: Path, likely_columns: Collection[str]) -> bool:
    """Whether a file that a command is given is one row, as opposed to a table of them.

    Plain text could be either. It is a document if the command wants files, and its first line is no header.
    """
    ending = path.suffix.lower()
    if ending in TABLE_ENDINGS or not kind_of(str(path)):
        return False
    if ending not in TEXT_ENDINGS:
        return True
    if not (is_among(FILE_COLUMN, likely_columns) and path.is_file()):
        return False
    with path.open("rb") as file:
        first_line = file.readline(HEADER_BYTES).decode(errors="replace")
    return not any(is_among(title, likely_columns) for title in re.split(r'[,;\t|"]', first_line))


def table_of_files(paths: Sequence[Path]) -> Table:
    """Returns a table of these files, whose names may end in a page range."""
    for path in paths:
        if not Path(split_pages(str(path))[0]).is_file():
            raise RequestError(f"There is no file {path}. Check the path.")
    names = [path.as_posix() for path in paths]
    return Table(names[0], Path(), lambda: (Row(name, {FILE_COLUMN: name}) for name in names), lists_files=True)


def folder_table(root: Path, skip: Callable[[Path], bool]) -> Table:
    """Returns a table of the files under a folder, in order of name. They are listed once, so it never changes."""
    names = [path.relative_to(root).as_posix() for path in _files(root, skip)]
    return Table(str(root), root, lambda: (Row(name, {FILE_COLUMN: name}) for name in names), lists_files=True)


def _files(folder: Path, skip: Callable[[Path], bool]) -> Iterator[Path]:
    for name in sorted(os.listdir(folder)):  # noqa: PTH208  (paths sort without case on Windows)
        path = folder / name
        if name.startswith((".", "~$")) or name.lower() in JUNK_FILES or skip(path):
            continue
        if not path.is_dir():
            yield path
        elif path.is_symlink():
            notice("%s is a link to a folder, and is not followed. Name it as another input.", path)
        else:
            yield from _files(path, skip)
