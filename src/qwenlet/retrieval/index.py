"""The index of a folder or a file: keeps it up to date, and finds passages in it."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock, Timeout

from qwenlet.chat.options import Options
from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.files import writing_to
from qwenlet.core.json import Json
from qwenlet.core.report import counted, listed, notice
from qwenlet.documents.folders import FoundFile
from qwenlet.documents.pages import Page
from qwenlet.documents.text import checked_encoding
from qwenlet.media.sources import OWN_MESSAGES
from qwenlet.retrieval.catalog import index_name, index_path
from qwenlet.retrieval.passages import Passage
from qwenlet.retrieval.ranking import PassageScores, score_passages
from qwenlet.retrieval.reading import IndexingOptions, read_file
from qwenlet.retrieval.rebuilding import open_store
from qwenlet.retrieval.sources import Source, without_outward_links
from qwenlet.retrieval.store import FileRecord, IndexStore, is_damage
from qwenlet.retrieval.updating import IndexUpdater
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.ocr import transcribed
from qwenlet.runtime.settings import Settings

MAX_QUERY_CHARACTERS = 100_000

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Hit(Passage):
    """A passage that a search found."""

    file: str  # a path that opens from where the folder was named
    name: str  # the file's, within the folder
    score: float
    copies: tuple[str, ...] = ()  # the other files that have the same passage

    def place(self, short: bool = False) -> str:
        """Where the passage is, on one line. A model is given the `short` form, with no path to the folder."""
        parts = [self.name if short else self.file]
        if self.attachment:
            parts.append(f"attachment {self.attachment}")
        if self.page is not None:
            parts.append(f"page {self.page}")
        headings = self.headings
        if self.sheet:
            parts.append(f"sheet {self.sheet}")
            headings = headings[1:]
        if self.cell:
            parts.append(f"from cell {self.cell}")
        if headings:
            parts.append(f"under {' > '.join(headings)}")
        return " ".join(", ".join(parts).split())

    def as_json(self) -> Json:
        always = {"file": self.file, "page": self.page, "headings": list(self.headings), "text": self.text}
        if_any = {"attachment": self.attachment, "sheet": self.sheet, "cell": self.cell, "copies": list(self.copies)}
        return always | {"score": round(self.score, 3)} | {key: value for key, value in if_any.items() if value}


def checked_query(query: str) -> str:
    if not query.strip():
        raise RequestError("The query is empty. Say what to look for.")
    if len(query) > MAX_QUERY_CHARACTERS:
        raise RequestError(f"The query has over {MAX_QUERY_CHARACTERS:,} characters. Shorten it.")
    return valid_text(query)


class Index:
    """An index, for one thread at a time. If it is `confined`, no link leads out of its folder."""

    def __init__(
        self,
        source: Source,
        embedder: LoadedEmbedder,
        options: IndexingOptions,
        confined: bool,
        path: Path | None = None,
    ) -> None:
        """Without a `path` of its own, it is among the stored indexes."""
        self.source = source
        self.files: dict[str, FoundFile] = {}  # those that are searched, by name
        self._embedder = embedder
        self._fingerprint = embedder.fingerprint()
        self._options = options
        self._confined = confined
        self._path = path or index_path(source.path, embedder.folder)
        self._store: IndexStore
        self._owned = ExitStack()

    def close(self) -> None:
        self._owned.close()

    def refresh(self) -> None:
        """Makes the index or brings it up to date, and says what it newly lacks."""
        self._repairing(self._update)

    def search(self, query: str, count: int, only: Sequence[str] = ()) -> list[Hit]:
        """Returns the best passages, best first, of all files or of those that a pattern in `only` names."""
        return self._repairing(lambda: self._search(query, count, only))

    def evidence(self, query: str) -> PassageScores:
        """Each passage's two scores, before they are combined."""
        query = checked_query(query)
        embeddings = self._embedder.embed([query], "query", truncate=True)
        if embeddings.notice:
            notice("The query is longer than the embedding model takes, so its end counts only by its words.")
        return score_passages(self._store, query, embeddings.vectors[0])

    def hit(self, id_: int, score: float) -> Hit:
        name = self._store.copies(id_)[id_]
        passage = self._store.passage(id_)
        return Hit(**vars(passage), file=self.source.path_of(name), name=valid_text(name), score=score)

    def pages(self, name: str) -> Iterator[Page]:
        """Yields the pages of one of `files` as they were indexed, with their transcripts."""
        record = self._repairing(lambda: self._store.files()).get(name) or FileRecord(0, name)
        options = IndexingOptions(record.encoding)
        return read_file(self._store, self.files[name], record.digest, options, self._store.commit)

    def _repairing(self, work: Callable[[], Result]) -> Result:
        """Does some work. If that meets damage, the index is built again, and the work is done once more."""
        try:
            try:
                return work()
            except sqlite3.Error as error:
                if not is_damage(error):
                    raise
            self._update(is_damaged=True)
            return work()
        except sqlite3.Error as error:
            raise ResourceError(
                f"The index {self._path} failed ({error}). Check the disk's free space and permissions, or delete it "
                f"with: qwenlet rm {index_name(self._path)}"
            ) from error

    def _update(self, is_damaged: bool = False) -> None:
        self.close()
        with writing_to(self._path.parent):
            self._path.parent.chmod(0o700)
        with _only_writer(self._path):
            listing = self.source.listing()
            if not listing.files:
                raise self._no_files(listing.notices)
            store = open_store(self._path, self.source.path, self._fingerprint, is_damaged)
            self._store = self._owned.enter_context(closing(store))
            files = without_outward_links(listing.files) if self._confined else listing.files
            self.files = {file.name: file for file in files}
            known = store.files()
            missing = known.keys() - {file.name for file in listing.files}
            folders = store.folders()
            away = self.source.out_of_reach(missing, folders)
            if IndexUpdater(store, self._embedder, self._options).update(files, known, list(missing - away.keys())):
                known = store.files()
            kept = {name: folders[name] for name in folders.keys() & self.source.folder_identities(away).keys()}
            if (identities := kept | self.source.folder_identities(self.files)) != folders:
                store.save_folders(identities)
            records = [known[name] for name in self.files]
            _report(store, [*listing.notices, *_away_notices(list(away.values())), *_lacks(records)])
            store.commit()
        if not store.num_passages():
            raise self._no_text()

    def _no_text(self) -> RequestError:
        given = self.source.given
        return RequestError(f"{given} holds no text to search. Name a folder of documents, or add --ocr for scans.")

    def _no_files(self, notices: Sequence[str]) -> RequestError:
        for line in notices:
            notice("%s", valid_text(line))
        if not self._path.exists():
            return self._no_text()
        return RequestError(
            f"{self.source.given} holds no documents now. If it is a drive or a share, mount it. Its index is kept, "
            f"with the documents' text. To delete that, run: qwenlet rm {index_name(self._path)}"
        )

    def _search(self, query: str, count: int, only: Sequence[str]) -> list[Hit]:
        names = self.source.matching(self.files, only) if only else self.files.keys()
        self._store.begin_reading()
        try:
            allowed = self._store.passages_of(names)
            if not len(allowed):
                return []
            matches = self.evidence(query)
            scores = matches.scores()
            best = np.argsort(-scores, kind="stable")
            hits: list[Hit] = []
            shown: set[int] = set()
            for place in best[np.isin(matches.ids[best], allowed)]:
                id_ = int(matches.ids[place])
                if id_ in shown:
                    continue
                copies = self._store.copies(id_)
                shown.update(copies)
                others = sorted({name for name in copies.values() if name in names} - {copies[id_]})
                hit = self.hit(id_, float(scores[place]))
                hits.append(replace(hit, copies=tuple(map(self.source.path_of, others))))
                if len(hits) == count:
                    break
            return hits
        finally:
            self._store.commit()


