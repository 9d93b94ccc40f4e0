"""Draws PDFs for tests, and reads them in this process."""

import io

from media_files import pdf
from reportlab.lib.pagesizes import A4

from qwenlet.documents.pages import Document, ReadOptions
from qwenlet.documents.pdf import open_pdf


def read(data, pages=None):
    """Pictures are measured, and not drawn."""
    return Document(None, [page() for page in open_pdf(io.BytesIO(data), ReadOptions(None, pages, places=True))])


def drawn_page(draw):
    return read(pdf(draw, size=A4)).pages[0]


def tables_of(page):
    """Each table as its rows of cells."""
    blocks = [block.splitlines() for block in page.markdown.split("\n\n") if block.startswith("|")]
    return [[line[1:-1].split("|") for line in [lines[0], *lines[2:]]] for lines in blocks]


def draw_rows(canvas, rows, xs, top, step=16, first_right=99):
    """Cells begin at `xs`, but end there from the column `first_right` on."""
    for number, row in enumerate(rows):
        for column, (x, text) in enumerate(zip(xs, row)):
            (canvas.drawRightString if column >= first_right else canvas.drawString)(x, top - step * number, text)
