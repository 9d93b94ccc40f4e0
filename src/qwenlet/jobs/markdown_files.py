"""Writes a document as a Markdown file with its pictures. A transcription goes on where a killed run stopped."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from qwenlet.core.files import writing_to
from qwenlet.core.writer import (
    OTHER_OUTPUT,
    file_digest,
    fitting_name,
    replacing,
    temporary_beside,
)
from qwenlet.documents.pages import Figure, Page, page_in_prompt
from qwenlet.jobs.journal import Journal, journal_path, open_journal
from qwenlet.jobs.outputs import OutputFiles

PAGES_RUN = "pages"
TRANSCRIPTION_RUN = "transcription"
PICTURE = re.compile(r"(?P<stem>.*)\.picture-\d+\.png", re.DOTALL)
SHORTENED = re.compile(r"~[0-9a-f]{8}$")  # by `fitting_name`


@dataclass(frozen=True)
class Transcription:
    """Which transcription a journal's pages belong to."""

    identity: str  # differs whenever the pages would
    is_written: bool = False


@dataclass(frozen=True)
class TranscribedPage:
    """A `Page` that is all text, as a journal keeps it."""

    content: list[str]
    number: int | None = None
    notices: list[str] = field(default_factory=list)
    needs_picture: bool = False
    attachment: str | None = None


def progress_path(target: Path) -> Path:
    """Returns the hidden journal of a Markdown file."""
    return journal_path(target.with_name(f".{target.name}"))


def is_markdown_output(path: Path) -> bool:
    """Whether `qwenlet read` wrote a file: it has a journal, or is named as an output of a file beside it."""
    picture = PICTURE.fullmatch(path.name)
    if picture and SHORTENED.search(picture["stem"]):
        return True
    if not (picture or path.suffix == ".md"):
        return False
    stem = picture["stem"] if picture else path.stem
    return progress_path(path.with_name(f"{stem}.md")).exists() or ("." in stem[1:] and path.with_name(stem).is_file())


class MarkdownFile:
    """One output of `qwenlet read`, with its journal."""

    def __init__(self, target: Path, journal: Journal) -> None:
        self._target = target
        self._journal = journal
        self._files = OutputFiles(journal)

    def is_transcribed(self, identity: str) -> bool:
        """Whether this transcription has been written."""
        return self._transcription() == Transcription(identity, is_written=True) and self._target.is_file()

    def saved_pages(self, identity: str) -> list[Page]:
        """Begins a transcription or goes on with it, if it could be written. Returns the pages that it has so far."""
        self._files.require_replaceable(self._target)
        if self._transcription() != Transcription(identity):
            self.set_transcription(Transcription(identity))
        pages: list[Page] = []
        while saved := self._journal.get(PAGES_RUN, str(len(pages)), TranscribedPage):
            pages.append(Page(**vars(saved)))
        return pages

    def save_page(self, index: int, page: Page) -> None:
        """Keeps a transcribed page."""
        content = [part for part in page.content if isinstance(part, str)]
        saved = TranscribedPage(content, page.number, list(page.notices), page.needs_picture, page.attachment)
        self._journal.put(PAGES_RUN, str(index), saved)

    def set_transcription(self, transcription: Transcription) -> None:
        """Says what the file holds or is to hold, and forgets the saved pages."""
        with self._journal.transaction():
            self._journal.forget(PAGES_RUN)
            self._journal.put(TRANSCRIPTION_RUN, "", transcription)

    def write(self, name: str | None, pages: Iterable[Page], identity: str = "") -> None:
        """Writes the Markdown and its pictures, or none of them, and removes the pictures that it no longer has."""
        with writing_to(self._target.parent, OTHER_OUTPUT), temporary_beside(self._target) as draft:
            drafts = {self._target.with_name(path.name): path for path in [*_draft(draft, name, pages), draft]}
            digests = {path: file_digest(draft) for path, draft in drafts.items()}
            same = [path for path in drafts if path.is_file() and file_digest(path) == digests[path]]
            for path in drafts.keys() - same:
                self._files.require_replaceable(path)
            for path in drafts:
                if path in same:
                    self._files.record(path, digests[path])
                else:
                    with self._files.writing(path) as temporary:
                        drafts[path].replace(temporary)
            for path in map(self._target.with_name, self._files.names()):
                if PICTURE.fullmatch(path.name) and path not in drafts and self._files.is_unchanged(path):
                    path.unlink()
        self.set_transcription(Transcription(identity, is_written=True))

    def _transcription(self) -> Transcription | None:
        return self._journal.get(TRANSCRIPTION_RUN, "", Transcription)


@contextmanager
def open_markdown(target: Path) -> Iterator[MarkdownFile]:
    """Opens an output's journal. One that is new is removed again if it comes to hold nothing."""
    path = progress_path(target)
    is_empty = False
    try:
        with open_journal(path) as journal:
            try:
                yield MarkdownFile(target, journal)
            finally:
                is_empty = journal.is_empty()
    finally:
        if is_empty:
            path.unlink()


def convert_progress(target: Path, transcription: Transcription, pages: Iterable[Page]) -> None:
    """Replaces an output's progress file by a journal with these pages."""
    path = progress_path(target)
    with writing_to(path.parent, OTHER_OUTPUT):
        path.chmod(0o600)
        with replacing(path) as temporary, open_journal(temporary) as journal:
            file = MarkdownFile(target, journal)
            file.set_transcription(transcription)
            for index, page in enumerate(pages):
                file.save_page(index, page)


def _draft(path: Path, name: str | None, pages: Iterable[Page]) -> list[Path]:
    """Writes the Markdown, and returns the pictures that it links to, which are saved beside it."""
    pictures: list[Path] = []
    previous = None
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for page in pages:
            for part in page_in_prompt(page, previous, name):
                if isinstance(part, Figure):
                    pictures.append(path.with_name(fitting_name(path.stem, f".picture-{len(pictures) + 1}.png")))
                    part.image().save(pictures[-1], "PNG")
                    part = f"![]({quote(pictures[-1].name, errors='replace')})"
                file.write(part)
            previous = page
        file.write("\n")
    return pictures
