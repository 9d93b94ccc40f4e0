"""Makes a table of files, with a row for each."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice
from qwenlet.documents.folders import list_folder
from qwenlet.documents.pages import split_pages
from qwenlet.media.formats import ENDINGS, IMAGE_ENDINGS, TEXT_ENDINGS
from qwenlet.tables.rows import Row, Table, is_among

FILE_COLUMN = "file"
TABLE_ENDINGS = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls", ".ods")
HEADER_BYTES = 4096
MAX_PATH_CHARACTERS = 1024
DATA_URL = re.compile(r"data:(\w+)/[\w.+-]+;base64,")
PART_KINDS = ("image", "video", "file")
VIDEO_ENDINGS = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi")
PICTURE_ENDINGS = IMAGE_ENDINGS | {".tif", ".tiff"}


def kind_of(cell: Any) -> str | None:
    """Returns image, video or file for a cell that holds one or has its ending, and otherwise None."""
    if not isinstance(cell, str):
        return None
    if held := DATA_URL.match(cell):
        return held[1] if held[1] in PART_KINDS else "file"
    if len(cell) > MAX_PATH_CHARACTERS or "\n" in cell:
        return None
    ending = Path(re.sub(r"#[\d, \u2013-]+$", "", cell)).suffix.lower()
    if ending in PICTURE_ENDINGS:
        return "image"
    if ending in VIDEO_ENDINGS:
        return "video"
    return "file" if ending in ENDINGS else None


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


def folder_table(root: Path, skip: Callable[[Path], bool] | None) -> Table:
    """Returns a table of the files under a folder, in order of name. They are listed once, so it never changes."""
    listing = list_folder(root, skip=skip)
    for text in listing.notices:
        notice(text)
    names = [file.name for file in listing.files]
    return Table(str(root), root, lambda: (Row(name, {FILE_COLUMN: name}) for name in names), lists_files=True)
