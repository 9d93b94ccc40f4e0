"""The folder of `serve --documents`: keeps its index up to date, and gives no file outside it."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import Error
from qwenlet.core.json import Json
from qwenlet.core.parallel import POLL_SECONDS, Cancelled, cancelled_by, raise_if_cancelled
from qwenlet.core.report import notice
from qwenlet.documents.folders import FoundFile
from qwenlet.media.sources import Attachment
from qwenlet.protocols.errors import HttpError
from qwenlet.retrieval.asking import AskedQuestion, find_sources
from qwenlet.retrieval.catalog import index_path
from qwenlet.retrieval.index import Hit, Index
from qwenlet.retrieval.reading import IndexingOptions, reader_version
from qwenlet.retrieval.sources import Source, without_outward_links
from qwenlet.retrieval.store import IndexStore
from qwenlet.server.documents.models import SearchModels
from qwenlet.server.log import PrivateHttpError

LEAST_REST_SECONDS = 2.0  # between two listings; a share tells of no changes, so the folder is listed again and again
REST_PER_LISTING_SECOND = 50  # so that a large folder takes 2% of a core
STOP_SECONDS = 5.0
MAX_NOTICES = 100
OCR_HINT = "--ocr is a flag of qwenlet search. Run that on this folder, and what it reads is searched here too."


@contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """Takes a lock, unless the work is cancelled while it waits."""
    while not lock.acquire(timeout=POLL_SECONDS):
        raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()


class ServedFolder:
    """A folder or a file. From `start` to `close`, a thread follows its changes. Safe from any thread."""

    def __init__(self, source: Source, models: SearchModels) -> None:
        self._source = source
        self._models = models
        self._index: Index | None = None
        self._index_path: Path | None = None
        self._files: Sequence[FoundFile] | None = None  # as they were last listed
        self._is_indexing = True
        self._fault: str | None = None  # why the last update failed
        self._notices: list[str] = []
        self._turn = threading.Lock()  # an index serves one thread at a time
        self._stopping = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="qwenlet-documents", daemon=True)

    def start(self) -> None:
        self._follower.start()

    def close(self) -> None:
        self._stopping.set()
        self._follower.join(STOP_SECONDS)
        if self._index and not self._follower.is_alive():
            self._index.close()

    def status(self) -> Json:
        """The folder's name, how far its index is, and what that lacks."""
        files = self._files or []
        is_indexing = self._is_indexing
        return {
            "name": valid_text(self._source.path.name),
            "indexing": is_indexing,
            "files": len(files),
            "done": self._num_indexed(files) if is_indexing else len(files),
            "fault": None if is_indexing else self._fault,
            "notices": self._notices,
        }

    def find(self, question: str, earlier: Sequence[AskedQuestion], count: int) -> list[Hit]:
        """Returns passages of the files as they are now. It waits for any indexing."""
        with holding(self._turn):
            self._update(self._listed(), again=bool(self._fault))
            if self._fault or not self._index:
                raise HttpError(503, self._fault or "The documents are not indexed.")
            return find_sources(self._index, question, earlier, count)

    def attachment(self, name: str) -> Attachment:
        """Returns one of the files. Its name is looked up among those listed, and is never joined to a path."""
        for file in self._files or []:
            path = Path(os.path.realpath(file.path)) if valid_text(file.name) == name else None
            if path and path.is_relative_to(self._source.path) and path.is_file():
                return Attachment("file", str(path), name=name)
        message = f"{name:.200} is not in the folder now. It may have been moved or deleted."
        raise PrivateHttpError(404, message, cause="A document is not in the folder.")

    def without_paths(self, text: str) -> str:
        """A message for a client, who knows the folder by its name alone."""
        for path in (self._source.path, self._source.given):
            if path.is_absolute():
                text = text.replace(str(path), self._source.path.name)
        if self._index_path:
            text = text.replace(str(self._index_path), self._index_path.name)
        return valid_text(text)

    def _follow(self) -> None:
        with suppress(Cancelled), cancelled_by(self._stopping):
            rest_seconds = 0.0
            while not self._stopping.wait(rest_seconds):
                with holding(self._turn):
                    start = time.monotonic()
                    files = self._listed()
                    rest_seconds = max(LEAST_REST_SECONDS, REST_PER_LISTING_SECOND * (time.monotonic() - start))
                    self._update(files)

    def _listed(self) -> list[FoundFile]:
        try:
            return without_outward_links(self._source.listing().files)
        except (Error, OSError):  # the update then says why
            return []

    def _update(self, files: Sequence[FoundFile], again: bool = False) -> None:
        """Brings the index up to date, if the files have changed or the last update was cancelled."""
        if files == self._files and not (again or self._is_indexing):
            return
        self._files = files
        self._is_indexing = True
        try:
            self._refresh()
            self._fault = None
        except Error as error:
            notice("%s", error)
            self._fault = self.without_paths(str(error))
        except Exception:  # the thread must go on, and nobody may be told that the index is whole
            logging.getLogger("qwenlet").exception("The documents could not be indexed.")
            self._fault = "The documents could not be indexed. The server's log says why."
        self._is_indexing = False

    def _refresh(self) -> None:
        if not self._index:
            embedder = self._models.embedder()
            self._index_path = index_path(self._source.path, embedder.folder)
            self._index = Index(self._source, embedder, IndexingOptions(), confined=True)
        self._index.refresh()
        assert self._index_path
        with closing(IndexStore(self._index_path)) as store:
            notices = [self.without_paths(line) for line in store.given_notices()]
        if len(notices) > MAX_NOTICES:
            notices[MAX_NOTICES:] = [f"There are {len(notices) - MAX_NOTICES:,} more notices."]
        self._notices = [*notices, OCR_HINT] if any("--ocr" in line for line in notices) else notices
        self._models.reranker()  # so that no question waits for its download

    def _num_indexed(self, files: Sequence[FoundFile]) -> int:
        """Counts the files that the update in progress has committed, or that were up to date before it."""
        if not (self._index_path and self._index_path.exists()):
            return 0
        try:
            with closing(IndexStore(self._index_path)) as store:
                records = store.files().values()
        except sqlite3.Error:  # it is being made
            return 0
        stamps = {record.name: record.stamp for record in records if record.reader == reader_version()}
        return sum(stamps.get(file.name) == file.stamp for file in files)
