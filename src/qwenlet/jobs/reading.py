"""The job behind `qwenlet read`: each file is read, perhaps transcribed, counted, and printed or written."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Self

from propcache import cached_property

from qwenlet.chat.options import Options
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.checkpoint.vision import NoVisionTower
from qwenlet.core.errors import RequestError
from qwenlet.core.report import ShowProgress, counted, notice, printable, progress
from qwenlet.core.writer import OutputFiles, fitting_name
from qwenlet.documents.folders import list_folder
from qwenlet.documents.pages import Figure, Page, ReadOptions, notices_of, page_in_prompt, split_pages
from qwenlet.documents.reader import pages_of
from qwenlet.hub.catalog import find_local
from qwenlet.hub.locate import locate, open_checkpoint, open_vision
from qwenlet.jobs.journal import open_journal
from qwenlet.jobs.keys import key_of
from qwenlet.jobs.markdown_files import (
    Transcription,
    convert_progress,
    is_markdown_output,
    progress_path,
    write_markdown,
)
from qwenlet.jobs.migrations import version_1_ocr
from qwenlet.media.formats import ENDINGS, IMAGE_ENDINGS, TEXT_ENDINGS
from qwenlet.media.sizing import PictureLimits, default_image_pixels, fitted, fitted_tokens
from qwenlet.media.sources import OWN_MESSAGES, Attachment, OpenFile, file_name, opened
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.ocr import transcribed
from qwenlet.runtime.settings import Settings

BYTES_PER_TOKEN = 4  # for an estimate, when no model is here
PICTURE_FRAME_TOKENS = 2  # <|vision_start|> and <|vision_end|>
COUNTED_CHARACTERS = 1 << 20  # at a time, since tokenizing takes many times a text's size


@dataclass(frozen=True)
class FileToRead:
    """A document, and where its Markdown goes."""

    path: str  # or a URL
    pages: str | None
    target: Path | None  # None is stdout


def files_to_read(given: Sequence[str], output: Path | None) -> list[FileToRead]:
    """Returns the documents that some files, folders and URLs name. Raises if `output` cannot take them."""
    sources = [source for item in given for source in _named_by(item, output, several=len(given) > 1)]
    if not output:
        return sources
    if len(given) == 1 and not Path(given[0]).is_dir() and output.suffix and not output.is_dir():
        if output.suffix.lower() in (ENDINGS | IMAGE_ENDINGS) - TEXT_ENDINGS:
            raise RequestError(f"{output} would hold Markdown under another format's ending. Give -o a .md file.")
        sources = [replace(sources[0], target=output)]
    elif output.is_file() or (output.suffix == ".md" and not output.is_dir()):
        raise RequestError(f"{output} is one file, and each document needs its own. Give -o a folder.")
    taken = {Path(source.path).expanduser().resolve() for source in sources}
    for target in filter(None, (source.target for source in sources)):
        if target.resolve() in taken:
            raise RequestError(
                f"{target} would overwrite a file that is read, or another's Markdown. Choose another place with -o, "
                "or read files of the same name separately."
            )
        taken.add(target.resolve())
    return sources


def _named_by(given: str, output: Path | None, several: bool) -> list[FileToRead]:
    def target(*parts: str) -> Path | None:
        return output and output.joinpath(*parts[:-1], fitting_name(parts[-1], ".md"))

    def is_output(path: Path) -> bool:
        return is_markdown_output(path) or (path.is_dir() and path.resolve() == (output and output.resolve()))

    name, pages = split_pages(given)
    folder = Path(name).expanduser()
    if "://" not in name and not folder.exists():
        raise RequestError(f"There is no file or folder {name}. Check the path.")
    if not folder.is_dir():
        shown = file_name(Attachment("file", name)) or "document"
        return [FileToRead(name, pages, target(f"{shown}.{pages}" if pages and several else shown))]
    if pages:
        raise RequestError(f"{name} is a folder, which has no pages. Leave out #{pages}.")
    listing = list_folder(folder, ENDINGS | IMAGE_ENDINGS, is_output if output else None)
    for text in listing.notices:
        notice(text)
    if not listing.files:
        raise RequestError(f"There are no documents in {name}. Name a folder with PDF, Office, image or text files.")
    top = folder.resolve().name if several else ""
    return [FileToRead(file.path, None, target(top, *file.name.split("/"))) for file in listing.files]


@dataclass
class _Count:
    """What one file has given so far."""

    pages: list[Page] = field(default_factory=list)  # without their content
    num_pictures: int = 0
    num_tokens: int = 0
    has_text: bool = False


class ReadJob:
    """Reads files as one model would be given them. Its weights are loaded only for the first page that needs OCR."""

    def __init__(self, settings: Settings, options: Options, ocr: bool, needs_model: bool) -> None:
        """Unless it `needs_model`, the model is not downloaded, and without it the tokens are estimated."""
        self._settings = settings
        self._options = options
        self._ocr = ocr
        self._closing = ExitStack()
        self._path: Path | None = None
        self._checkpoint: Checkpoint | None = None
        if needs_model:
            self._path = locate(settings.model, settings.quant, settings.source)
        elif local := find_local(settings.model, settings.source):
            self._path = local.path
        if self._path:
            self._checkpoint = open_checkpoint(self._path)
        self._blindness: NoVisionTower | None = None
        self._pixels = self._picture_bounds(ask_tower=needs_model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def _picture_bounds(self, ask_tower: bool) -> tuple[int, int]:
        image_tokens = self._options.image_tokens
        if ask_tower and self._path and self._checkpoint:
            try:
                tower = open_vision(self._path, self._settings.mmproj, self._checkpoint.config.hidden_size)
                return PictureLimits.of(tower, image_tokens, None, None).image_pixels
            except NoVisionTower as error:
                if self._ocr:
                    raise
                self._blindness = error
        return default_image_pixels(image_tokens)

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self._checkpoint.load_tokenizer() if self._checkpoint else None

    @cached_property
    def _model(self) -> LoadedModel:
        return self._closing.enter_context(LoadedModel(self._settings, OWN_MESSAGES))

    def run(self, sources: Sequence[FileToRead]) -> None:
        """Reads every file. One that fails is reported, and the rest go on."""
        is_long = self._ocr or len(sources) > 1
        shown = progress("Reading", len(sources), counted=True) if sources[0].target and is_long else nullcontext(None)
        num_failed = 0
        with shown as show:
            for index, source in enumerate(sources):
                try:
                    self._read(source, index, show)
                except RequestError as error:
                    if len(sources) == 1:
                        raise
                    notice(f"Left out {source.path}: {error}")
                    num_failed += 1
        if num_failed:
            raise RequestError(f"{num_failed:,} of {len(sources):,} files were left out. See the reasons above.")

    def _read(self, source: FileToRead, index: int, show: ShowProgress | None) -> None:
        attachment = Attachment("file", source.path, source.pages)
        name = file_name(attachment)
        mode = "text" if self._blindness else self._options.document_mode
        drawn = self._pixels if source.target or self._ocr else None
        reading = ReadOptions(name, source.pages, mode, self._options.encoding, drawn)
        count = _Count()
        counting = partial(self._counting, name=name, count=count, index=index, show=show)
        with opened(attachment, OWN_MESSAGES) as file:
            pages = pages_of(file.content, reading)
            if not source.target:
                self._print(name, counting(self._transcribed(pages) if self._ocr else pages), after_another=index > 0)
            elif not self._ocr:
                write_markdown(source.target, name, counting(pages))
                progress_path(source.target).unlink(missing_ok=True)  # it no longer holds a transcription
            else:
                identity = self._identity(progress_path(source.target), file, reading)
                with open_journal(progress_path(source.target)) as journal:
                    saved = Transcription(journal, identity)
                    if saved.is_written and source.target.is_file():
                        notice(f"{name}: done before.")
                        return
                    OutputFiles(source.target).require_free([source.target.name])
                    if saved.pages:
                        notice(f"{name}: resuming after {counted(len(saved.pages), 'page')}.")
                    transcribed_pages = saved.saving(self._transcribed(islice(pages, len(saved.pages), None)))
                    write_markdown(source.target, name, list(counting(transcribed_pages)))
                    saved.reset(is_written=True)
        self._report(name, count)

    def _identity(self, progress_file: Path, file: OpenFile, reading: ReadOptions) -> str:
        """Returns a hash that differs whenever the transcription would, and upgrades a progress file of version 1."""
        settings = self._settings
        model = (self._path, settings.quant, settings.adapter, settings.mmproj)
        max_tokens = self._options.max_tokens
        how = [reading.name, reading.pages, reading.mode, reading.encoding, reading.pixels]
        identity = key_of([file.identity, how, model, max_tokens])
        if stored := version_1_ocr(progress_file, file.identity, reading, model, max_tokens):
            convert_progress(progress_file, identity, *stored)
        return identity

    def _transcribed(self, pages: Iterable[Page]) -> Iterator[Page]:
        remaining = iter(pages)
        for page in remaining:
            if not page.figures:
                yield page
                continue
            rest = chain([page], remaining)
            yield from transcribed(self._model, rest, self._options.image_tokens, self._options.max_tokens)

    def _counting(
        self, pages: Iterable[Page], name: str | None, count: _Count, index: int, show: ShowProgress | None
    ) -> Iterator[Page]:
        previous = None
        for page in pages:
            parts = page_in_prompt(page, previous, name)
            count.num_tokens += self._text_tokens("".join(part for part in parts if isinstance(part, str)))
            for figure in page.figures:
                count.num_tokens += fitted_tokens(figure.width, figure.height, self._pixels) + PICTURE_FRAME_TOKENS
            count.num_pictures += len(page.figures)
            count.has_text = count.has_text or bool(page.markdown.strip())
            previous = replace(page, content=[])
            count.pages.append(previous)
            if show:
                show(index, f"{name}, page {len(count.pages)}")
            yield page
        if self._blindness and not count.has_text and any(page.needs_picture for page in count.pages):
            raise RequestError(f"{name} has no text, only pictures. {self._blindness}")

    def _text_tokens(self, text: str) -> int:
        tokenizer = self._tokenizer
        if not tokenizer:
            return round(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)
        pieces = (text[start : start + COUNTED_CHARACTERS] for start in range(0, len(text), COUNTED_CHARACTERS))
        return sum(len(tokenizer.encode(tokenizer.quote(piece))) for piece in pieces)

    def _print(self, name: str | None, pages: Iterable[Page], after_another: bool) -> None:
        previous = None
        for page in pages:
            parts = page_in_prompt(page, previous, name)
            text = "".join(part if isinstance(part, str) else self._placeholder(part) for part in parts)
            if after_another and not previous:
                text = f"\n{text}"
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
            previous = page
        print(flush=True)

    def _placeholder(self, figure: Figure) -> str:
        width, height = fitted(figure.width, figure.height, self._pixels)
        return f"<picture of {width} x {height} pixels>"

    def _report(self, name: str | None, count: _Count) -> None:
        for text in notices_of(name, count.pages):
            notice(text)
        if self._blindness and any(page.needs_picture for page in count.pages):
            notice(str(self._blindness))
        facts = []
        if num_pages := sum(1 for page in count.pages if page.number):
            facts.append(counted(num_pages, "page"))
        if count.num_pictures:
            facts.append(counted(count.num_pictures, "picture"))
        tokens = counted(count.num_tokens, "token")
        facts.append(tokens if self._tokenizer else f"about {tokens} (-m names a model that counts them exactly)")
        notice(f"{name}: {', '.join(facts)}.")
