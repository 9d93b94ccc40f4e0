"""Where indexes live, and listing and removing them. It needs no model."""

import hashlib
import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from qwenlet.core.files import home, writing_to
from qwenlet.hub.catalog import RemovedItem, StoredItem

PREFIX = "index:"
ENDING = ".sqlite"


def indexes_folder() -> Path:
    return home() / "indexes"


def index_path(source: Path, embedder_folder: Path) -> Path:
    """Each source has an index for each embedding model, so trying another model destroys nothing."""
    label = re.sub(r"[^a-z0-9]+", "-", source.name.lower())[:32].strip("-") or "documents"
    digest = hashlib.sha256(os.fsencode(source) + b"\0" + os.fsencode(embedder_folder.resolve())).hexdigest()
    return indexes_folder() / f"{label}-{digest[:10]}{ENDING}"


def index_name(path: Path) -> str:
    return PREFIX + path.stem


def list_indexes() -> list[StoredItem]:
    """The indexes as `qwenlet list` shows them."""
    return [_describe(path) for path in sorted(indexes_folder().glob(f"*{ENDING}"))]


def _describe(path: Path) -> StoredItem:
    source = ""  # if the index is damaged
    with suppress(sqlite3.Error, TypeError), closing(sqlite3.connect(path)) as database:
        source = os.fsdecode(database.execute("SELECT source FROM about").fetchone()[0])
    return StoredItem(index_name(path), path.stat().st_size, str(path), "index", indexed=source)


def remove_indexes(given: str) -> list[RemovedItem]:
    """Deletes the index with this name or path, or every index of this folder or file, which may be gone."""
    path = os.path.realpath(os.path.expanduser(given)) if given and "\0" not in given else None  # noqa: PTH111
    removed = []
    for index in list_indexes():
        if index.name == given or path in (index.indexed, os.path.realpath(index.path)):
            delete_database(replacement_of(Path(index.path)))
            delete_database(Path(index.path))
            Path(index.path).with_suffix(".lock").unlink(missing_ok=True)
            removed.append(RemovedItem(index.name, index.size_bytes))
    return removed


def journal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-journal")


def replacement_of(path: Path) -> Path:
    """Where an index is begun, before it takes the old one's place."""
    return path.with_suffix(".new")


def delete_database(path: Path) -> None:
    """Deletes an SQLite file, and the journal that a kill may have left beside it."""
    with writing_to(path.parent):
        journal_of(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)
