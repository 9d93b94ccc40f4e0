"""Writes documents as Markdown files. A transcription is saved page by page, and goes on where a killed run stopped."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from qwenlet.core.errors import RequestError
from qwenlet.core.files import writing_to
from qwenlet.core.writer import replacing, write_text
from qwenlet.documents import ENDINGS, IMAGE_ENDINGS, Page
from qwenlet.documents.pages import Figure, page_in_prompt

PROGRESS_VERSION = 1
OTHER_FOLDER = "choose another place with -o"


@dataclass(frozen=True)
class Source:
    """A file to read."""

    path: str  # or a URL
    pages: str | None
    output_name: Path  # within the output folder


def files_in(folder: Path, output: Path | None) -> tuple[list[Path], list[Path]]:
    """Returns a folder's readable files at any depth, and the others. Hidden files and earlier output are neither."""
    output = output.resolve() if output else None
    found = []
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder):
        folders[:] = sorted(name for name in folders if _is_shown(name) and Path(parent, name).resolve() != output)
        beside_its_source = set(names) if output == folder.resolve() else set()
        for name in sorted(filter(_is_shown, names)):
            if not _is_output_of(name, beside_its_source):
                found.append(Path(parent, name))
        found += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]  # not followed
    is_readable = {path: path.suffix.lower() in ENDINGS | IMAGE_ENDINGS and not path.is_dir() for path in found}
    return [path for path in found if is_readable[path]], [path for path in found if not is_readable[path]]


def _refuse_folder(error: OSError) -> None:
    raise RequestError(f"Cannot list {error.filename}: {error.strerror}. Check its permissions.") from error


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "~$"))  # ~$ marks Office's lock files


def _is_output_of(name: str, sources: set[str]) -> bool:
    if name.endswith(".md"):
        return name.removesuffix(".md") in sources
    return name.rpartition(".picture-")[0] in sources


def write_markdown(target: Path, name: str | None, pages: Iterable[Page]) -> None:
    """Writes a file whole or not at all. Its pictures are saved beside it, and linked from their places."""
    num_pictures = 0
    previous = None
    with (
        writing_to(target.parent, OTHER_FOLDER),
        replacing(target) as temporary,
        temporary.open("w", encoding="utf-8", errors="replace") as file,
    ):
        for page in pages:
            for part in page_in_prompt(page, previous, name):
                if isinstance(part, Figure):
                    num_pictures += 1
                    file.write(_saved(part, target.with_name(f"{target.stem}.picture-{num_pictures}.png")))
                else:
                    file.write(part)
            previous = page
        file.write("\n")


def _saved(figure: Figure, path: Path) -> str:
    with replacing(path) as temporary:
        figure.image().save(temporary, "PNG")
    return f"![]({quote(path.name, errors='replace')})"


class Progress:
    """The transcribed pages of one file, in JSON Lines beside its output.

    The first line identifies the work. Each further line is a page, and the last says that the output is written.
    """

    def __init__(self, target: Path, identity: str) -> None:
        """What was saved for another `identity`, such as an older version of the file, is not used."""
        self._path = target.with_name(f".{target.name}.progress")
        self._target = target
        self._header = json.dumps({"version": PROGRESS_VERSION, "identity": identity})
        self.pages: list[Page] = []
        self.is_done = False
        self._load()

    def _load(self) -> None:
        if not self._path.is_file():
            return
        header, *lines = self._path.read_text(encoding="utf-8", errors="replace").split("\n")
        if header != self._header:
            return
        for line in lines:
            try:
                record = json.loads(line)
                if record == "done":
                    self.is_done = self._target.is_file()
                    return
                self.pages.append(Page(**record))
            except (ValueError, TypeError):  # a line that a kill cut short
                return

    def saving(self, pages: Iterable[Page]) -> Iterator[Page]:
        """Yields the pages that were saved before, and then these, each once it is saved."""
        with writing_to(self._path.parent, OTHER_FOLDER):
            write_text(self._path, "".join(f"{line}\n" for line in [self._header, *map(_line, self.pages)]))
        yield from self.pages
        with self._path.open("a", encoding="utf-8") as file:
            for page in pages:
                print(_line(page), file=file, flush=True)
                yield page

    def finish(self) -> None:
        """Records that the output is written, and forgets the pages, which it holds."""
        write_text(self._path, f'{self._header}\n"done"\n')


def _line(page: Page) -> str:
    return json.dumps(asdict(page))
