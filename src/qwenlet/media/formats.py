"""Tells what kind a file is, from its first bytes and its name."""

import re
from pathlib import PurePath
from typing import BinaryIO, Literal

Format = Literal["pdf", "tiff", "office", "html", "mail", "text", "image", "video"]

HEAD_BYTES = 1024


def _endings(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


OFFICE_ENDINGS = _endings("doc docx docm dotx ppt pptx pptm ppsx xls xlsx xlsm xlsb odt ods odp rtf epub")
HTML_ENDINGS = _endings("html htm xhtml")
MAIL_ENDINGS = _endings("eml mbox mht mhtml")
MARKDOWN_ENDINGS = _endings("md markdown mdx qmd rmd")
TEXT_ENDINGS = _endings("txt text md markdown rst adoc org tex csv tsv json jsonl xml yaml yml toml log srt vtt")
ENDINGS = _endings("pdf tif tiff msg zip") | OFFICE_ENDINGS | HTML_ENDINGS | MAIL_ENDINGS | TEXT_ENDINGS
IMAGE_ENDINGS = _endings("jpg jpeg png webp gif bmp avif heic heif hif")

PDF = "application/pdf"
ZIP = "application/zip"
GZIP = "application/gzip"
OLE = "application/x-ole-storage"  # Office files before 2007, newer ones with a password, and Outlook's mail
PARQUET = "application/vnd.apache.parquet"
HEIF = "image/heif"
BEFORE_TEXT = b"\xef\xbb\xbf \t\r\n"  # what an editor may put before a file's first character

# How a file starts, its media type, and the format that it is read as. The first match counts.
SIGNATURES: list[tuple[bytes, str, Format | None]] = [
    (rb"[%s]*%%PDF-" % BEFORE_TEXT, PDF, "pdf"),
    (rb"II[*+]\0|MM\0[*+]", "image/tiff", "tiff"),
    (rb"\xff\xd8\xff", "image/jpeg", "image"),
    (rb"\x89PNG", "image/png", "image"),
    (rb"GIF8[79]a", "image/gif", "image"),
    (rb"RIFF....WEBP", "image/webp", "image"),
    (rb"BM....\0\0\0\0", "image/bmp", "image"),
    (rb"....ftyp(avi[fs]|m[is]f1.{0,16}avif)", "image/avif", "image"),
    (rb"....ftyp(hei[cxms]|m[is]f1)", HEIF, "image"),
    (rb"....ftyp", "video/mp4", "video"),
    (rb"\x1aE\xdf\xa3", "video/webm", "video"),
    (rb"PK\x03\x04", ZIP, "office"),
    (rb"\xd0\xcf\x11\xe0", OLE, "office"),
    (rb"[%s]*\{\\rtf" % BEFORE_TEXT, "application/rtf", "office"),
    (rb"PAR1", PARQUET, None),
    (rb"\x1f\x8b", GZIP, None),
]
_HTML = re.compile(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html)\b", re.IGNORECASE)
_MAIL_HEADER = re.compile(rb"^(from|to|subject|received|mime-version|message-id|return-path):", re.I | re.MULTILINE)


def head_of(file: BinaryIO) -> bytes:
    """A file's first bytes. It is left at its start."""
    file.seek(0)
    head = file.read(HEAD_BYTES)
    file.seek(0)
    return head


def media_type(head: bytes) -> str | None:
    """The media type that a file's first bytes show, if they show one."""
    return _signature(head)[0]


def _signature(head: bytes) -> tuple[str | None, Format | None]:
    found = ((kind, read_as) for start, kind, read_as in SIGNATURES if re.match(start, head, re.DOTALL))
    return next(found, (None, None))


def format_of(head: bytes, name: str | None) -> Format:
    """A signature decides. HTML and mail have none, so their ending does, or their first lines if there is none."""
    ending = PurePath(name or "").suffix.lower()
    start = head.lstrip(BEFORE_TEXT)
    if ending == ".pdf" and b"%PDF-" in head:
        return "pdf"
    if signed := _signature(head)[1]:
        return signed
    if ending in HTML_ENDINGS:
        return "html"
    if ending in MAIL_ENDINGS:
        return "mail"
    if ending in TEXT_ENDINGS or (ending and ending not in ENDINGS):
        return "text"
    if _HTML.match(start):  # also what some programs export as .doc or .xls
        return "html"
    if re.match(rb"[\w-]+:", start) and b"\nmime-version:" in b"\n" + start.lower() and _MAIL_HEADER.search(start):
        return "mail"
    return "text"
