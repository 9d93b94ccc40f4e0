"""The index of a folder or a file: keeps it up to date, and finds passages in it."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from qwenlet.chat.options import Options
from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.files import writing_to
from qwenlet.core.json import Json
from qwenlet.core.report import counted, listed, notice
from qwenlet.documents.folders import FolderListing, FoundFile, list_folder
from qwenlet.documents.pages import Page
from qwenlet.documents.text import checked_encoding
from qwenlet.media.formats import ENDINGS, IMAGE_ENDINGS
from qwenlet.media.sources import OWN_MESSAGES
from qwenlet.retrieval.catalog import index_name, index_path
from qwenlet.retrieval.ranking import PassageScores, score_passages
from qwenlet.retrieval.store import FileRecord, IndexStore, Passage, is_damage
from qwenlet.retrieval.updating import IndexingOptions, IndexUpdater
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.ocr import transcribed
from qwenlet.runtime.settings import Settings

MAX_NOTICES = 10  # repeated at each search; all are given when their files are read
MAX_QUERY_CHARACTERS = 100_000


@dataclass(frozen=True)
class Hit:
    passage: Passage  # its file is a path that opens from where the source was named
    score: float

    @property
    def place(self) -> str:
        """Where the passage is, for people."""
        parts = [self.passage.file]
        if self.passage.attachment:
            parts.append(f"attachment {self.passage.attachment}")
        if self.passage.page is not None:
            parts.append(f"page {self.passage.page}")
        return " ".join(", ".join(parts).split())

    def as_json(self) -> Json:
        passage = self.passage
        fields = {"file": passage.file, "page": passage.page, "text": passage.text, "score": round(self.score, 3)}
        if passage.attachment:
            fields["attachment"] = passage.attachment
        return fields


def checked_query(query: str) -> str:
    if not query.strip():
        raise RequestError("The query is empty. Say what to look for.")
    if len(query) > MAX_QUERY_CHARACTERS:
        raise RequestError(f"The query has over {MAX_QUERY_CHARACTERS:,} characters. Shorten it.")
    return valid_text(query)


class Index:
    """An index that `open_index` has brought up to date."""

    def __init__(self, store: IndexStore, embedder: LoadedEmbedder, given: Path, is_folder: bool) -> None:
        self._store = store
        self._embedder = embedder
        self._given = given
        self._is_folder = is_folder

    def search(self, query: str, count: int) -> list[Hit]:
        """Returns the best passages, best first."""
        self._store.begin_reading()
        try:
            if not self._store.num_passages():
                return []
            matches = self.evidence(query)
            scores = matches.scores()
            best = np.argsort(-scores, kind="stable")[:count]
            return [Hit(self.passage(int(matches.ids[place])), float(scores[place])) for place in best]
        finally:
            self._store.commit()

    def evidence(self, query: str) -> PassageScores:
        """Each passage's two scores, before they are combined."""
        query = checked_query(query)
        embeddings = self._embedder.embed([query], "query", truncate=True)
        if embeddings.notice:
            notice("The query is longer than the embedding model takes, so its end counts only by its words.")
        return score_passages(self._store, query, embeddings.vectors[0])

    def passage(self, id_: int) -> Passage:
        stored = self._store.passage(id_)
        path = self._given / stored.file if self._is_folder else self._given
        return replace(stored, file=valid_text(str(path)))


@contextmanager
def open_documents(
    given: Path,
    settings: Settings,
    *,
    embedder: str = DEFAULT_EMBEDDER,
    ocr: bool = False,
    image_tokens: int | None = None,
    encoding: str | None = None,
) -> Iterator[tuple[Index, Callable[[], LoadedModel]]]:
    """Yields the index, and a function that loads the language model at its first call, as a page for OCR does."""
    # A mistake must not wait for a download.
    _checked_source(given)
    Options.of({"image_tokens": image_tokens})
    if encoding:
        checked_encoding(encoding)
    with ExitStack() as owned:
        model = cache(lambda: owned.enter_context(LoadedModel(settings, OWN_MESSAGES)))

        def transcribe(page: Page) -> Page:
            return next(transcribed(model(), [page], image_tokens))

        loaded = owned.enter_context(LoadedEmbedder(embedder, source=settings.source, threads=settings.threads))
        with open_index(given, loaded, IndexingOptions(encoding, transcribe if ocr else None, image_tokens)) as index:
            yield index, model


