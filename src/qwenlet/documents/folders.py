"""The one folder walker, for jobs, `qwenlet read` and search."""

import os
import stat
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed

HIDDEN = (".", "~$")  # the second begins the lock files of Word and Excel
CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "node_modules", "__pycache__")
PROGRESS_ENDINGS = (".progress", ".progress-wal")


@dataclass(frozen=True)
class FoundFile:
    """An ordinary file in a folder."""

    name: str  # within the folder, with forward slashes
    path: str  # not a Path, which would double the time to list a large folder
    size_bytes: int
    stamp: str  # changes whenever the content may have

    @classmethod
    def of(cls, name: str, path: str, status: os.stat_result) -> "FoundFile":
        """Stamps a file with its time of change too, which unlike its time of modification no copy keeps."""
        return cls(name, path, status.st_size, f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


@dataclass
class FolderListing:
    """The files under a folder, and a sentence for whatever was left out."""

    files: list[FoundFile] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def list_folder(
    root: Path, endings: Collection[str] | None = None, skip: Callable[[Path], bool] | None = None
) -> FolderListing:
    """Lists the files under a folder in order of name: all of them, or those with one of the `endings`.

    Hidden files, tools' clutter, progress files and whatever `skip` names are passed over with no notice.
    """
    listing = FolderListing()
    others = []
    try:
        pending = _entries(str(root), "")
    except OSError as error:
        raise RequestError(f"Cannot list {root}: {error.strerror}. Check its permissions.") from error
    while pending:
        name, entry = pending.pop()
        if skip and skip(Path(entry.path)):
            continue
        try:
            status = entry.stat()
            if not stat.S_ISDIR(status.st_mode):
                is_wanted = endings is None or os.path.splitext(entry.name)[1].lower() in endings  # noqa: PTH122
                if stat.S_ISREG(status.st_mode) and is_wanted:
                    listing.files.append(FoundFile.of(name, entry.path, status))
                else:
                    others.append(name)
            elif entry.is_symlink():
                listing.notices.append(f"{entry.path} is a link to a folder, and is not followed. Name it by itself.")
            else:
                pending += _entries(entry.path, f"{name}/")
        except OSError as error:
            listing.notices.append(f"{entry.path} is left out: {error.strerror}.")
    if others:
        listing.notices.insert(0, f"Left out of {root}, as no documents: {listed(others)}.")
    return listing


def _entries(folder: str, prefix: str) -> list[tuple[str, os.DirEntry[str]]]:
    """Returns what a folder shows, with its names from the root, the last name first."""
    with os.scandir(folder) as entries:
        shown = [(prefix + entry.name, entry) for entry in entries if _is_shown(entry.name)]
    return sorted(shown, key=lambda pair: pair[0], reverse=True)


def _is_shown(name: str) -> bool:
    return not (name.startswith(HIDDEN) or name.lower() in CLUTTER or name.endswith(PROGRESS_ENDINGS))
