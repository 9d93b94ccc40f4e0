"""The SQLite file of an index. Changes count only at `commit`, so a kill leaves what the last one did."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from qwenlet.core.errors import Error
from qwenlet.core.files import writing_to
from qwenlet.core.report import notice
from qwenlet.core.tensors import Floats
from qwenlet.retrieval.catalog import delete_files, index_name

FORMAT_VERSION = 1  # also of the terms, and of how pages are split
BLOCK_PASSAGES = 1024  # vectors in memory at a time
BUSY_SECONDS = 600  # that one process waits for another's transaction

# Vectors are kept by the digest of their text, and transcripts by that of their file, so neither is ever made twice.
SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE about (source BLOB, embedder TEXT);
CREATE TABLE files (
    id INTEGER PRIMARY KEY, name BLOB UNIQUE, stamp TEXT, digest TEXT, encoding TEXT, num_unread_pictures INTEGER,
    notices TEXT
);
CREATE TABLE passages (id INTEGER PRIMARY KEY, file INTEGER, digest BLOB, page INTEGER, attachment TEXT, text TEXT);
CREATE INDEX passages_by_file ON passages (file);
CREATE INDEX passages_by_id ON passages (id, digest);
CREATE TABLE vectors (digest BLOB UNIQUE, vector BLOB);
CREATE TABLE transcripts (digest TEXT, place INTEGER, text TEXT, PRIMARY KEY (digest, place));
CREATE VIRTUAL TABLE words USING fts5 (terms, tokenize = ascii);
PRAGMA user_version = {FORMAT_VERSION};
"""

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class FileRecord:
    """What is known of an indexed file. Until it has been read to the end, it has no stamp."""

    id: int
    name: str  # within the folder
    stamp: str | None = None  # its size and times
    digest: str | None = None  # of its content
    encoding: str | None = None  # if one was asked for
    num_unread_pictures: int = 0  # pages that need OCR
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Passage:
    file: str
    page: int | None  # None in formats that have no pages
    attachment: str | None  # its name, within a mail
    text: str


def text_digest(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())


