"""The files within a PDF. An e-invoice's XML is read, and the others are named."""

import ctypes
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from pypdfium2 import raw

# ZUGFeRD 2, Factur-X and XRechnung; ZUGFeRD 1; Order-X; UBL
INVOICE_ROOTS = (
    "CrossIndustryInvoice",
    "CrossIndustryDocument",
    "SCRDMCCBDACIOMessageStructure",
    "Invoice",
    "CreditNote",
)
MAX_XML_BYTES = 32 << 20
MAX_XML_FILES = 8
MAX_DEPTH = 32
EMBEDDED_FILE = "A file that is embedded in the invoice's XML is left out."


@dataclass(frozen=True)
class Invoice:
    """An e-invoice's XML, as Markdown."""

    name: str
    markdown: str
    notices: list[str]


def read_attachments(document: Any) -> tuple[list[Invoice], list[str]]:
    """The e-invoices, and the names of the other files."""
    invoices = []
    others = []
    num_tried = 0
    for index in range(document.count_attachments()):
        attachment = document.get_attachment(index)
        name = "".join(filter(str.isprintable, attachment.get_name()))[:80]
        root = None
        if name.lower().endswith(".xml") and num_tried < MAX_XML_FILES:
            num_tried += 1
            root = _invoice_root(attachment)
        if root is None:
            others.append(name)
            continue
        notices = [EMBEDDED_FILE] if any(map(_is_file, root.iter())) else []
        lines = [f"[The invoice's data from {name}, a file within the PDF:]", *_outline(root, "", 0)]
        invoices.append(Invoice(name, "\n".join(lines), notices))
    return invoices, others


def _invoice_root(attachment: Any) -> ElementTree.Element | None:
    size_bytes = ctypes.c_ulong()
    raw.FPDFAttachment_GetFile(attachment.raw, None, 0, size_bytes)
    if not 0 < size_bytes.value <= MAX_XML_BYTES:
        return None
    try:
        root = ElementTree.parse(io.BytesIO(bytes(attachment.get_data()))).getroot()
    except (ElementTree.ParseError, LookupError, ValueError):  # the last two are for an unknown encoding
        return None
    level = [root]
    for _ in range(MAX_DEPTH):
        level = [child for element in level for child in element]
    return root if _local(root.tag) in INVOICE_ROOTS and not level else None


def _local(name: str) -> str:
    """A name without its namespace."""
    return name.rpartition("}")[2]


def _is_file(element: ElementTree.Element) -> bool:
    return _local(element.tag).endswith("BinaryObject")


def _outline(element: ElementTree.Element, path: str, depth: int) -> Iterator[str]:
    """An element as a nested list. One with a single child shares its line."""
    path += _local(element.tag)
    attributes = [f"{_local(name)} {value}" for name, value in element.items() if _local(name) != "schemaLocation"]
    text = "" if _is_file(element) else element.text or ""
    value = " ".join([*text.split(), *(f"({' '.join(attribute.split())})" for attribute in attributes)])
    if len(element) == 1 and not value:
        yield from _outline(element[0], f"{path}/", depth)
    elif value or len(element):
        yield f"{'  ' * depth}- {path}: {value}".rstrip()
        for child in element:
            yield from _outline(child, "", depth + 1)
