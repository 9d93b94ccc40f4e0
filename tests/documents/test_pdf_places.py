"""Where the words of a PDF's Markdown stand on its pages."""

import io
import re

import numpy as np
import pypdfium2
import pytest
from media_files import DOCUMENTS, pdf
from pdf_drawing import read


def placed_page(data):
    return read(data).pages[0]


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


@pytest.mark.parametrize(
    "name",
    ["table-empty-cells", "filled-form", "scan-bad-ocr", "footnote-mark", "struck-out", "hebrew-with-latin-name"],
)
def test_each_word_has_an_anchor(name):
    page = placed_page((DOCUMENTS / f"{name}.pdf").read_bytes())
    anchored = {index for anchor in page.anchors for index in range(anchor.start, anchor.end)}
    unlabelled = re.sub(r"\[.*?\]", lambda label: " " * len(label[0]), page.markdown)
    assert {match.start() for match in re.finditer(r"\w", unlabelled)} <= anchored


def test_a_repeated_word_has_the_box_of_its_own_cell_and_a_carried_head_has_none():
    first, second = read((DOCUMENTS / "statement-two-pages.pdf").read_bytes()).pages
    assert box_of(second, "Paid in") is None
    assert abs(box_of(second, "900.00")[2] - box_of(first, "Paid in")[2]) <= 2
    starts = [match.start() for match in re.finditer("Mar", second.markdown)]
    tops = [second.place(start, start + 3).box[1] for start in starts]
    assert len(tops) == 3 and tops == sorted(set(tops))