def search(
    path: str | os.PathLike[str],
    query: str,
    top: int = 5,
    *,
    only: str | Sequence[str] = (),
    embedder: str | os.PathLike[str] = DEFAULT_EMBEDDER,
    encoding: str | None = None,
    ocr: bool = False,
    model: str | os.PathLike[str] | None = None,
    image_tokens: int | None = None,
    threads: int | None = None,
) -> list[Hit]:
    """Returns the `top` passages of a folder or a file, best first. Its index is made or updated first.

    `only` names subfolders, or patterns such as "*.pdf". With `ocr`, the `model` reads scans and pictures.
    """
    patterns = checked_search(path, query, top, only)
    settings = Settings.of({"model": model, "threads": threads})
    with open_documents(
        Path(path), settings, embedder=os.fspath(embedder), ocr=ocr, image_tokens=image_tokens, encoding=encoding
    ) as (index, _):
        return index.search(query, top, patterns)


def checked_search(path: str | os.PathLike[str], query: str, top: int, only: str | Sequence[str]) -> list[str]:
    """Checks the arguments of a search from Python, and returns `only` as a list."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise RequestError(f"path must name a folder or a file, not {path!r:.40}.")
    if not isinstance(query, str):
        raise RequestError(f"The query must be a string, not {query!r:.40}.")
    if type(top) is not int or top < 1:
        raise RequestError(f"top must be a whole number from 1, not {top!r:.40}.")
    checked_query(query)
    patterns = [only] if isinstance(only, str | os.PathLike) else only or []
    return [os.fspath(pattern) for pattern in patterns]


@contextmanager
def open_documents(
    given: Path,
    settings: Settings,
    *,
    embedder: str = DEFAULT_EMBEDDER,
    ocr: bool = False,
    image_tokens: int | None = None,
    encoding: str | None = None,
    confined: bool = False,
    loaded_model: LoadedModel | None = None,
) -> Iterator[tuple[Index, Callable[[], LoadedModel]]]:
    """Yields the index, and a function that loads the language model at its first call, as a page for OCR does."""
    # A mistake must not wait for a download.
    Source(given)
    Options.of({"image_tokens": image_tokens})
    if encoding:
        checked_encoding(encoding)
    with ExitStack() as owned:
        model = cache(lambda: loaded_model or owned.enter_context(LoadedModel(settings, OWN_MESSAGES)))

        def transcribe(page: Page) -> Page:
            return next(transcribed(model(), [page], image_tokens))

        loaded = owned.enter_context(LoadedEmbedder(embedder, source=settings.source, threads=settings.threads))
        options = IndexingOptions(encoding, transcribe if ocr else None, image_tokens)
        with open_index(given, loaded, options, confined) as index:
            yield index, model


@contextmanager
def open_index(
    given: Path, embedder: LoadedEmbedder, options: IndexingOptions | None = None, confined: bool = False
) -> Iterator[Index]:
    """Yields the index of a folder or a file, up to date."""
    if embedder.is_reranker:
        raise RequestError(f"{embedder.name} is a reranker, which gives no embeddings. Use {DEFAULT_EMBEDDER}.")
    with closing(Index(Source(given), embedder, options or IndexingOptions(), confined)) as index:
        index.refresh()
        yield index


def _only_writer(path: Path) -> AbstractContextManager[object]:
    """Takes the lock for a `with` block. The system lets go of it when its process dies."""
    lock = FileLock(path.with_suffix(".lock"), mode=0o600)
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        notice("Waiting for another qwenlet that is updating this index.")
        return lock.acquire()


def _report(store: IndexStore, notices: list[str]) -> None:
    """Gives the notices that did not hold at the last update."""
    given = store.given_notices()
    if notices == given:
        return
    repeats = set(given)
    for line in notices:
        if line not in repeats:
            notice("%s", valid_text(line))
    store.save_given_notices(notices)


def _away_notices(folders: Sequence[str]) -> list[str]:
    return [
        f"The subfolder {folder} is empty or cannot be listed, so the index keeps {counted(count, 'file')} from it "
        "unsearched. If it is a drive or a share, mount it. If the files are gone, delete the subfolder."
        for folder, count in sorted(Counter(folders).items())
    ]


def _lacks(records: Sequence[FileRecord]) -> list[str]:
    """Says what the index does not have of its files."""
    lines = [line for record in records for line in record.notices]
    if pictured := [record for record in records if record.num_unread_pictures]:
        pages = counted(sum(record.num_unread_pictures for record in pictured), "page")
        files = listed([record.name for record in pictured], 3)
        lines.append(
            f"Scans or pictures on {pages} are not indexed, in {files}. Add --ocr to have the model read them."
        )
    return lines
