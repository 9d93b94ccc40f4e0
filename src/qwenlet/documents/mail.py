"""Mail: its headers and body are one page, and its attachments follow."""

import email
import email.policy
import io
import mimetypes
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from email.message import EmailMessage
from functools import partial
from typing import BinaryIO

from qwenlet.core.errors import RequestError
from qwenlet.documents.figures import PageBuilder
from qwenlet.documents.html import declared_encoding, declared_text, html_markdown
from qwenlet.documents.office import rtf_markdown
from qwenlet.documents.pages import UNREADABLE, Entry, InnerFile, Page, ReadOptions
from qwenlet.documents.text import read_text
from qwenlet.media.formats import BEFORE_TEXT
from qwenlet.media.sources import printable_name

HEADERS = ("From", "To", "Cc", "Bcc", "Reply-To", "Date", "Subject")
SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")
TRANSFER_ENCODING = "Content-Transfer-Encoding"
ENVELOPE = re.compile(rb"From \S+ .*\d:\d\d")  # the line before each message of an mbox file


def _mailbox_messages(file: BinaryIO) -> Iterator[bytes]:
    """Yields each message as it is reached. Python's `mailbox` would first go through all of the file."""
    file.seek(0)
    lines: list[bytes] = []
    for line in file:
        if line.startswith(b"From ") and lines and ENVELOPE.match(line):
            yield b"".join(lines)
            lines = []
        lines.append(line)
    yield b"".join(lines)


def mail_entries(file: BinaryIO, reading: ReadOptions) -> Iterator[Entry]:
    """Yields what a message holds, or each message of an mbox file, which is read a message at a time."""
    try:
        for raw in _messages(file, reading):
            message = email.message_from_bytes(raw, policy=email.policy.default)
            yield from message_entries(message, reading)
    except RecursionError:
        raise RequestError(f"The parts of {reading.subject} are nested too deeply. Save it as a PDF.") from None


def _messages(file: BinaryIO, reading: ReadOptions) -> Iterable[bytes]:
    head = file.read(8)
    if head.startswith(b"From "):
        return _mailbox_messages(file)
    data = (head + file.read()).lstrip(BEFORE_TEXT)
    if b"\0" in head:  # an editor saved it as UTF-16
        data = read_text(io.BytesIO(data), reading.subject, notify=lambda _: None).encode()
    return _mailbox_messages(io.BytesIO(data)) if data.startswith(b"From ") else [data]


def message_entries(message: EmailMessage, reading: ReadOptions) -> list[Entry]:
    """The page of a message's headers and body, and then its attachments."""
    bodies = []
    others = []
    for part in _leaves(message):
        is_text = part.get_content_type() in ("text/plain", "text/html", "text/rtf")
        if is_text and not part.is_attachment() and not part.get_filename():
            bodies.append(part)
        else:
            others.append(part)
    html = b"".join(_bytes(body) for body in bodies if body.get_content_subtype() == "html")
    related = {}
    attachments = []
    for number, part in enumerate(others, 1):
        address = _address(part)
        if address and address.encode(errors="replace") in html and not part.is_attachment():
            related[address] = _bytes(part)
        else:
            attachments.append(_inner_file(part, number))
    return [partial(_body_page, message, bodies, related, reading), *attachments]


def _leaves(part: EmailMessage) -> Iterator[EmailMessage]:
    """The parts that a mail program shows: of alternatives, the last that it understands."""
    if part.get_content_maintype() != "multipart" or not part.is_multipart():
        if part.get_content_type() not in SIGNATURES:
            yield part
        return
    children: list[EmailMessage] = list(part.iter_parts())  # type: ignore[arg-type]
    if part.get_content_subtype() == "alternative":
        versions = [child for child in children if _is_version_of_body(child)]
        filled = [version for version in versions if version.is_multipart() or _bytes(version).strip()]
        children = filled[-1:] + [child for child in children if not _is_version_of_body(child)]
    for child in children:
        yield from _leaves(child)


def _is_version_of_body(part: EmailMessage) -> bool:
    return part.get_content_maintype() == "multipart" or part.get_content_type() in ("text/plain", "text/html")


def _bytes(part: EmailMessage) -> bytes:
    if part.is_multipart():  # an attached mail, or a delivery report
        return b"\n".join(inner.as_bytes(policy=email.policy.compat32) for inner in part.iter_parts())
    if transfer_encoding := _header(part, TRANSFER_ENCODING):  # with a space after it, it would not be undone
        part.replace_header(TRANSFER_ENCODING, transfer_encoding)
    data = part.get_payload(decode=True)
    return data if isinstance(data, bytes) else b""


def _address(part: EmailMessage) -> str:
    """What the HTML body calls a part that it shows."""
    if content_id := _header(part, "Content-ID"):
        return "cid:" + content_id.strip("<>")
    return _header(part, "Content-Location")


def _header(part: EmailMessage, name: str) -> str:
    """A header's decoded text. The parser for addresses and dates would drop or fail on what it does not understand."""
    values = [value for key, value in part.raw_items() if key.lower() == name.lower()]
    unfolded = " ".join(", ".join(values).split())
    text = str(email.policy.default.header_factory("X-Text", unfolded))
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def _body_page(
    message: EmailMessage, bodies: list[EmailMessage], related: dict[str, bytes], reading: ReadOptions
) -> Page:
    builder = PageBuilder(reading)
    headers = [f"{name}: {value}" for name in HEADERS if (value := _header(message, name))]
    sections = ["\n".join(headers)]
    if "\ufffd" in sections[0]:
        builder.notices.append("A header has bytes of no declared encoding, which become \ufffd.")
    for body in bodies:
        if body.get_content_subtype() == "rtf":
            sections.append(rtf_markdown(_bytes(body), builder))
            continue
        try:
            text = declared_text(_bytes(body), body.get_content_charset(), builder)
        except RequestError as error:
            if not message.get_unixfrom():
                raise
            builder.notices.append(f"The body of a mail is left out. {error}")  # the rest of its mailbox is still read
            text = UNREADABLE
        if body.get_content_subtype() == "html":
            text = html_markdown(text, builder, related)
        sections.append(text.strip())
    if message.get_content_type() in ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime"):
        builder.notices.append("It is encrypted or sealed. Open it in a mail program, and save it as a PDF.")
    page = builder.page("\n\n".join(filter(None, sections)))
    return replace(page, is_plain_text=all(body.get_content_subtype() == "plain" for body in bodies))


def _inner_file(part: EmailMessage, number: int) -> InnerFile:
    kind = part.get_content_type()
    ending = ".eml" if kind == "message/rfc822" else mimetypes.guess_extension(kind) or ""
    name = printable_name(part.get_filename() or "") or f"part-{number}{ending}"
    if ending == ".eml" and not name.lower().endswith(ending):
        name += ending
    is_text = part.get_content_maintype() == "text"
    encoding = declared_encoding(part.get_content_charset(), _bytes(part)) if is_text else None
    return InnerFile(name, partial(_bytes, part), encoding)
