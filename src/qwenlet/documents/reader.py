"""Reads a file of any format, page by page."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from typing import BinaryIO, get_args

from qwenlet.core.errors import RequestError
from qwenlet.documents.pages import Document, LazyPage, Mode, Page, ReadOptions, split_pages, unpaged
from qwenlet.documents.text import checked_encoding, read_text
from qwenlet.media.decoders import MAX_MEMORY_BYTES, decoded
from qwenlet.media.formats import MARKDOWN_ENDINGS, format_of, head_of
from qwenlet.media.sizing import default_image_pixels
from qwenlet.media.sources import OWN_MESSAGES, Attachment, file_name, opened

Source = str | os.PathLike[str] | bytes
CONTAINER_FORMATS = ("mail", "office")  # archives and Outlook's mail start as Office files do


def read_document(
    source: Source,
    pages: str | int | None = None,
    mode: Mode = "auto",
    *,
    encoding: str | None = None,
    name: str | None = None,
    image_tokens: int | None = None,
) -> Document:
    """Returns what the model is given for a file: `markdown`, `pictures`, and `notices` of what was left out.

    `source` is a path, a URL or bytes, which `name` may name. `pages` are ranges such as "1-3,7". In the `mode` "auto",
    a page is also pictured if it shows something that its text does not carry.
    """
    attachment = _attachment(source, pages, name)
    read = read_pages(
        attachment.source, attachment.pages, mode, encoding=encoding, name=name, image_tokens=image_tokens
    )
    return Document(file_name(attachment), list(read))


def read_pages(
    source: Source,
    pages: str | int | None = None,
    mode: Mode = "auto",
    *,
    encoding: str | None = None,
    name: str | None = None,
    image_tokens: int | None = None,
) -> Generator[Page, None, None]:
    """Yields the pages of `read_document` as they are read, so that a file of any length takes little memory."""
    if mode not in get_args(Mode):
        raise RequestError(f"The mode must be auto, text, pictures or both, not {mode!r:.40}.")
    if encoding:
        checked_encoding(encoding)
    attachment = _attachment(source, pages, name)
    reading = ReadOptions(file_name(attachment), attachment.pages, mode, encoding, default_image_pixels(image_tokens))
    with opened(attachment, OWN_MESSAGES) as file:
        yield from pages_of(file.content, reading)


def count_pages(source: Source) -> int | None:
    """How many pages or slides a file has, without reading them; None if it has no fixed pages."""
    attachment = Attachment("file", source)
    reading = ReadOptions(file_name(attachment), mode="text")
    with opened(attachment, OWN_MESSAGES) as file:
        if format_of(head_of(file.content), reading.name) not in ("pdf", "tiff", "office"):
            return None
        (count,) = decoded(partial(_count, reading), file.content, reading.subject)
    return count


def _count(reading: ReadOptions, file: BinaryIO, num_skipped: int) -> Iterator[int | None]:
    if num_skipped:
        return
    if _holds_files(file, reading):
        yield None
    else:
        pages = list(open_pages(file, reading))
        yield len(pages) if len(pages) > 1 or pages[0]().number else None


def attachment_names(source: Source) -> list[str]:
    """The values of `ReadOptions.attachment` that together give all of a mail or an archive, without reading them.

    A mail's list starts with "", for its own body. Any other kind of file has none.
    """
    attachment = Attachment("file", source)
    reading = ReadOptions(file_name(attachment), mode="text")
    with opened(attachment, OWN_MESSAGES) as file:
        if format_of(head_of(file.content), reading.name) not in CONTAINER_FORMATS:
            return []
        (names,) = decoded(partial(_names, reading), file.content, reading.subject)
    return names


def _names(reading: ReadOptions, file: BinaryIO, num_skipped: int) -> Iterator[list[str]]:
    from qwenlet.documents.containers import inner_names

    if not num_skipped:
        yield inner_names(file, reading) if _holds_files(file, reading) else []


def _holds_files(file: BinaryIO, reading: ReadOptions) -> bool:
    if format_of(head_of(file), reading.name) not in CONTAINER_FORMATS:
        return False
    from qwenlet.documents.containers import is_container

    return is_container(file, reading.name)


def _attachment(source: Source, pages: str | int | None, name: str | None) -> Attachment:
    if pages is None and isinstance(source, str) and not source.startswith("data:"):
        source, pages = split_pages(source)
    return Attachment("file", source, None if pages is None else str(pages), name)


def pages_of(
    file: BinaryIO,
    reading: ReadOptions,
    only: Sequence[int] | None = None,
    max_bytes: Callable[[], int] = lambda: MAX_MEMORY_BYTES,
) -> Generator[Page, None, None]:
    """Yields the pages of an open file, or `only` those at some places among them. All but text is read by a child."""
    if format_of(head_of(file), reading.name) == "text":
        yield from _read(reading, only, file, 0)
    else:
        yield from decoded(partial(_read, reading, only), file, reading.subject, max_bytes)


def _read(reading: ReadOptions, only: Sequence[int] | None, file: BinaryIO, num_skipped: int) -> Iterator[Page]:
    pages = open_pages(file, reading)
    if only is not None:
        wanted = set(only)
        pages = (page for index, page in enumerate(pages) if index in wanted)
    for page in itertools.islice(pages, num_skipped, None):
        yield page()


def open_pages(file: BinaryIO, reading: ReadOptions) -> Iterable[LazyPage]:
    """Opens a file of any format. The libraries for each are imported only when they are needed."""
    if _holds_files(file, reading):
        from qwenlet.documents.containers import open_container

        return open_container(file, reading, _open_document)
    return _open_document(file, reading)


def _open_document(file: BinaryIO, reading: ReadOptions) -> Iterable[LazyPage]:
    match format_of(head_of(file), reading.name):
        case "pdf":
            from qwenlet.documents.pdf import open_pdf

            return open_pdf(file, reading)
        case "tiff" | "image":
            from qwenlet.documents.figures import open_scan

            return open_scan(file, reading)
        case "office":
            from qwenlet.documents.office import open_office

            return open_office(file, reading)
        case "html":
            from qwenlet.documents.html import read_html

            return unpaged([partial(read_html, file.read(), reading)], reading)
        case "video":
            raise RequestError(f"{reading.subject} is video or sound, and no document. Give a video with --video.")
        case _:
            return unpaged([partial(text_page, file, reading)], reading)


def text_page(file: BinaryIO, reading: ReadOptions) -> Page:
    """A plain text file, as it is."""
    notices: list[str] = []
    text = read_text(file, reading.subject, reading.encoding, notices.append)
    is_markdown = PurePath(reading.name or "").suffix.lower() in ("", *MARKDOWN_ENDINGS)
    notices = ["It" + notice.removeprefix(reading.subject) for notice in notices]
    return Page([text], notices=notices, is_plain_text=not is_markdown)
