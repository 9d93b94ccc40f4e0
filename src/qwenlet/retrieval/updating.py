"""Brings an index up to date with its files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.report import notice, progress
from qwenlet.documents.folders import FoundFile
from qwenlet.documents.pages import PICTURE_LEFT_OUT, SMALL_PICTURE_LEFT_OUT, Page, notices_of
from qwenlet.retrieval.passages import Splitter
from qwenlet.retrieval.ranking import terms_of
from qwenlet.retrieval.reading import IndexingOptions, UnreadableError, content_digest, read_file, reader_version
from qwenlet.retrieval.store import FileRecord, IndexStore
from qwenlet.runtime.embedder import LoadedEmbedder

COMMIT_PASSAGES = 128  # embedded and committed together: a kill loses a few seconds
# Pictures that were not read are counted in one notice for the whole index, and a logo is nothing to search for.
NOT_REPEATED = (PICTURE_LEFT_OUT, SMALL_PICTURE_LEFT_OUT)


class IndexUpdater:
    """Reads, splits and embeds the files that have changed."""

    def __init__(self, store: IndexStore, embedder: LoadedEmbedder, options: IndexingOptions) -> None:
        self._store = store
        self._embedder = embedder
        self._options = options
        self._room = embedder.room_for("document")
        self._unembedded: dict[str, None] = {}  # an ordered set

    def update(self, files: Sequence[FoundFile], known: Mapping[str, FileRecord], deleted: Sequence[str]) -> bool:
        """Takes the files as they are and as the index knows them, and returns whether anything changed."""
        stale = [file for file in files if not self._is_current(known.get(file.name), file.stamp)]
        if not (deleted or stale or self._store.needs_purge()):
            return False
        for name in deleted:
            self._store.remove_file(known[name])
        if stale:
            label = f"Indexing {len(stale):,} files" if len(stale) > 1 else f"Indexing {valid_text(stale[0].name)}"
            with progress(label, len(stale), counted=True) as show:
                for done, file in enumerate(stale):
                    for page in self._index(file, known.get(file.name)):
                        show(done, f"Page {page.number:,}." if page.number else "")
        self._store.purge()
        self._commit()
        return True

    def _is_current(self, record: FileRecord | None, stamp: str | None) -> bool:
        if not record or not record.stamp or record.stamp != stamp or record.reader != reader_version():
            return False
        if self._options.transcribe and record.num_unread_pictures:
            return False
        return self._options.encoding in (None, record.encoding)

    def _index(self, file: FoundFile, old: FileRecord | None) -> Iterator[Page]:
        """Replaces a file's passages, and yields each page when it is done."""
        digest = content_digest(file)
        options = self._options
        if old:
            if old.digest == digest and self._is_current(old, old.stamp):
                self._store.save_file(replace(old, stamp=file.stamp))
                return
            digest = digest or old.digest  # a file that is locked for now keeps its transcripts
            if old.digest == digest:
                options = replace(options, encoding=options.encoding or old.encoding)
            self._store.remove_file(old)
        record = self._store.begin_file(file.name, digest, options.encoding)
        name = valid_text(file.name)
        name_terms = terms_of(str(PurePosixPath(name).with_suffix("")))
        splitter = Splitter(self._embedder.token_starts, self._room, name)
        stamp: str | None = file.stamp
        remarked = []
        failures = []
        num_unread_pictures = 0
        try:
            for page in read_file(self._store, file, digest, options, self._commit):
                num_unread_pictures += int(page.needs_picture)
                if remarks := [text for text in page.notices if text not in NOT_REPEATED]:
                    remarked.append(replace(page, content=(), anchors=(), notices=remarks))
                for passage, embedded in splitter.split(page):
                    self._store.add_passage(record, passage, embedded, name_terms + terms_of(passage.with_headings))
                    self._embed(embedded)
                yield page
        except UnreadableError as error:
            failures.append(f"{name} could not be indexed. {error}")
            if error.may_pass:
                stamp = None
        notices = (*failures, *notices_of(name, remarked))
        self._store.save_file(
            replace(
                record, stamp=stamp, reader=reader_version(), num_unread_pictures=num_unread_pictures, notices=notices
            )
        )

    def _embed(self, text: str) -> None:
        if not self._store.has_vector(text):
            self._unembedded[text] = None
        if len(self._unembedded) >= COMMIT_PASSAGES:
            self._commit()

    def _commit(self) -> None:
        texts = list(self._unembedded)
        embeddings = self._embedder.embed(texts, "document", truncate=True)
        if embeddings.notice:
            notice("A passage was too long for the embedding model, so its end is found only by its words.")
        self._store.add_vectors(texts, embeddings.vectors)
        self._store.commit()
        self._unembedded.clear()
