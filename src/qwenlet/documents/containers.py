"""Files that hold other files: mail and ZIP archives. Each inner file is read as a file of its own, under its name."""

import io
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from qwenlet.core.errors import RequestError
from qwenlet.documents.archive import UnpackingBudget, archive_entries, is_plain_archive
from qwenlet.documents.mail import mail_entries, message_entries
from qwenlet.documents.outlook import is_outlook_message, outlook_message
from qwenlet.documents.pages import UNREADABLE, Entry, InnerFile, LazyPage, Page, ReadOptions, unpaged
from qwenlet.media.formats import OLE, ZIP, format_of, head_of, media_type

MAX_DEPTH = 16
WITHIN = " > "  # between the name of an inner file and that of one within it

OpenPages = Callable[[BinaryIO, ReadOptions], Iterable[LazyPage]]


@dataclass(frozen=True)
class _Part:
    """A mail's body, or an inner file that holds no others."""

    name: str  # "" for the body of the outermost mail
    pages: Callable[[OpenPages], Iterable[LazyPage]]


def is_container(file: BinaryIO, name: str | None) -> bool:
    """Whether a file is mail, or an archive that is no Office file."""
    head = head_of(file)
    if media_type(head) == ZIP:
        return is_plain_archive(file)
    if media_type(head) == OLE:
        return is_outlook_message(file)
    return format_of(head, name) == "mail"


def open_container(file: BinaryIO, reading: ReadOptions, open_document: OpenPages) -> Iterator[LazyPage]:
    """Yields the pages of all that a container holds, or of `reading.attachment`."""
    parts = _parts(file, reading, "", UnpackingBudget())
    return unpaged((page for part in parts for page in _pages(part, open_document)), reading)


def inner_names(file: BinaryIO, reading: ReadOptions) -> list[str]:
    """The names of a container's parts, in order and each once."""
    return list(dict.fromkeys(part.name for part in _parts(file, reading, "", UnpackingBudget())))


def _entries(file: BinaryIO, reading: ReadOptions, budget: UnpackingBudget) -> Iterable[Entry]:
    if reading.depth > MAX_DEPTH:
        raise RequestError(
            f"{reading.subject} lies within over {MAX_DEPTH} mails or archives. Save it as a file of its own."
        )
    kind = media_type(head_of(file))
    if kind == ZIP:
        return archive_entries(file, reading.subject, budget)
    if kind == OLE:
        return message_entries(outlook_message(file, reading.subject), reading)
    return mail_entries(file, reading)


def _parts(file: BinaryIO, reading: ReadOptions, own_name: str, budget: UnpackingBudget) -> Iterator[_Part]:
    wanted = reading.attachment
    names = _DistinctNames()
    for entry in _entries(file, reading, budget):
        if not isinstance(entry, InnerFile):
            if wanted in (None, own_name):
                yield _Part(own_name, partial(_body, entry))
            continue
        name = WITHIN.join(filter(None, [own_name, names.take(entry.name)]))
        if wanted is None or wanted == name or wanted.startswith(name + WITHIN):
            yield from _inner_parts(entry, name, reading, budget)
            if wanted:
                return
    if wanted and wanted != own_name:
        raise RequestError(f"{reading.subject} holds no file {wanted!r:.200}. Check the name.")


def _inner_parts(entry: InnerFile, name: str, outer: ReadOptions, budget: UnpackingBudget) -> Iterator[_Part]:
    encoding = outer.encoding or entry.encoding
    reading = replace(outer, name=posixpath.basename(entry.name), pages=None, encoding=encoding, depth=outer.depth + 1)
    try:
        file = io.BytesIO(entry.read())
        if not head_of(file):
            raise RequestError("It is empty, or is only a link or another program's object.")
        if reading.mode == "pictures" and format_of(head_of(file), reading.name) != "pdf":
            reading = replace(reading, mode="auto")
        if is_container(file, reading.name):
            yield from _parts(file, reading, name, budget)
        else:
            yield _Part(name, lambda open_document: open_document(file, replace(reading, attachment=None)))
    except RequestError as error:
        yield _Part(name, partial(_body, partial(_left_out, error)))


class _DistinctNames:
    """Numbers the names that recur within a container: invoice.pdf, invoice (2).pdf."""

    def __init__(self) -> None:
        self._uses = Counter[str]()

    def take(self, given: str) -> str:
        given = given.replace(">", "›")
        stem, ending = posixpath.splitext(given)
        name = given
        while self._uses[name]:
            self._uses[given] += 1
            name = f"{stem} ({self._uses[given]}){ending}"
        self._uses[name] += 1
        return name


def _body(page: LazyPage, _: OpenPages) -> list[LazyPage]:
    return [page]


def _left_out(error: RequestError) -> Page:
    return Page([UNREADABLE], notices=[f"It is left out. {error}"])


def _pages(part: _Part, open_document: OpenPages) -> Iterable[LazyPage]:
    """An inner file that cannot be read becomes a notice, so that the others are still given."""
    if not part.name:
        return part.pages(open_document)

    def named(lazy: LazyPage) -> Page:
        try:
            page = lazy()
        except RequestError as error:
            page = _left_out(error)
        return replace(page, attachment=WITHIN.join(filter(None, [part.name, page.attachment])))

    try:
        return [partial(named, page) for page in part.pages(open_document)]
    except RequestError as error:
        return [partial(named, partial(_left_out, error))]
