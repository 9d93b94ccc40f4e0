"""Searches attached files. Their indexes are no user's to keep, so none is put among the stored ones."""

import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.core.lru_cache import LruCache
from qwenlet.retrieval.asking import AskedQuestion, find_sources
from qwenlet.retrieval.index import Hit, Index
from qwenlet.retrieval.reading import IndexingOptions
from qwenlet.retrieval.sources import Source
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.server.documents.folder import holding
from qwenlet.server.documents.models import SearchModels
from qwenlet.server.web_chat.uploads import KEPT_BYTES, UploadedFile

MOST_INDEXES = 32
NAME_CHARACTERS = 50  # from the end, which tells the format


class TemporaryIndex(Index):
    """The index of one file. Once it is made, both are deleted from the disk, and it is read through its open handle.

    Windows deletes no open file, so there the index stays until this is collected.
    """

    def __init__(self, name: str, data: bytes, embedder: LoadedEmbedder) -> None:
        self.turn = threading.Lock()
        self._name = name
        folder = Path(tempfile.mkdtemp(prefix="qwenlet-"))
        try:
            file = folder / "file" / (re.sub(r"[^\w.-]", "_", name[-NAME_CHARACTERS:]).strip(".") or "file")
            file.parent.mkdir()
            file.write_bytes(data)
            super().__init__(Source(file), embedder, IndexingOptions(), confined=False, path=folder / "index.sqlite")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            weakref.finalize(self, self._owned.close)
            self.refresh()
            self.notices = self._store.given_notices()
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _no_text(self) -> RequestError:
        return RequestError(f"{self._name:.200} has no text to search. Attach fewer of its pages, or leave it out.")


class AttachedFiles:
    """Keeps the indexes of the files that were searched last. Safe from any thread."""

    def __init__(self, models: SearchModels) -> None:
        self._models = models
        self._indexes = LruCache[tuple[str, str], TemporaryIndex](KEPT_BYTES, MOST_INDEXES)

    def index(self, file: UploadedFile, data: bytes) -> TemporaryIndex:
        key = file.digest, file.name
        index = self._indexes.get(key)
        if not index:
            index = TemporaryIndex(valid_text(file.name), data, self._models.embedder())
            self._indexes.put(key, index, len(data))
        return index


def find_in_files(
    indexes: Sequence[tuple[UploadedFile, TemporaryIndex]], question: str, earlier: Sequence[AskedQuestion], count: int
) -> list[Hit]:
    """Returns the best passages of some files. The `file` of each is its file's digest."""
    hits: list[Hit] = []
    for file, index in indexes:
        with holding(index.turn):
            found = find_sources(index, question, earlier, count)
        hits += [replace(hit, file=file.digest, name=valid_text(file.name), copies=()) for hit in found]
    if len(indexes) > 1:
        hits.sort(key=lambda hit: -hit.score)
    return hits[:count]
