"""Opens an index's file. One that is old, damaged or another model's is replaced, and its OCR transcripts are kept."""

import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from qwenlet.core.errors import Error
from qwenlet.core.files import writing_to
from qwenlet.core.report import notice
from qwenlet.retrieval.catalog import delete_database, index_name, journal_of, replacement_of
from qwenlet.retrieval.store import (
    FORMAT_VERSION,
    WITH_OWN_TEXT,
    DamageError,
    IndexStore,
    TranscriptKey,
    connect,
    is_damage,
    parsed,
)

BESIDE_TEXT_1 = "[Transcribed from the page's picture:]"  # in version 1, a page's own text stands before this


def open_store(path: Path, source: Path, embedder: str, is_damaged: bool = False) -> IndexStore:
    """Opens or makes the index. `embedder` is a fingerprint. The caller holds the index's lock."""
    with closing(connect(path)) as old:
        version = FORMAT_VERSION
        try:
            [version] = old.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise Error(
                    f"{path} has format version {version}, from a newer qwenlet. Upgrade qwenlet, or delete the "
                    f"index with: qwenlet rm {index_name(path)}"
                )
            is_damaged = is_damaged or old.execute("PRAGMA quick_check(1)").fetchone() != ("ok",)
            has_vectors = bool(version) and (embedder,) in old.execute("SELECT embedder FROM about").fetchall()
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            is_damaged = True
        if is_damaged:
            has_vectors = False
            notice("%s is damaged, so it is built again.", index_name(path))
        elif version == 1:
            notice("%s is upgraded: its files are read again, and its OCR transcripts are kept.", index_name(path))
        elif version and not has_vectors:
            notice("%s was made before the embedding model changed, so it is built again.", index_name(path))
        elif version:
            return IndexStore(path)
        delete_database(replacement_of(path))
        with closing(IndexStore(replacement_of(path))) as new:
            new.create(source, embedder)
            _carry_over(old, version, new, has_vectors)
            new.commit()
    with writing_to(path.parent):
        journal_of(path).unlink(missing_ok=True)
        replacement_of(path).replace(path)
    return IndexStore(path)


def _carry_over(old: sqlite3.Connection, version: int, new: IndexStore, with_vectors: bool) -> None:
    """Copies what is costly to make, as far as it can be read. The files are noted as yet to be read."""
    files = {name: rest for name, *rest in _rows(old, "SELECT name, digest, encoding FROM files") if name}
    for name, (digest, encoding) in files.items():
        new.begin_file(os.fsdecode(name), digest, encoding)
    if version == 1:
        for (digest,) in list(_rows(old, "SELECT DISTINCT digest FROM transcripts")):
            for key, text in _transcripts_of_version_1(old, digest):
                _, marker, transcribed = text.partition(BESIDE_TEXT_1)
                new.add_transcript(digest, key, [marker + transcribed] if marker else [WITH_OWN_TEXT, text])
    else:
        for digest, *place, texts in _rows(old, "SELECT * FROM transcripts"):
            with suppress(DamageError):
                new.add_transcript(digest, TranscriptKey(*place), parsed(texts))
    if with_vectors:
        new.add_stored_vectors(_rows(old, "SELECT digest, vector FROM vectors"))


def _transcripts_of_version_1(old: sqlite3.Connection, digest: str) -> Iterator[tuple[TranscriptKey, str]]:
    """Version 1 counted all of a file's pages from 0. In a mail, a transcript's first passage tells its attachment."""
    query = """
        SELECT ifnull(attachment, ''), ifnull(page, 1), text FROM passages
        WHERE file = (SELECT min(id) FROM files WHERE digest = ?) ORDER BY id
    """
    passages = list(_rows(old, query, digest))
    if not any(attachment for attachment, _, _ in passages):
        passages = []
    seen = Counter[tuple[str, int]]()
    for position, text in _rows(old, "SELECT place, text FROM transcripts WHERE digest = ? ORDER BY place", digest):
        place = ("", position + 1)
        for number, (attachment, page, beginning) in enumerate(passages):
            if text.strip().startswith(beginning):
                place = (attachment, page)
                del passages[: number + 1]
                break
        yield TranscriptKey(*place, seen[place]), text
        seen[place] += 1


def _rows(database: sqlite3.Connection, query: str, *values: object) -> Iterator[Any]:
    """Yields a query's rows up to any damage."""
    try:
        yield from database.execute(query, values)
    except sqlite3.Error as error:
        if not is_damage(error):
            raise
