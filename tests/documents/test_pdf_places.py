"""Where the words of a PDF's Markdown stand on its pages."""

import io
import re

import numpy as np
import pypdfium2
import pytest
from media_files import DOCUMENTS, pdf

from qwenlet.documents.pages import ReadOptions
from qwenlet.documents.pdf import open_pdf


def placed_page(data):
    return open_pdf(io.BytesIO(data), ReadOptions("a.pdf", mode="text", places=True))[0]()


def box_of(page, text):
    start = page.markdown.index(text)
    return page.place(start, start + len(text)).box


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_span_has_the_box_of_its_ink(rotation, degrees):
    def draw(canvas):
        canvas.translate(200, 200)
        canvas.rotate(degrees)
        canvas.drawString(-100, 80, "The total is")
        canvas.setFillColorRGB(1, 0, 0)
        canvas.drawString(-30, 80, "750.00 EUR")

    document = pypdfium2.PdfDocument(pdf(draw))
    document[0].set_cropbox(30, 50, 380, 350)
    document[0].set_rotation(rotation)
    file = io.BytesIO()
    document.save(file)
    pixels = pypdfium2.PdfDocument(file.getvalue())[0].render(scale=2, rev_byteorder=True).to_numpy()
    ys, xs = np.nonzero((pixels[..., 0] > 200) & (pixels[..., 1] < 100))
    ink = np.array([xs.min(), ys.min(), xs.max(), ys.max()]) * 1000 / np.tile(pixels.shape[1::-1], 2)
    assert np.abs(box_of(placed_page(file.getvalue()), "750.00 EUR") - ink).max() < 15


@pytest.mark.parametrize("name", ["table-empty-cells", "filled-form", "scan-bad-ocr"])
def test_each_word_has_an_anchor(name):
    page = placed_page((DOCUMENTS / f"{name}.pdf").read_bytes())
    anchored = {index for anchor in page.anchors for index in range(anchor.start, anchor.end)}
    unlabelled = re.sub(r"\[.*?\]", lambda label: " " * len(label[0]), page.markdown)
    assert {match.start() for match in re.finditer(r"\w", unlabelled)} <= anchored
