"""The embedder and the reranker with which documents are searched."""

import threading
from contextlib import ExitStack
from functools import cache

from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER
from qwenlet.retrieval.asking import open_reranker
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.library import ModelKind, ModelLibrary
from qwenlet.runtime.settings import Settings


class SearchModels:
    """Each is the first of its kind that the server was given, or else the default. It loads at its first use."""

    def __init__(self, library: ModelLibrary, settings: Settings) -> None:
        self._paths = {named.kind: str(named.path) for named in reversed(library.named)}
        self._settings = settings
        self._owned = ExitStack()
        self._loading = threading.Lock()
        self._embedder = cache(self._load_embedder)
        self._reranker = cache(self._load_reranker)

    def close(self) -> None:
        self._owned.close()

    def embedder(self) -> LoadedEmbedder:
        with self._loading:
            return self._embedder()

    def reranker(self) -> LoadedEmbedder | None:
        with self._loading:
            return self._reranker()

    def _load_embedder(self) -> LoadedEmbedder:
        name = self._paths.get(ModelKind.EMBEDDER, DEFAULT_EMBEDDER)
        embedder = LoadedEmbedder(name, source=self._settings.source, threads=self._settings.threads)
        return self._owned.enter_context(embedder)

    def _load_reranker(self) -> LoadedEmbedder | None:
        return self._owned.enter_context(open_reranker(self._paths.get(ModelKind.RERANKER), self._settings))
