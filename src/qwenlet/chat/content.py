"""Decodes one open attachment to the text and the pictures of a prompt, within what is left for its request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from qwenlet.chat.size import PromptSize
from qwenlet.checkpoint.vision import NoVisionTower
from qwenlet.core.errors import DownloadError, RequestError
from qwenlet.core.semaphore import FairSemaphore
from qwenlet.core.vision import Picture
from qwenlet.documents.pages import Document, Page, ReadOptions
from qwenlet.documents.reader import pages_of
from qwenlet.media.decoders import MAX_MEMORY_BYTES, decoded, too_large
from qwenlet.media.formats import HEAD_BYTES, format_of
from qwenlet.media.sizing import TOKEN_PIXELS, PictureLimits, fitted_tokens
from qwenlet.media.sources import OpenFile

MAX_PAGES = 2000
MAX_HELD_BYTES = 320_000_000  # of a request's pictures, which leaves room for a decoder
OWN_VIDEO_BYTES = 2_000_000_000  # for the decoder of the user's own video, which may be of 8K
MOST_BYTES_PER_PIXEL = 32  # while an image is decoded. One that could pass the limit goes to a child.

Part = str | Picture


@dataclass(frozen=True)
class AttachmentContent:
    """What an attachment puts in the prompt."""

    parts: Sequence[Part]
    notices: Sequence[str] = ()  # what was left out or guessed

    @property
    def size_bytes(self) -> int:
        return sum(len(part) if isinstance(part, str) else part.pixels.nbytes for part in self.parts)


@dataclass
class AttachmentBudget(PromptSize):
    """The size of a request's prompt so far, and the memory that its pictures hold."""

    is_own: bool = False  # the machine's user wrote it, so its pictures may take any memory
    picture_bytes: int = 0

    def add_parts(self, parts: Sequence[object]) -> None:
        """Counts the text and the pictures among some parts."""
        for part in parts:
            if isinstance(part, str):
                self.add_text(part)
            elif isinstance(part, Picture):
                self.picture_bytes += part.pixels.nbytes
                self.add_tokens(part.num_tokens)

    def require_memory(self, name: str) -> None:
        if not self.is_own and self.picture_bytes > MAX_HELD_BYTES:
            raise too_large(name)

    def decoder_bytes(self) -> int:
        """The memory that is left for a decoder."""
        return MAX_MEMORY_BYTES if self.is_own else MAX_MEMORY_BYTES - self.picture_bytes