def is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class IndexStore:
    """The files, passages, words, vectors and transcripts of one index."""

    def __init__(self, path: Path, source: Path, embedder: str) -> None:
        """Opens or makes the index. `embedder` is a fingerprint: another model's index is begun again."""
        self.path = path
        self._database = self._connect()
        try:
            reason = self._why_unusable(embedder)
            if reason:
                notice("%s %s, so it is built again.", index_name(path), reason)
                self._database.close()
                delete_files(path)
                self._database = self._connect()
            self._database.execute("PRAGMA secure_delete = ON")
            if not self._one("PRAGMA user_version"):
                self._database.executescript(SCHEMA)
                self._database.execute("INSERT INTO about VALUES (?, ?)", (os.fsencode(source), embedder))
                self.commit()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> sqlite3.Connection:
        with writing_to(self.path.parent):
            if not self.path.exists():
                self.path.touch(0o600)  # SQLite gives its journal the same permissions
        return sqlite3.connect(self.path, timeout=BUSY_SECONDS)

    def _why_unusable(self, embedder: str) -> str | None:
        try:
            version = self._one("PRAGMA user_version")
            if version > FORMAT_VERSION:
                raise Error(
                    f"{self.path} has format version {version}, from a newer qwenlet. Upgrade qwenlet, or delete the "
                    f"index with: qwenlet rm {index_name(self.path)}"
                )
            if version and not self._one("SELECT count(*) FROM about WHERE embedder = ?", embedder):
                return "was made before the embedding model changed"
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            return "is damaged"
        return None

    def _one(self, query: str, *values: object) -> int:
        return int(self._database.execute(query, values).fetchone()[0])

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        """Drops whatever has not been committed."""
        self._database.close()

    def files(self) -> dict[str, FileRecord]:
        records = {}
        for id_, name, stamp, digest, encoding, num_pictures, notices in self._database.execute("SELECT * FROM files"):
            name = os.fsdecode(name)
            records[name] = FileRecord(id_, name, stamp, digest, encoding, num_pictures, tuple(json.loads(notices)))
        return records

    def begin_file(self, name: str, digest: str | None) -> FileRecord:
        """Records a file that is about to be read, and that the index does not have."""
        query = "INSERT INTO files (name, digest, num_unread_pictures, notices) VALUES (?, ?, 0, '[]')"
        cursor = self._database.execute(query, (os.fsencode(name), digest))
        assert cursor.lastrowid
        return FileRecord(cursor.lastrowid, name, digest=digest)

    def save_file(self, record: FileRecord) -> None:
        notices = json.dumps(record.notices)
        self._database.execute(
            "UPDATE files SET stamp = ?, digest = ?, encoding = ?, num_unread_pictures = ?, notices = ? WHERE id = ?",
            (record.stamp, record.digest, record.encoding, record.num_unread_pictures, notices, record.id),
        )

    def remove_file(self, record: FileRecord) -> None:
        """Removes a file and its passages. Their vectors stay until `remove_unused`."""
        self._database.execute("DELETE FROM words WHERE rowid IN (SELECT id FROM passages WHERE file = ?)", [record.id])
        self._database.execute("DELETE FROM passages WHERE file = ?", [record.id])
        self._database.execute("DELETE FROM files WHERE id = ?", [record.id])

    def remove_unused(self) -> None:
        self._database.execute("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM passages)")
        self._database.execute("DELETE FROM transcripts WHERE digest NOT IN (SELECT ifnull(digest, '') FROM files)")

    def add_passage(self, record: FileRecord, passage: Passage, terms: Iterable[str]) -> None:
        """Its vector must be there before the next commit."""
        row = (record.id, text_digest(passage.text), passage.page, passage.attachment, passage.text)
        cursor = self._database.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?)", row)
        self._database.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", (cursor.lastrowid, " ".join(terms)))

    def has_vector(self, text: str) -> bool:
        return self._one("SELECT count(*) FROM vectors WHERE digest = ?", text_digest(text)) > 0

    def add_vectors(self, texts: Sequence[str], vectors: Floats) -> None:
        rows = [(text_digest(text), vector.astype("<f4").tobytes()) for text, vector in zip(texts, vectors)]
        self._database.executemany("INSERT INTO vectors VALUES (?, ?)", rows)

    def transcript(self, digest: str | None, place: int) -> str | None:
        """The text that OCR gave for a file's page, counting all its pages from 0."""
        query = "SELECT text FROM transcripts WHERE digest = ? AND place = ?"
        row = self._database.execute(query, (digest, place)).fetchone()
        return str(row[0]) if row else None

    def add_transcript(self, digest: str | None, place: int, text: str) -> None:
        self._database.execute("INSERT INTO transcripts VALUES (?, ?, ?)", (digest, place, text))

    def begin_reading(self) -> None:
        """Until the next commit, another process's changes wait."""
        self._database.execute("BEGIN")

    def num_passages(self) -> int:
        return self._one("SELECT count(*) FROM passages")

    def vector_blocks(self) -> Iterator[tuple[Ids, Floats]]:
        """Yields all the passages' ids, in rising order, with their vectors."""
        cursor = self._database.execute("SELECT id, vector FROM passages JOIN vectors USING (digest) ORDER BY id")
        while rows := cursor.fetchmany(BLOCK_PASSAGES):
            ids, blobs = zip(*rows)
            yield np.array(ids), np.frombuffer(b"".join(blobs), "<f4").reshape(len(rows), -1)

    def num_passages_with(self, term: str) -> int:
        return self._one("SELECT count(*) FROM words WHERE words MATCH ?", f'"{term}"')

    def passages_with(self, term: str) -> tuple[Ids, NDArray[np.float64]]:
        """The passages that have a term, and FTS5's BM25 of each for that term alone."""
        query = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?"
        rows = np.fromiter(self._database.execute(query, [f'"{term}"']), [("id", np.int64), ("score", np.float64)])
        return rows["id"], rows["score"]

    def passage(self, id_: int) -> Passage:
        query = "SELECT name, page, attachment, text FROM passages JOIN files ON files.id = file WHERE passages.id = ?"
        name, page, attachment, text = self._database.execute(query, [id_]).fetchone()
        return Passage(os.fsdecode(name), page, attachment, text)
