"""Turns Outlook's .msg file (MS-OXMSG) into the mail that it stands for, which is then read like any other."""

import codecs
import datetime
import email.policy
import email.utils
import struct
from contextlib import suppress
from email.message import EmailMessage
from typing import Any, BinaryIO

import olefile
from compressed_rtf import decompress

from qwenlet.core.errors import RequestError
from qwenlet.documents.seen.rtf import encapsulated_html

PROPERTIES = "__properties_version1.0"
ATTACHED_MESSAGE = "__substg1.0_3701000D"
# The bytes before the properties of a file's own message, an attached one, and a recipient or an attachment.
TOP_HEADER_BYTES = 32
ATTACHED_HEADER_BYTES = 24
CHILD_HEADER_BYTES = 8
RECIPIENT_HEADERS = {1: "To", 2: "Cc", 3: "Bcc"}
FILETIME_EPOCH = datetime.datetime(1601, 1, 1, tzinfo=datetime.UTC)
ISO_CODE_PAGES = {28590 + part: f"iso8859-{part}" for part in range(1, 16)}
CODE_PAGES = ISO_CODE_PAGES | {20866: "koi8-r", 50220: "iso2022-jp", 51932: "euc-jp", 51949: "euc-kr", 54936: "gb18030"}

# The ids of properties, from MS-OXPROPS. Where there are several, the first that is present counts.
SUBJECT = 0x0037
TIMES = (0x0039, 0x0E06)  # sent, delivered
SENDER_NAMES = (0x0042, 0x0C1A)
SENDER_ADDRESSES = (0x5D02, 0x0065, 0x5D01, 0x0C1F)
RECIPIENT_KIND = 0x0C15
DISPLAY_NAME = 0x3001
RECIPIENT_ADDRESSES = (0x39FE, 0x3003)
PLAIN_BODY = 0x1000
RTF_BODY = 0x1009
HTML_BODY = 0x1013
INTERNET_CODE_PAGE = 0x3FDE
MESSAGE_CODE_PAGE = 0x3FFD
ATTACHMENT_DATA = 0x3701
ATTACHMENT_NAMES = (0x3707, 0x3704, DISPLAY_NAME)
CONTENT_ID = 0x3712


