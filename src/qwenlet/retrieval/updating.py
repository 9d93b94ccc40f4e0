"""Brings an index up to date with its files, and splits what has changed into passages."""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice, progress
from qwenlet.documents.folders import FoundFile
from qwenlet.documents.pages import PICTURE_LEFT_OUT, SMALL_PICTURE_LEFT_OUT, Mode, Page, notices_of
from qwenlet.documents.reader import read_pages
from qwenlet.retrieval.ranking import terms_of
from qwenlet.retrieval.store import FileRecord, IndexStore, Passage
from qwenlet.runtime.embedder import LoadedEmbedder

COMMIT_PASSAGES = 128  # embedded and committed together: a kill loses a few seconds
# Pictures that were not read are counted in one notice for the whole index, and a logo is nothing to search for.
NOT_REPEATED = (PICTURE_LEFT_OUT, SMALL_PICTURE_LEFT_OUT)

Transcribe = Callable[[Page], Page]
PASSAGE_TOKENS = 200
PASSAGE_CHARACTERS = 2000  # some tokenizers make one token of any run of spaces, or of any unknown word
OVERLAP_TOKENS = 16  # repeated after a cut within a sentence
WINDOW_CHARACTERS = 40_000  # tokenized at a time, so that a long text takes no more memory

# Best first: before a heading, between paragraphs, between a table's rows, after a sentence, and after a line.
BREAKS = [
    re.compile(pattern) for pattern in (r"\n(?=#{1,6} )", r"\n\s*\n", r"\n(?=\|)", r"[.!?।؟][\"'”)]?\s|[。!?]", r"\n")
]
_SPACE = re.compile(r"\s")
_TABLE = re.compile(r"^(\|.*\n\|[ :|-]+\n)(?:\|.*\n?)*+", re.MULTILINE)

TokenStarts = Callable[[str], list[int]]


