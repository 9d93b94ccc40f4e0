"""Tells what kind of file an attachment is, from its first bytes and its name."""

import re
from pathlib import PurePath
from typing import Literal

Format = Literal["pdf", "tiff", "office", "html", "mail", "text", "image", "video"]

HEAD_BYTES = 1024


def _endings(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


OFFICE_ENDINGS = _endings("doc docx docm dotx ppt pptx pptm ppsx xls xlsx xlsm xlsb odt ods odp rtf epub")
HTML_ENDINGS = _endings("html htm xhtml")
MAIL_ENDINGS = _endings("eml mbox mht mhtml")
TEXT_ENDINGS = _endings("txt text md markdown rst adoc org tex csv tsv json jsonl xml yaml yml toml log srt vtt")
ENDINGS = _endings("pdf tif tiff") | OFFICE_ENDINGS | HTML_ENDINGS | MAIL_ENDINGS | TEXT_ENDINGS
IMAGE_ENDINGS = _endings("jpg jpeg png webp gif bmp avif heic heif hif")

HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1", b"msf1")
OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # of Office files before 2007, and of newer ones with a password
_IMAGE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0", re.DOTALL)
_HTML = re.compile(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html)\b", re.IGNORECASE)
_MAIL_HEADER = re.compile(rb"^(from|to|subject|received|mime-version|message-id|return-path):", re.I | re.MULTILINE)


def format_of(head: bytes, name: str | None) -> Format:
    """A signature decides. HTML and mail have none, so their ending does, or their first lines if there is none."""
    ending = PurePath(name or "").suffix.lower()
    start = head.lstrip(b"\xef\xbb\xbf \t\r\n")
    if start.startswith(b"%PDF-") or (ending == ".pdf" and b"%PDF-" in head):
        return "pdf"
    if head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "tiff"
    if _IMAGE.match(head):
        return "image"
    if head[4:8] == b"ftyp":
        return "image" if head[8:12] in (b"avif", b"avis", *HEIF_BRANDS) else "video"
    if head.startswith(b"\x1aE\xdf\xa3"):
        return "video"
    if head.startswith((b"PK\x03\x04", OLE_SIGNATURE)) or start.startswith(b"{\\rtf"):
        return "office"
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
