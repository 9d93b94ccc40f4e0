"""The one reader that turns a file into Markdown and pictures. It needs no model."""

from qwenlet.documents.pages import Document, Page, notices_of
from qwenlet.documents.ranges import split_pages
from qwenlet.documents.reader import count_pages, read_document, read_pages
from qwenlet.media.formats import ENDINGS, IMAGE_ENDINGS

__all__ = [
    "ENDINGS",
    "IMAGE_ENDINGS",
    "Document",
    "Page",
    "count_pages",
    "notices_of",
    "read_document",
    "read_pages",
    "split_pages",
]