@dataclass(frozen=True)
class FileDecoder:
    """Decodes one attachment. `budget` is its own copy of the request's."""

    file: OpenFile
    reading: ReadOptions
    limits: Callable[[], PictureLimits]  # opens the vision tower, so it is called only for a picture
    budget: AttachmentBudget
    image_turns: FairSemaphore

    def content(self, kind: str) -> AttachmentContent:
        """Decodes the file as what it is. Ollama's API calls everything an image, and OpenAI's calls a video a file."""
        head = self.file.content.read(HEAD_BYTES)
        self.file.content.seek(0)
        found = format_of(head, self.reading.name)
        if found == "video" or (kind == "video" and found not in ("pdf", "tiff") and head[4:8] != b"ftyp"):
            return self._whole(self._video())
        if found == "image" and kind == "file" and self.reading.mode == "text":
            return self._document()
        if found == "image" or (kind == "image" and found not in ("pdf", "tiff")):
            return self._whole(self._image())
        if found == "text":
            replace(self.budget).add(self.file.size_bytes // 4)  # the least that it is as UTF-8, in any encoding
        if found == "tiff" and kind == "image":  # the mode is for documents
            return replace(self, reading=replace(self.reading, mode="auto"))._document()
        return self._document()

    def _whole(self, content: AttachmentContent) -> AttachmentContent:
        """Says so if some pages were asked of an image or a video."""
        if self.reading.pages in (None, "", "1"):
            return content
        return replace(content, notices=[*content.notices, f"{self.file.subject}: It has no pages, so all is given."])

    def _video(self) -> AttachmentContent:
        decode = partial(_video_pairs, self.file.subject, self.limits())
        max_bytes = (lambda: OWN_VIDEO_BYTES) if self.budget.is_own else self.budget.decoder_bytes
        pairs = []
        for pair in decoded(decode, self.file.content, self.file.subject, max_bytes):
            self.budget.add_parts([pair])
            self.budget.require_memory(self.file.subject)
            pairs.append(pair)
        return AttachmentContent(pairs)

    def _image(self) -> AttachmentContent:
        from qwenlet.media.images import image_errors, open_image, read_image

        limits = self.limits()
        name = self.file.subject
        with image_errors(name):
            image = open_image(self.file.content)
            is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
        notices = (
            [f"{name}: Only the first frame of the animation is given. Give it as a video."] if is_animated else []
        )
        most_bytes = image.width * image.height * MOST_BYTES_PER_PIXEL
        if most_bytes <= self.budget.decoder_bytes() and image.format != "HEIF":
            with self.image_turns:
                return AttachmentContent([read_image(self.file.content, name, limits)], notices)
        decode = partial(_large_image, name, limits)
        return AttachmentContent(list(decoded(decode, self.file.content, name, self.budget.decoder_bytes)), notices)

    def _document(self) -> AttachmentContent:
        """Reads the text and measures the figures first, so that nothing is drawn of a file that cannot fit."""
        pages: list[Page] = []
        pixels = None
        blindness = None
        planned_bytes = self.budget.picture_bytes
        for page in pages_of(self.file.content, self.reading, max_bytes=self.budget.decoder_bytes):
            pages.append(page)
            if len(pages) > MAX_PAGES:
                raise RequestError(f"Over {MAX_PAGES:,} pages of {self.file.subject} are asked for. Give a page range.")
            self.budget.add_parts(page.content)
            if page.figures and not (pixels or blindness):
                try:
                    pixels = self.limits().image_pixels
                except (NoVisionTower, DownloadError) as error:
                    blindness = error
            if page.figures and pixels:
                num_tokens = sum(fitted_tokens(figure.width, figure.height, pixels) for figure in page.figures)
                planned_bytes += 3 * TOKEN_PIXELS * num_tokens
                self.budget.add_tokens(num_tokens)
                self.budget.require_within(self.budget.context)
        if blindness:
            return self._without_pictures(pages, blindness)
        replace(self.budget, picture_bytes=planned_bytes).require_memory(self.file.subject)
        return _content(Document(self.reading.name, self._reread(pages, replace(self.reading, pixels=pixels))))

    def _reread(self, pages: list[Page], reading: ReadOptions) -> list[Page]:
        """Reads the pages that have figures again, in another way."""
        pictured = [index for index, page in enumerate(pages) if page.figures]
        if not pictured:
            return pages
        pages = list(pages)
        again = pages_of(self.file.content, reading, pictured, self.budget.decoder_bytes)
        for index, page in zip(pictured, again, strict=True):
            pages[index] = page
            self.budget.picture_bytes += sum(each.pixels.nbytes for each in page.figures if each.pixels is not None)
        return pages

    def _without_pictures(self, pages: list[Page], blindness: Exception) -> AttachmentContent:
        pages = self._reread(pages, replace(self.reading, mode="text"))
        if not any(page.markdown.strip() for page in pages):
            raise RequestError(f"{self.file.subject} has no text, only pictures. {blindness}") from blindness
        content = _content(Document(self.reading.name, pages))
        return replace(content, notices=[*content.notices, str(blindness)])


def _content(document: Document) -> AttachmentContent:
    parts: list[Part] = []
    for part in document.content():
        if isinstance(part, str):
            parts.append(part)
        elif part.pixels is not None:
            parts.append(Picture(part.pixels[None]))
    return AttachmentContent(parts, document.notices)


def _video_pairs(name: str, limits: PictureLimits, file: BinaryIO, num_skipped: int) -> Iterator[Picture]:
    from qwenlet.media.video import video_pairs

    return video_pairs(name, limits, file, num_skipped)


def _large_image(name: str, limits: PictureLimits, file: BinaryIO, num_skipped: int) -> Iterator[Picture]:
    from qwenlet.media.images import read_image

    if not num_skipped:
        yield read_image(file, name, limits)