class _Storage:
    """The properties of a message, a recipient or an attachment."""

    def __init__(self, ole: Any, entry: Any, path: list[str], header_bytes: int, encoding: str = "cp1252") -> None:
        self._ole = ole
        self._path = path
        self._children = {child.name: child for child in entry.kids}
        self.has_properties = PROPERTIES in self._children
        records = (self._stream(PROPERTIES) or b"")[header_bytes:]
        whole = records[: len(records) // 16 * 16]
        self.numbers: dict[int, int] = {
            key: value if kind == 0x40 else value & 0xFFFFFFFF  # only a time fills all eight bytes
            for kind, key, _, value in struct.iter_unpack("<HHIQ", whole)
        }
        self.encoding = self.code_page(MESSAGE_CODE_PAGE) or self.code_page(INTERNET_CODE_PAGE) or encoding

    def _stream(self, name: str) -> bytes | None:
        return bytes(self._ole.openstream([*self._path, name]).read()) if name in self._children else None

    def code_page(self, key: int) -> str | None:
        number = self.numbers.get(key, 0)
        with suppress(LookupError):
            return codecs.lookup(CODE_PAGES.get(number, f"cp{number}")).name
        return None

    def binary(self, key: int) -> bytes | None:
        return self._stream(f"__substg1.0_{key:04X}0102")

    def text(self, *keys: int) -> str:
        for key in keys:
            for kind, encoding in (("001F", "utf-16-le"), ("001E", self.encoding)):
                if data := self._stream(f"__substg1.0_{key:04X}{kind}"):
                    return data.decode(encoding, "replace").rstrip("\0")
        return ""

    def storages(self, prefix: str, header_bytes: int = CHILD_HEADER_BYTES) -> list["_Storage"]:
        names = sorted(name for name in self._children if name.startswith(prefix))
        return [
            _Storage(self._ole, self._children[name], [*self._path, name], header_bytes, self.encoding)
            for name in names
        ]


def is_outlook_message(file: BinaryIO) -> bool:
    """Whether a compound file holds a mail, and no Office document."""
    with suppress(Exception):  # olefile raises all kinds for a damaged file, which the reader of Office files explains
        return bool(olefile.OleFileIO(file).exists(PROPERTIES))
    return False


def outlook_message(file: BinaryIO, name: str) -> EmailMessage:
    """The mail in a .msg file."""
    try:
        ole = olefile.OleFileIO(file)
        return _message(_Storage(ole, ole.root, [], TOP_HEADER_BYTES))
    except MemoryError:
        raise
    except Exception as error:
        raise RequestError(f"{name} cannot be read as Outlook's mail: {error!s:.200}. Save it again.") from error


def _message(storage: _Storage) -> EmailMessage:
    message = EmailMessage(email.policy.default)
    for header, value in _headers(storage).items():
        if value:  # as plain text, since the parser for addresses would drop a name that has none
            message.set_raw(header, _encoded_word(value))
    _set_body(message, storage)
    for attachment in storage.storages("__attach_version1.0_"):
        _attach(message, attachment)
    return message


def _encoded_word(text: str) -> str:
    return "=?utf-8?q?" + "".join(f"={byte:02X}" for byte in _line(text).encode()) + "?="


def _line(text: str) -> str:
    return " ".join(text.split())


def _headers(storage: _Storage) -> dict[str, str]:
    headers = {"From": _person(storage, SENDER_NAMES, SENDER_ADDRESSES), "Subject": storage.text(SUBJECT)}
    recipients = storage.storages("__recip_version1.0_")
    for kind, header in RECIPIENT_HEADERS.items():
        chosen = [person for person in recipients if person.numbers.get(RECIPIENT_KIND, 1) & 0xF == kind]
        headers[header] = ", ".join(_person(person, (DISPLAY_NAME,), RECIPIENT_ADDRESSES) for person in chosen)
    if ticks := next(filter(None, map(storage.numbers.get, TIMES)), None):
        with suppress(OverflowError):
            headers["Date"] = email.utils.format_datetime(FILETIME_EPOCH + datetime.timedelta(seconds=ticks // 10**7))
    return headers


def _person(storage: _Storage, names: tuple[int, ...], addresses: tuple[int, ...]) -> str:
    name = storage.text(*names)
    address = next((text for text in map(storage.text, addresses) if "@" in text), "")  # not Exchange's own kind
    return f"{name} <{address}>" if name and address and name != address else name or address


def _set_body(message: EmailMessage, storage: _Storage) -> None:
    """Takes the richest body, since the plain one has lost its tables and shows what was hidden."""
    if html := storage.binary(HTML_BODY):
        charset = storage.code_page(INTERNET_CODE_PAGE)
        message.set_content(html.rstrip(b"\0"), "text", "html", params={"charset": charset} if charset else None)
        return
    if html_text := storage.text(HTML_BODY):
        message.set_content(html_text, "html")
        return
    compressed = storage.binary(RTF_BODY)
    rtf = decompress(compressed) if compressed else b""
    plain = storage.text(PLAIN_BODY)
    if b"\\fromhtml" in rtf[:256]:
        message.set_content(encapsulated_html(rtf), "html")
    elif rtf and not (plain and b"\\fromtext" in rtf[:256]):
        message.set_content(rtf, "text", "rtf")
    else:
        message.set_content(plain)


def _attach(message: EmailMessage, attachment: _Storage) -> None:
    name = _line(attachment.text(*ATTACHMENT_NAMES)) or None
    data = attachment.binary(ATTACHMENT_DATA)
    inner = attachment.storages(ATTACHED_MESSAGE, ATTACHED_HEADER_BYTES)
    if inner and inner[0].has_properties:  # an embedded object of another program has no properties
        message.add_attachment(_message(inner[0]), filename=name)
        return
    content_id = _line(attachment.text(CONTENT_ID))
    message.add_attachment(
        data or b"",
        "application",
        "octet-stream",
        filename=name,
        disposition="inline" if content_id else "attachment",
        cid=f"<{content_id}>" if content_id else None,
    )
