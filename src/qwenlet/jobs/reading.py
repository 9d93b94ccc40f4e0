"""The work of `qwenlet read`: each file is read, perhaps transcribed, counted, and printed or written."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Self

from qwenlet.chat.options import Options
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.checkpoint.vision import NoVisionTower, open_vision
from qwenlet.core.errors import RequestError
from qwenlet.core.report import ShowProgress, notice, printable, progress
from qwenlet.documents import Page, notices_of
from qwenlet.documents.pages import Figure, ReadOptions, page_in_prompt
from qwenlet.documents.reader import pages_of
from qwenlet.hub.catalog import find_local
from qwenlet.hub.locate import locate, open_checkpoint
from qwenlet.jobs.markdown_files import Progress, Source, write_markdown
from qwenlet.media.sizing import PictureLimits, default_image_pixels, fitted, fitted_tokens
from qwenlet.media.sources import OWN_MESSAGES, Attachment, OpenFile, file_name, opened
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.ocr import transcribed
from qwenlet.runtime.settings import Settings

BYTES_PER_TOKEN = 4  # for an estimate, when no model is here
PICTURE_FRAME_TOKENS = 2  # <|vision_start|> and <|vision_end|>
COUNTED_CHARACTERS = 1 << 20  # at a time, since tokenizing takes many times a text's size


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

    def run(self, sources: Sequence[Source], targets: Sequence[Path | None]) -> None:
        """Reads every file. One that fails is reported, and the rest go on."""
        is_long = self._ocr or len(sources) > 1
        shown = progress("ReadOptions", len(sources), counted=True) if targets[0] and is_long else nullcontext(None)
        num_failed = 0
        with shown as show:
            for index, (source, target) in enumerate(zip(sources, targets)):
                try:
                    self._read(source, target, index, show)
                except RequestError as error:
                    if len(sources) == 1:
                        raise
                    notice(f"Left out {source.path}: {error}")
                    num_failed += 1
        if num_failed:
            raise RequestError(f"{num_failed:,} of {len(sources):,} files could not be read. See the reasons above.")

    def _read(self, source: Source, target: Path | None, index: int, show: ShowProgress | None) -> None:
        attachment = Attachment("file", source.path, source.pages)
        name = file_name(attachment)
        mode = "text" if self._blindness else self._options.document_mode
        drawn = self._pixels if target or self._ocr else None
        reading = ReadOptions(name, source.pages, mode, self._options.encoding, drawn)
        count = _Count()
        with opened(attachment, OWN_MESSAGES) as file:
            pages: Iterable[Page] = pages_of(file.content, reading)
            saved = Progress(target, self._identity(file, reading)) if target and self._ocr else None
            if saved and saved.is_done:
                notice(f"{name}: done before.")
                return
            if saved:
                if saved.pages:
                    notice(f"{name}: resuming after {_counted(len(saved.pages), 'page')}.")
                pages = saved.saving(self._transcribed(islice(pages, len(saved.pages), None)))
            elif self._ocr:
                pages = self._transcribed(pages)
            pages = self._counting(pages, name, count, index, show)
            if saved:
                pages = list(pages)  # so that a kill leaves no half-written file
            if target:
                write_markdown(target, name, pages)
            else:
                self._print(name, pages, after_another=index > 0)
            if saved:
                saved.finish()
        self._report(name, count)

    def _identity(self, file: OpenFile, reading: ReadOptions) -> str:
        """Differs whenever the transcription would."""
        settings = self._settings
        model = (self._path, settings.quant, settings.adapter, settings.mmproj)
        return hashlib.sha256(repr((file.identity, reading, model, self._options.max_tokens)).encode()).hexdigest()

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
            facts.append(_counted(num_pages, "page"))
        if count.num_pictures:
            facts.append(_counted(count.num_pictures, "picture"))
        tokens = _counted(count.num_tokens, "token")
        facts.append(tokens if self._tokenizer else f"about {tokens} (-m names a model that counts them exactly)")
        notice(f"{name}: {', '.join(facts)}.")


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
