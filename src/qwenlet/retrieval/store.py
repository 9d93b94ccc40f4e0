"""The SQLite file of an index. Changes count only at `commit`, so a kill leaves what the last one did."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from qwenlet.core.files import writing_to
from qwenlet.core.tensors import Floats
from qwenlet.retrieval.passages import Passage

FORMAT_VERSION = 2
BLOCK_PASSAGES = 1024  # vectors in memory at a time
BUSY_SECONDS = 600  # that one process waits for another's transaction
DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last: a table is missing
# The first of a transcript's two texts, if the second is a whole page from version 1, with the page's own text in it.
WITH_OWN_TEXT = "\0with the page's own text"

# Vectors are kept by the digest of their text, and transcripts by that of their file, so neither is ever made twice.
# A passage's `wording` is a digest that its copies share.
SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE about (source BLOB, embedder TEXT, notices TEXT, folders TEXT, needs_purge INTEGER);
CREATE TABLE files (
    id INTEGER PRIMARY KEY, name BLOB UNIQUE, stamp TEXT, digest TEXT, encoding TEXT, reader TEXT,
    num_unread_pictures INTEGER DEFAULT 0, notices TEXT DEFAULT '[]'
);
CREATE TABLE passages (id INTEGER PRIMARY KEY, file INTEGER, digest BLOB, wording BLOB, place TEXT, text TEXT);
CREATE INDEX passages_by_file ON passages (file);
CREATE INDEX passages_by_id ON passages (id, digest);
CREATE INDEX passages_by_wording ON passages (wording);
CREATE TABLE vectors (digest BLOB UNIQUE, vector BLOB);
CREATE TABLE transcripts (
    digest TEXT, attachment TEXT, page INTEGER, occurrence INTEGER, texts TEXT,
    PRIMARY KEY (digest, attachment, page, occurrence)
);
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
    reader: str | None = None  # the version that made its passages
    num_unread_pictures: int = 0  # pages that need OCR
    notices: tuple[str, ...] = ()


class TranscriptKey(NamedTuple):
    """Names a pictured page of a file, in a way that holds when a later reader finds more pages in it."""

    attachment: str
    page: int  # 1 in formats that have no pages
    occurrence: int  # among such pages, from 0: a mailbox may have many attachments of one name


class DamageError(sqlite3.DatabaseError):
    """Damage that SQLite itself does not see."""


def text_digest(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())


def is_damage(error: sqlite3.Error) -> bool:
    """Whether the file is at fault, and not the disk or its permissions."""
    if not hasattr(error, "sqlite_errorcode"):  # as for text that is not UTF-8
        return isinstance(error, DamageError | sqlite3.OperationalError)
    return error.sqlite_errorcode & 0xFF in DAMAGE_CODES


def parsed(stored: str) -> Any:
    """The value of a column that holds JSON."""
    try:
        return json.loads(stored)
    except (ValueError, TypeError) as error:
        raise DamageError("a record is garbled") from error


def connect(path: Path) -> sqlite3.Connection:
    with writing_to(path.parent):
        if not path.exists():
            path.touch(0o600)  # SQLite gives its journal the same permissions
    return sqlite3.connect(path, timeout=BUSY_SECONDS, check_same_thread=False)


class IndexStore:
    """The files, passages, words, vectors and transcripts of one index. It serves one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._database = connect(path)
        self._database.execute("PRAGMA secure_delete = ON")

    def create(self, source: Path, embedder: str) -> None:
        """Gives an empty file its tables. `embedder` is the embedding model's fingerprint."""
        self._database.executescript(SCHEMA)
        self._database.execute("INSERT INTO about VALUES (?, ?, '[]', '{}', 0)", (os.fsencode(source), embedder))

    def _one(self, query: str, *values: object) -> Any:
        row = self._database.execute(query, values).fetchone()
        if not row:
            raise DamageError("a record is missing")
        return row[0]

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        """Drops whatever has not been committed."""
        self._database.close()

    def given_notices(self) -> list[str]:
        return list(parsed(self._one("SELECT notices FROM about")))

    def save_given_notices(self, notices: Sequence[str]) -> None:
        self._database.execute("UPDATE about SET notices = ?", [json.dumps(notices)])

    def folders(self) -> dict[str, str]:
        """The device and inode of each subfolder, from when it last held files."""
        return dict(parsed(self._one("SELECT folders FROM about")))

    def save_folders(self, folders: Mapping[str, str]) -> None:
        self._database.execute("UPDATE about SET folders = ?", [json.dumps(folders)])

    def files(self) -> dict[str, FileRecord]:
        records = {}
        for id_, name, *fields, notices in self._database.execute("SELECT * FROM files"):
            stamp, digest, encoding, reader, num_pictures = fields
            lines = tuple(parsed(notices))
            name = os.fsdecode(name)
            records[name] = FileRecord(id_, name, stamp, digest, encoding, reader, num_pictures, lines)
        return records

    def begin_file(self, name: str, digest: str | None, encoding: str | None) -> FileRecord:
        """Records a file that is yet to be read, and that the index does not have."""
        query = "INSERT INTO files (name, digest, encoding) VALUES (?, ?, ?)"
        cursor = self._database.execute(query, (os.fsencode(name), digest, encoding))
        assert cursor.lastrowid
        return FileRecord(cursor.lastrowid, name, digest=digest, encoding=encoding)

    def save_file(self, record: FileRecord) -> None:
        id_, name, *fields, notices = astuple(record)
        row = (id_, os.fsencode(name), *fields, json.dumps(notices))
        self._database.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def remove_file(self, record: FileRecord) -> None:
        """Removes a file and its passages. Their words, vectors and transcripts stay in the file until `purge`."""
        self._database.execute("DELETE FROM words WHERE rowid IN (SELECT id FROM passages WHERE file = ?)", [record.id])
        if self._database.execute("DELETE FROM passages WHERE file = ?", [record.id]).rowcount:
            self._database.execute("UPDATE about SET needs_purge = 1 WHERE NOT needs_purge")
        self._database.execute("DELETE FROM files WHERE id = ?", [record.id])

    def needs_purge(self) -> bool:
        """Whether passages were removed since the last purge, as by a run that was then killed."""
        return bool(self._one("SELECT needs_purge FROM about"))

    def purge(self) -> None:
        """Overwrites all that is left of removed files."""
        self._database.execute("DELETE FROM vectors WHERE digest NOT IN (SELECT digest FROM passages)")
        self._database.execute("DELETE FROM transcripts WHERE digest NOT IN (SELECT ifnull(digest, '') FROM files)")
        if self.needs_purge():
            # FTS5 only marks a row as deleted, and keeps its words with their positions until it merges its segments.
            self._database.execute("INSERT INTO words (words) VALUES ('optimize')")
            self._database.execute("UPDATE about SET needs_purge = 0")

    def add_passage(self, record: FileRecord, passage: Passage, embedded: str, terms: Iterable[str]) -> None:
        """The vector of `embedded` must be there before the next commit."""
        text, *place = astuple(passage)
        row = (record.id, text_digest(embedded), _wording(passage), json.dumps(place), text)
        cursor = self._database.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?)", row)
        self._database.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", (cursor.lastrowid, " ".join(terms)))

    def has_vector(self, text: str) -> bool:
        return bool(self._one("SELECT count(*) FROM vectors WHERE digest = ?", text_digest(text)))

    def add_vectors(self, texts: Sequence[str], vectors: Floats) -> None:
        self.add_stored_vectors(
            (text_digest(text), vector.astype("<f4").tobytes()) for text, vector in zip(texts, vectors)
        )

    def add_stored_vectors(self, rows: Iterable[tuple[bytes, bytes]]) -> None:
        self._database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)

    def transcripts(self, digest: str | None) -> dict[TranscriptKey, list[str]]:
        """The texts that OCR gave for the pictures of a file's pages."""
        query = "SELECT attachment, page, occurrence, texts FROM transcripts WHERE digest = ?"
        return {TranscriptKey(*key): parsed(texts) for *key, texts in self._database.execute(query, [digest])}

    def add_transcript(self, digest: str | None, key: TranscriptKey, texts: Sequence[str]) -> None:
        self._database.execute("REPLACE INTO transcripts VALUES (?, ?, ?, ?, ?)", (digest, *key, json.dumps(texts)))

    def begin_reading(self) -> None:
        """Until the next commit, another process's changes wait."""
        self._database.execute("BEGIN")

    def num_passages(self) -> int:
        return int(self._one("SELECT count(*) FROM passages"))

    def passages_of(self, names: Iterable[str]) -> Ids:
        """The ids of some files' passages."""
        wanted = set(map(os.fsencode, names))
        rows = self._database.execute("SELECT passages.id, name FROM passages JOIN files ON files.id = file")
        return np.array([id_ for id_, name in rows if name in wanted], np.int64)

    def vector_blocks(self, width: int) -> Iterator[tuple[Ids, Floats]]:
        """Yields all the passages' ids, in rising order, with their vectors."""
        query = "SELECT id, ifnull(vector, x'') FROM passages LEFT JOIN vectors USING (digest) ORDER BY id"
        cursor = self._database.execute(query)
        while rows := cursor.fetchmany(BLOCK_PASSAGES):
            ids, blobs = zip(*rows)
            if any(not isinstance(blob, bytes) or len(blob) != 4 * width for blob in blobs):
                raise DamageError("a vector is missing")
            vectors = np.frombuffer(b"".join(blobs), "<f4").reshape(len(rows), width)
            if not np.allclose(np.einsum("pw,pw->p", vectors, vectors), 1, atol=1e-3):
                raise DamageError("a vector is garbled")
            yield np.array(ids), vectors

    def num_passages_with(self, term: str) -> int:
        return int(self._one("SELECT count(*) FROM words WHERE words MATCH ?", f'"{term}"'))

    def passages_with(self, term: str) -> tuple[Ids, NDArray[np.float64]]:
        """The passages that have a term, and FTS5's BM25 of each for that term alone."""
        query = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?"
        rows = np.fromiter(self._database.execute(query, [f'"{term}"']), [("id", np.int64), ("score", np.float64)])
        return rows["id"], rows["score"]

    def passage(self, id_: int) -> Passage:
        query = "SELECT text, place, wording FROM passages WHERE id = ?"
        text, place, wording = self._database.execute(query, [id_]).fetchone()
        headings, *rest = parsed(place)
        passage = Passage(text, tuple(headings), *rest)
        if _wording(passage) != wording:
            raise DamageError("a passage is garbled")
        return passage

    def copies(self, id_: int) -> dict[int, str]:
        """Every passage with this one's headings and words, itself too, and the name of its file."""
        query = """
            SELECT passages.id, name FROM passages JOIN files ON files.id = file
            WHERE wording = (SELECT wording FROM passages WHERE id = ?)
        """
        copies = {copy: os.fsdecode(name) for copy, name in self._database.execute(query, [id_])}
        if id_ not in copies:
            raise DamageError("a passage is missing")
        return copies


def _wording(passage: Passage) -> bytes:
    return text_digest(" ".join(passage.with_headings.split()))
