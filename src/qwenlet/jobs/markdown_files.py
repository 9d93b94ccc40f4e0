"""Writes a document as a Markdown file with its pictures. A transcription goes on where a killed run stopped."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from qwenlet.core.writer import OutputFiles, fitting_name, replacing
from qwenlet.documents.pages import Figure, Page, page_in_prompt
from qwenlet.jobs.journal import Journal, journal_path, open_journal

STATE_RUN = "transcription"
PAGES_RUN = "pages"
PICTURE = re.compile(r"(?P<stem>.*)\.picture-\d+\.png", re.DOTALL)
SHORTENED = re.compile(r"~[0-9a-f]{8}$")  # by `fitting_name`


def write_markdown(target: Path, name: str | None, pages: Iterable[Page]) -> None:
    """Writes a file with its pictures beside it, linked from their places."""
    num_pictures = 0
    previous = None
    with (
        OutputFiles(target).writing() as new_file,
        new_file(target.name).open("w", encoding="utf-8", errors="replace") as file,
    ):
        for page in pages:
            for part in page_in_prompt(page, previous, name):
                if isinstance(part, Figure):
                    num_pictures += 1
                    picture = fitting_name(target.stem, f".picture-{num_pictures}.png")
                    part.image().save(new_file(picture), "PNG")
                    part = f"![]({quote(picture, errors='replace')})"
                file.write(part)
            previous = page
        file.write("\n")


def is_markdown_output(path: Path) -> bool:
    """Whether `qwenlet read` wrote a file: it has its digests, or is named as an output of a file beside it."""
    picture = PICTURE.fullmatch(path.name)
    if not (picture or path.suffix == ".md"):
        return False
    stem = picture["stem"] if picture else path.stem
    is_beside_source = "." in stem[1:] and path.with_name(stem).is_file()
    return is_beside_source or bool(SHORTENED.search(stem) or OutputFiles(path.with_name(f"{stem}.md")).written)


def progress_path(target: Path) -> Path:
    """Returns the hidden journal of a transcription."""
    return journal_path(target.with_name(f".{target.name}"))


@dataclass(frozen=True)
class TranscriptionState:
    """Which transcription a journal's pages belong to."""

    identity: str  # differs whenever the pages would
    is_written: bool = False


class Transcription:
    """The pages of one file that a journal has."""

    def __init__(self, journal: Journal, identity: str) -> None:
        """What was saved for another `identity`, such as an older version of the file, is not used."""
        self._journal = journal
        self._identity = identity
        state = journal.get(STATE_RUN, "", TranscriptionState)
        self.is_written = state == TranscriptionState(identity, is_written=True)
        self.pages: list[Page] = []
        is_begun = state == TranscriptionState(identity)
        while is_begun and (page := journal.get(PAGES_RUN, str(len(self.pages)), dict[str, Any])):
            self.pages.append(Page(**page))

    def saving(self, pages: Iterable[Page]) -> Iterator[Page]:
        """Yields the pages that were saved before, and then these, each once it is saved."""
        if not self.pages:
            self.reset(is_written=False)
        yield from self.pages
        for index, page in enumerate(pages, len(self.pages)):
            self._journal.put(PAGES_RUN, str(index), page)
            yield page

    def reset(self, is_written: bool) -> None:
        """Forgets the pages, as when the output holds them."""
        with self._journal.transaction():
            self._journal.forget(PAGES_RUN)
            self._journal.put(STATE_RUN, "", TranscriptionState(self._identity, is_written))


def convert_progress(path: Path, identity: str, pages: Iterable[Page], is_written: bool) -> None:
    """Replaces a progress file by a journal with these pages."""
    path.chmod(0o600)
    with replacing(path) as temporary, open_journal(temporary) as journal:
        transcription = Transcription(journal, identity)
        list(transcription.saving(pages))
        if is_written:
            transcription.reset(is_written=True)
