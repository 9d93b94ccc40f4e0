"""Reads a file's pages for an index, with what OCR has read in their pictures, now or on an earlier run."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

import xxhash
from rapidfuzz import fuzz, process

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.documents import pages as pages_module
from qwenlet.documents.folders import FoundFile
from qwenlet.documents.pages import HIDDEN_TEXT, Mode, Page, ReadOptions
from qwenlet.documents.reader import pages_of
from qwenlet.media.sizing import default_image_pixels
from qwenlet.media.sources import printable_name
from qwenlet.retrieval.store import WITH_OWN_TEXT, IndexStore, TranscriptKey

SAME_PARAGRAPH = 80  # of 100: how alike two readers' texts for one paragraph are

Transcribe = Callable[[Page], Page]


@dataclass(frozen=True)
class IndexingOptions:
    """How files are read."""

    encoding: str | None = None
    transcribe: Transcribe | None = None  # OCR
    image_tokens: int | None = None


class UnreadableError(RequestError):
    """A file's own fault, which must not stop the others."""

    @property
    def may_pass(self) -> bool:
        """Whether the same file may be readable later. A decoder also crashes when memory is short."""
        return isinstance(self.__cause__, OSError) or "crashed its decoder" in str(self)


@cache
def reader_version() -> str:
    """A hash of the code that turns a file into passages and terms, so that no change to it can go unnoticed."""
    own = [Path(__file__).with_name(f"{name}.py") for name in ("outline", "passages", "ranking", "reading")]
    sources = [*sorted(Path(pages_module.__file__).parent.rglob("*.py")), *own]
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sources))


def content_digest(file: FoundFile) -> str | None:
    """SHA-256, by which stored indexes know their transcripts. None if the file cannot be read: the reader says why."""
    try:
        with Path(file.path).open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError:
        return None


def read_file(
    store: IndexStore, file: FoundFile, digest: str | None, options: IndexingOptions, commit: Callable[[], None]
) -> Iterator[Page]:
    """Yields a file's pages. One with no transcript still needs its picture. `commit` follows each new transcript."""
    transcripts = store.transcripts(digest)
    seen = Counter[tuple[str, int]]()
    for page in _pages(file, options, "auto" if options.transcribe or transcripts else "text"):
        if page.needs_picture:
            place = (valid_text(page.attachment or ""), page.number or 1)
            key = TranscriptKey(*place, seen[place])
            seen[place] += 1
            if key not in transcripts and options.transcribe:
                read = options.transcribe(page)
                new_parts = [part for part in read.content if isinstance(part, str) and part not in page.content]
                transcripts[key] = [valid_text(part) for part in new_parts]
                store.add_transcript(digest, key, transcripts[key])
                commit()
                page = replace(page, notices=read.notices)
            if key in transcripts:
                page = _with_transcript(page, transcripts[key])
        yield page


def _pages(file: FoundFile, options: IndexingOptions, mode: Mode) -> Iterator[Page]:
    if not file.size_bytes:
        return
    pixels = default_image_pixels(options.image_tokens) if options.transcribe else None
    places = not file.name.lower().endswith(".pdf")  # a sheet's cells are wanted, and a page's boxes are not
    reading = ReadOptions(printable_name(file.name), mode=mode, encoding=options.encoding, pixels=pixels, places=places)
    try:
        with Path(file.path).open("rb") as content:
            yield from pages_of(content, reading)
    except RequestError as error:
        raise UnreadableError(error) from error
    except OSError as error:
        raise UnreadableError(f"It cannot be read: {error.strerror}.") from error


def _with_transcript(page: Page, texts: Sequence[str]) -> Page:
    """Puts each text in its picture's place. The page's own text is always that of today's reader."""
    if texts and texts[0] == WITH_OWN_TEXT:
        texts = _pictures_texts(page, texts[1])
    own = set(page.markdown.split("\n\n"))
    remaining = ["\n\n".join(part for part in text.split("\n\n") if part not in own) for text in texts]
    content = []
    for part in page.content:
        if not isinstance(part, str):
            content += remaining[:1]
            del remaining[:1]
        elif not part.startswith(HIDDEN_TEXT):
            content.append(part)
    return replace(page, content=[*content, *remaining], needs_picture=False)


def _pictures_texts(page: Page, transcribed: str) -> list[str]:
    """Takes from a page that an earlier reader gave what stands in the place of each picture.

    The rest is that reader's text for the page, which may have hidden words, or 105 for 10^5.
    """
    today: list[str | None] = []
    for part in page.content:
        if not isinstance(part, str):
            today.append(None)
        elif not part.startswith(HIDDEN_TEXT):
            today += part.split("\n\n")
    earlier = transcribed.split("\n\n")
    texts = []
    for _, start, end, earlier_start, earlier_end in SequenceMatcher(None, today, earlier, False).get_opcodes():
        num_pictures = today[start:end].count(None)
        if not num_pictures:
            continue
        paragraphs = earlier[earlier_start:earlier_end]
        for own in filter(None, today[start:end]):
            if same := process.extractOne(own, paragraphs, scorer=fuzz.ratio, score_cutoff=SAME_PARAGRAPH):
                del paragraphs[same[2]]
        if not paragraphs:  # the readers disagree on where the picture is, and its text must not be lost
            return [transcribed]
        texts += ["\n\n".join(paragraphs), *[""] * (num_pictures - 1)]
    return texts or [transcribed]