class Splitter:
    def __init__(self, token_starts: TokenStarts, room: int) -> None:
        """`room` is the most tokens that the model takes. A third is kept for a table's head and for rounding."""
        self._token_starts = token_starts
        self._size = max(min(PASSAGE_TOKENS, room * 2 // 3), 1)
        self._head_size = min(self._size // 2, room // 4)

    def split(self, text: str) -> Iterator[str]:
        """Yields passages that cover the text. One that begins within a table gets the table's head before it."""
        tables = _TABLE.finditer(text)
        table = next(tables, None)
        for start, end in self._ranges(text):
            while table and table.end() <= start:
                table = next(tables, None)
            passage = text[start:end].strip()
            if table and table.end(1) <= start and len(self._token_starts(table[1])) <= self._head_size:
                yield table[1] + passage
            elif passage:
                yield passage

    def _ranges(self, text: str) -> Iterator[tuple[int, int]]:
        start = 0
        while start < len(text):
            window_end = start + WINDOW_CHARACTERS
            starts = [start + offset for offset in self._token_starts(text[start:window_end])]
            while start < min(len(text), window_end - 2 * PASSAGE_CHARACTERS):
                end, following = self._cut(text, start, starts)
                yield start, end
                start = following

    def _cut(self, text: str, start: int, starts: list[int]) -> tuple[int, int]:
        """Returns where the passage that begins at `start` ends, and where the next one begins."""
        limit = min(len(text), start + PASSAGE_CHARACTERS)
        past = bisect_left(starts, start) + self._size
        if past < len(starts):
            limit = min(limit, max(starts[past], start + 1))
        if limit == len(text):
            return limit, limit
        earliest = start + (limit - start) // 3
        for pattern in BREAKS:
            if ends := [match.end() for match in pattern.finditer(text, earliest, limit)]:
                return ends[-1], ends[-1]
        spaces = [match.end() for match in _SPACE.finditer(text, earliest, limit)]
        end = spaces[-1] if spaces else limit
        overlap = starts[max(bisect_left(starts, end) - OVERLAP_TOKENS, 0)] if starts else end
        if not earliest < overlap < end:
            return end, end
        return end, next((space for space in spaces if space >= overlap), overlap)


@dataclass(frozen=True)
class IndexingOptions:
    """How files are read."""

    encoding: str | None = None
    transcribe: Transcribe | None = None  # OCR
    image_tokens: int | None = None


class _Unreadable(Exception):
    """A file's own fault, which must not stop the others."""


class IndexUpdater:
    """Reads, splits and embeds the files that have changed."""

    def __init__(self, store: IndexStore, embedder: LoadedEmbedder, options: IndexingOptions) -> None:
        self._store = store
        self._embedder = embedder
        self._options = options
        self._splitter = Splitter(embedder.token_starts, embedder.room_for("document"))
        self._unembedded: dict[str, None] = {}  # an ordered set

    def update(self, files: Sequence[FoundFile], known: Mapping[str, FileRecord]) -> bool:
        """Takes the files as they are and as the index knows them, and returns whether anything changed."""
        gone = known.keys() - {file.name for file in files}
        stale = [file for file in files if not self._is_current(known.get(file.name), file.stamp)]
        if not (gone or stale):
            return False
        for name in gone:
            self._store.remove_file(known[name])
        if stale:
            label = f"Indexing {len(stale):,} files" if len(stale) > 1 else f"Indexing {valid_text(stale[0].name)}"
            with progress(label, len(stale), counted=True) as show:
                for done, file in enumerate(stale):
                    for page in self._index(file, known.get(file.name)):
                        show(done, f"Page {page.number:,}." if page.number else "")
        self._store.remove_unused()
        self._commit()
        return True

    def _is_current(self, record: FileRecord | None, stamp: str | None) -> bool:
        if not record or not record.stamp or record.stamp != stamp:
            return False
        if self._options.transcribe and record.num_unread_pictures:
            return False
        return self._options.encoding in (None, record.encoding)

    def _index(self, file: FoundFile, old: FileRecord | None) -> Iterator[Page]:
        """Replaces a file's passages, and yields each page when it is done."""
        digest = _content_digest(file)
        if old and digest and old.digest == digest and self._is_current(old, old.stamp):
            self._store.save_file(replace(old, stamp=file.stamp))
            return
        if old:
            self._store.remove_file(old)
        record = self._store.begin_file(file.name, digest)
        name_terms = terms_of(valid_text(str(PurePosixPath(file.name).with_suffix(""))))
        remarked = []
        failures = []
        num_unread_pictures = 0
        try:
            for place, page in enumerate(self._pages(file)):
                if page.needs_picture:
                    page = self._transcribed(record, place, page)
                    num_unread_pictures += int(page.needs_picture)
                if remarks := [text for text in page.notices if text not in NOT_REPEATED]:
                    remarked.append(replace(page, content=(), notices=remarks))
                self._add_page(record, page, name_terms)
                yield page
        except _Unreadable as error:
            failures.append(f"{valid_text(file.name)} could not be indexed. {error}")
        notices = (*failures, *notices_of(valid_text(file.name), remarked))
        encoding = self._options.encoding
        stamp = file.stamp if digest else None  # a file that could not be opened is tried again
        self._store.save_file(FileRecord(record.id, file.name, stamp, digest, encoding, num_unread_pictures, notices))

    def _pages(self, file: FoundFile) -> Iterator[Page]:
        if not file.size_bytes:
            return
        mode: Mode = "auto" if self._options.transcribe else "text"
        try:
            yield from read_pages(
                Path(file.path), mode=mode, encoding=self._options.encoding, image_tokens=self._options.image_tokens
            )
        except (RequestError, OSError) as error:
            raise _Unreadable(error) from error

    def _transcribed(self, record: FileRecord, place: int, page: Page) -> Page:
        """The page with its pictures read, now or by an earlier run. Without either, it still needs its picture."""
        transcript = self._store.transcript(record.digest, place)
        if transcript is not None:
            return replace(page, content=[transcript], needs_picture=False)
        if not self._options.transcribe:
            return page
        page = self._options.transcribe(page)
        self._store.add_transcript(record.digest, place, valid_text(page.markdown))
        self._commit()
        return replace(page, needs_picture=False)

    def _add_page(self, record: FileRecord, page: Page, name_terms: list[str]) -> None:
        attachment = valid_text(page.attachment) if page.attachment else None
        for text in self._splitter.split(valid_text(page.markdown)):
            passage = Passage(record.name, page.number, attachment, text)
            self._store.add_passage(record, passage, name_terms + terms_of(text))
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


def _content_digest(file: FoundFile) -> str | None:
    """SHA-256, by which stored indexes know their transcripts. None if the file cannot be read: the reader says why."""
    try:
        with Path(file.path).open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:
        return None
