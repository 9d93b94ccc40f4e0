"""The documents in tests/data/documents, and what the model must be given for each."""

import numpy as np
import pypdfium2
import pytest
from media_files import DOCUMENTS
from PIL import Image

import qwenlet
from qwenlet import read_document
from qwenlet.documents.pages import split_pages
from qwenlet.documents.reader import count_pages


def assert_shows(picture, original):
    """The two agree where the original has ink, and not only on the white around it."""
    size = (picture.width // 4, picture.height // 4)
    given, expected = (
        np.asarray(image.convert("L").resize(size, Image.Resampling.BOX)) for image in (picture, original)
    )
    assert np.corrcoef(given.ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    "name, pieces, absent",
    [
        ("filled-form.pdf", ["surname: Quillfeather", "plot: B-217"], []),
        ("typed-on.pdf", ["950.00 EUR"], []),
        ("pasted-table.pdf", ["The amounts that are due are in the table below."], []),
        ("table-empty-cells.pdf", ["|Item|Debit|Credit|", "|Planks|1200.00||", "|Returns||300.00|"], []),
        ("values-after-labels.pdf", ["Subtotal|1,000.00", "Tax|200.00", "Paid|450.00", "Total due|750.00"], []),
        ("contract.docx", ["# Supply agreement", "Total due: 1,200.00 EUR"], []),
        ("deck.pptx", ["[Page 1]", "# Plan", "Total due: 1,200.00 EUR"], []),
        ("ledger.xlsx", ["| item | total |", "| Planks | 1200 |"], []),
        (
            "invoice.eml",
            ["Subject: Rechnung für März", "Total due: 1,200.00 €.", "[Attachment: invoice.pdf]", "|Planks|1200.00||"],
            ["JVBER", "VG90", "base64"],
        ),
        ("invoice.html", ["Total due: 1,200.00 €"], ["padding", "<", "base64", "function"]),
        ("letter.rtf", ["Total due: 1,200.00 €"], ["\\", "rtf1"]),
        ("notes.md", ["# Notes\n\nTotal due: 1,200.00 EUR"], []),
        ("three-pages.pdf", ["[Page 1]\nThis is page one.", "[Page 2]\nThis is page two.", "[Page 3]"], []),
    ],
)
def test_the_text(name, pieces, absent):
    document = read_document(DOCUMENTS / name)
    assert document.markdown.startswith(f"[File: {name}]\n")
    places = [document.markdown.index(piece) for piece in pieces]
    assert places == sorted(places)
    assert not [piece for piece in absent if piece in document.markdown]
    assert not document.notices
    nameless = read_document((DOCUMENTS / name).read_bytes())
    assert nameless.markdown == document.markdown.partition("\n")[2]


@pytest.mark.parametrize("name", ["scan-with-footer", "scan-bad-ocr", "font-without-map", "pasted-table", "chart"])
def test_a_page_whose_text_falls_short_is_pictured_or_said_to_be_left_out(name):
    path = DOCUMENTS / f"{name}.pdf"
    (picture,) = read_document(path).pictures
    assert_shows(picture, pypdfium2.PdfDocument(path)[0].render(scale=2).to_pil())
    as_text = read_document(path, mode="text")
    assert not as_text.pictures
    assert f"{name}.pdf, page 1: A scan, picture or drawing is left out, since only text is taken." in as_text.notices


@pytest.mark.parametrize("name", ["table-empty-cells", "values-after-labels", "three-pages", "filled-form"])
def test_a_page_of_text_is_not_pictured(name):
    assert not read_document(DOCUMENTS / f"{name}.pdf").pictures


def test_text_that_cannot_be_trusted_is_dropped_or_labelled():
    assert read_document(DOCUMENTS / "font-without-map.pdf").pages[0].markdown == ""
    assert "which may have errors:]\nLantem" in read_document(DOCUMENTS / "scan-bad-ocr.pdf").markdown


def test_a_fax_has_pages():
    path = DOCUMENTS / "three-page-fax.tif"
    pictures = read_document(path).pictures
    assert len({picture.tobytes() for picture in pictures}) == 3
    with Image.open(path) as fax:
        for index, picture in enumerate(pictures):
            fax.seek(index)
            assert_shows(picture, fax)
    last = read_document(f"{path}#3")
    assert last.pictures == pictures[2:] and "[Page 3]" in last.markdown
    with pytest.raises(qwenlet.Error, match="has 3 pages, so '99' is no range"):
        read_document(f"{path}#99")


@pytest.mark.parametrize("ranges, numbers", [("3-,1", [3, 1]), (2, [2]), ("1-99", [1, 2, 3]), ("1–2, 2", [1, 2])])
def test_page_ranges(ranges, numbers):
    assert [page.number for page in read_document(DOCUMENTS / "three-pages.pdf", ranges).pages] == numbers


def test_counting_pages_and_splitting_ranges(tmp_path):
    names = ["three-pages.pdf", "three-page-fax.tif", "deck.pptx", "contract.docx", "notes.md"]
    assert [count_pages(DOCUMENTS / name) for name in names] == [3, 3, 1, None, None]
    (tmp_path / "ticket#12").write_text("x")
    assert split_pages(f"{tmp_path}/ticket#12") == (f"{tmp_path}/ticket#12", None)
    assert split_pages("a.pdf#2-3") == ("a.pdf", "2-3")


def test_what_a_format_cannot_do_is_said():
    document = read_document(DOCUMENTS / "contract.docx", "2", "pictures")
    assert "Supply agreement" in document.markdown
    assert document.notices == [
        "contract.docx: It has no fixed pages, so all of it is read.",
        "contract.docx: It has no fixed pages to picture, so its text is given.",
    ]


def test_a_name_is_one_line_without_its_folder_or_escape_codes():
    assert read_document(b"x", name="/home/me/a\x1b[2J\n.txt").markdown == "[File: a\ufffd[2J\ufffd.txt]\nx"
