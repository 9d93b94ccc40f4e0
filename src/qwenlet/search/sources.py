"""Finds the documents in a folder."""

import os
import stat
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.media.documents import ENDINGS, IMAGE_ENDINGS

HIDDEN = (".", "~$")  # the second begins the lock files of Word and Excel
TOOL_FOLDERS = ("node_modules", "__pycache__")


@dataclass(frozen=True)
class SourceFile:
    name: str  # within the folder, with forward slashes
    path: str  # not a Path, which would double the time to list a large folder
    size_bytes: int
    stamp: str  # changes whenever the content may have


@dataclass
class Listing:
    files: list[SourceFile] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def checked_source(given: Path) -> Path:
    """Returns the absolute path of a folder or a file that can be indexed."""
    path = Path(os.path.realpath(given.expanduser()))
    if not path.exists():
        raise RequestError(f"There is no folder or file {given}. Check the path.")
    if not (path.is_dir() or path.is_file()):
        raise RequestError(f"{given} is not a folder or an ordinary file. Save its content to one first.")
    if not os.access(path, os.R_OK):
        raise RequestError(f"{given} cannot be read. Check its permissions.")
    return path


def list_source(source: Path) -> Listing:
    """Lists the files to index, and says what is passed over, other than hidden files and tools' folders."""
    if not source.is_dir():
        return Listing([_source_file(source.name, str(source), source.stat())])
    listing = Listing()
    other_endings = Counter[str]()

    def unreadable(error: OSError) -> None:
        listing.notices.append(f"{error.filename} is not indexed: {error.strerror}.")

    for folder, folders, names in os.walk(source, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith(HIDDEN) and name not in TOOL_FOLDERS)
        for link in filter(Path.is_symlink, (Path(folder, name) for name in folders)):
            listing.notices.append(f"{link} is a link to a folder, which is not followed. Search it by itself.")
        inner = Path(folder).relative_to(source).parts
        for name in sorted(name for name in names if not name.startswith(HIDDEN)):
            path = os.path.join(folder, name)  # noqa: PTH118
            try:
                status = os.stat(path)  # noqa: PTH116
            except OSError as error:
                unreadable(error)
                continue
            ending = os.path.splitext(name)[1].lower()  # noqa: PTH122
            if stat.S_ISREG(status.st_mode) and (ending in ENDINGS or ending in IMAGE_ENDINGS or not ending):
                listing.files.append(_source_file("/".join((*inner, name)), path, status))
            else:
                other_endings[ending or "pipes or devices"] += 1
    if other_endings:
        kinds = ", ".join(f"{count:,} {ending}" for ending, count in other_endings.most_common(8))
        more = " and others" if len(other_endings) > 8 else ""
        listing.notices.insert(0, f"Files that are not documents are not indexed: {kinds}{more}.")
    return listing


def _source_file(name: str, path: str, status: os.stat_result) -> SourceFile:
    # A copy can keep a file's size and its time of modification, but not its time of change.
    return SourceFile(name, path, status.st_size, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
