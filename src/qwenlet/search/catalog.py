"""Where indexes live, and listing and removing them. It needs no model."""

import hashlib
import os
import re
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from qwenlet.core.files import home, writing_to

PREFIX = "index:"
ENDING = ".sqlite"


@dataclass(frozen=True)
class IndexInfo:
    name: str  # as `list` shows it and `rm` takes it
    source: str  # the folder or file that it indexes; empty if the index is damaged
    path: Path
    size_bytes: int
    modified: float
    num_files: int
    num_passages: int


def indexes_folder() -> Path:
    return home() / "indexes"


def index_path(source: Path, embedder_folder: Path) -> Path:
    """Each source has an index for each embedding model, so trying another model destroys nothing."""
    label = re.sub(r"[^a-z0-9]+", "-", source.name.lower())[:32].strip("-") or "documents"
    digest = hashlib.sha256(os.fsencode(source) + b"\0" + os.fsencode(embedder_folder.resolve())).hexdigest()
    return indexes_folder() / f"{label}-{digest[:10]}{ENDING}"


def index_name(path: Path) -> str:
    return PREFIX + path.stem


def list_indexes() -> list[IndexInfo]:
    return [_describe(path) for path in sorted(indexes_folder().glob(f"*{ENDING}"))]


def _describe(path: Path) -> IndexInfo:
    source = ""
    num_files = 0
    num_passages = 0
    with suppress(sqlite3.Error, TypeError), closing(sqlite3.connect(path)) as database:
        source = os.fsdecode(database.execute("SELECT source FROM about").fetchone()[0])
        [num_files] = database.execute("SELECT count(*) FROM files").fetchone()
        [num_passages] = database.execute("SELECT count(*) FROM passages").fetchone()
    stat = path.stat()
    return IndexInfo(index_name(path), source, path, stat.st_size, stat.st_mtime, num_files, num_passages)


def remove_index(given: str) -> IndexInfo | None:
    """Deletes the index with this name, or every index of this folder or file, and returns the first of them."""
    source = os.path.realpath(os.path.expanduser(given)) if given and "\0" not in given else None  # noqa: PTH111
    found = [index for index in list_indexes() if index.name == given or index.source == source]
    for index in found:
        delete_files(index.path)
        index.path.with_suffix(".lock").unlink(missing_ok=True)
    return found[0] if found else None


def delete_files(path: Path) -> None:
    """Deletes an index, and the journal that a kill may have left beside it."""
    with writing_to(path.parent):
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
        path.unlink(missing_ok=True)