@contextmanager
def open_index(given: Path, embedder: LoadedEmbedder, options: IndexingOptions | None = None) -> Iterator[Index]:
    """Makes or updates the index of a folder or a file, and says what it lacks."""
    if embedder.is_reranker:
        raise RequestError(f"{embedder.name} is a reranker, which gives no embeddings. Use {DEFAULT_EMBEDDER}.")
    source = _checked_source(given)
    path = index_path(source, embedder.folder)
    with writing_to(path.parent):
        path.parent.chmod(0o700)
    with _explained(path), ExitStack() as owned:
        with _only_writer(path):
            store = owned.enter_context(closing(IndexStore(path, source, embedder.fingerprint())))
            listing = _list_source(source)
            known = store.files()
            said_before = {line for record in known.values() for line in record.notices}
            if IndexUpdater(store, embedder, options or IndexingOptions()).update(listing.files, known):
                known = store.files()
            _report(listing.notices, list(known.values()), said_before)
        if not store.num_passages():
            raise RequestError(f"{given} holds no text to search. Name a folder of documents, or add --ocr for scans.")
        yield Index(store, embedder, given, source.is_dir())


def _only_writer(path: Path) -> AbstractContextManager[object]:
    """Takes the lock for a `with` block. The system lets go of it when its process dies."""
    lock = FileLock(path.with_suffix(".lock"), mode=0o600)
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        notice("Waiting for another qwenlet that is updating this index.")
        return lock.acquire()


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        fix = "Delete it" if is_damage(error) else "Check the disk's free space and permissions, or delete it"
        raise ResourceError(f"The index {path} failed ({error}). {fix} with: qwenlet rm {index_name(path)}") from error


def _report(unlisted: Sequence[str], records: Sequence[FileRecord], said_before: set[str]) -> None:
    """Says what the index lacks. That holds for every search, so it is said each time, up to a point."""
    lines = [*unlisted, *(line for record in records for line in record.notices)]
    repeats = [line for line in lines if line in said_before]
    left_out = set(repeats[MAX_NOTICES:])
    for line in lines:
        if line not in left_out:
            notice("%s", valid_text(line))
    if left_out:
        notice("There are %s more such notices, which were given when the files were indexed.", f"{len(left_out):,}")
    pictured = [record for record in records if record.num_unread_pictures]
    if pictured:
        pages = counted(sum(record.num_unread_pictures for record in pictured), "page")
        files = listed([valid_text(record.name) for record in pictured], 3)
        notice("Scans or pictures on %s are not indexed, in %s. Add --ocr to have the model read them.", pages, files)


def _checked_source(given: Path) -> Path:
    """Returns the absolute path of a folder or a file that can be indexed."""
    path = Path(os.path.realpath(given.expanduser()))
    if not path.exists():
        raise RequestError(f"There is no folder or file {given}. Check the path.")
    if not (path.is_dir() or path.is_file()):
        raise RequestError(f"{given} is not a folder or an ordinary file. Save its content to one first.")
    if not os.access(path, os.R_OK):
        raise RequestError(f"{given} cannot be read. Check its permissions.")
    return path


def _list_source(source: Path) -> FolderListing:
    if source.is_dir():
        return list_folder(source, {*ENDINGS, *IMAGE_ENDINGS, ""})
    return FolderListing([FoundFile.of(source.name, str(source), source.stat())])
