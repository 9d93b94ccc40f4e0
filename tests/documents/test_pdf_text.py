"""A PDF's text is given as a reader sees it: with its marks, in its order, and without what is hidden."""

import io

import pypdfium2
import pytest
from media_files import DOCUMENTS, pdf
from pdf_drawing import draw_rows, drawn_page, read, tables_of
from PIL import Image
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.pdfdoc import PDFArray, PDFDictionary, PDFName
from reportlab.platypus import Paragraph

from qwenlet.core.errors import RequestError
from qwenlet.documents.pages import HIDDEN_TEXT, INVISIBLE_LEFT_OUT
from qwenlet.documents.pdf_direction import in_reading_order
from qwenlet.documents.pdf_geometry import Frame
from qwenlet.documents.pdf_words import Word

SENTENCE = "The terms of this agreement are set out below."


def case(name):
    return read((DOCUMENTS / f"{name}.pdf").read_bytes()).pages[0]


def paragraph(markup):
    def draw(canvas):
        flowable = Paragraph(markup)
        flowable.wrap(480, 100)
        flowable.drawOn(canvas, 60, 700)

    return drawn_page(draw).markdown


def test_marks_and_struck_text_in_the_saved_files():
    text = case("footnote-mark").markdown
    assert text.count("450") == text.count("EUR 450^1\n") == text.count("25") == text.count("EUR 25^2\n") == 1
    assert "of ~~ninety~~ thirty days" in case("struck-out").markdown


@pytest.mark.parametrize(
    "markup, expected",
    [
        ("About 10<super>5</super> litres of H<sub>2</sub>O", "About 10^5 litres of H_2O"),
        ("It is 3 x 10<super>-4</super>.", "It is 3 x 10^-4."),
        ("<super>1</super>450 were sold", "^{1}450 were sold"),
        ("Take 2<super>n+1</super>5 on the 1<super>st</super>", "Take 2^{n+1}5 on the 1st"),
        ("EUR 450<super>1,2</super> and 40<super>*</super>", "EUR 450^{1,2} and 40*"),
        ("EUR 450<super size=10>1</super> in all", "EUR 450^1 in all"),
        ("Pay <strike>1,950.00</strike> 1,590.00 <u>now</u>", "Pay ~~1,950.00~~ 1,590.00 now"),
        ("Pay <strike>90</strike>30 days", "Pay ~~90~~30 days"),
        ("Pay <font size=20>19</font> <font size=8>EUR</font> now", "Pay 19 EUR now"),
    ],
)
def test_raised_lowered_and_struck_characters(markup, expected):
    assert paragraph(markup) == expected


def annotate(canvas, kind, box, **entries):
    canvas._addAnnotation(PDFDictionary({"Subtype": PDFName(kind), "Rect": PDFArray(box), **entries}))


def test_a_comment_may_strike_text_and_a_line_across_the_page_does_not():
    def draw(canvas):
        draw_rows(canvas, [["Ninety days"], ["Thirty days"]], [60], 700, 40)
        annotate(canvas, "StrikeOut", [59, 697, 94, 711], QuadPoints=PDFArray([59, 711, 94, 711, 59, 697, 94, 697]))
        canvas.line(20, 664, 560, 664)

    assert drawn_page(draw).markdown == "~~Ninety~~ days\n\nThirty days"


def secret(canvas, gray=0.0, mode=0):
    canvas.saveState()
    canvas.setFillGray(gray)
    canvas.drawString(60, 600, "Floor 700", mode=mode)
    canvas.restoreState()


def box(canvas, gray, alpha=1):
    canvas.saveState()
    canvas.setFillGray(gray, alpha)
    canvas.rect(58, 597, 70, 14, stroke=0, fill=1)
    canvas.restoreState()


def image(canvas, colour):
    canvas.drawImage(ImageReader(Image.new("RGBA", (9, 9), colour)), 58, 597, 70, 14, mask="auto")


def clip(canvas, width):
    path = canvas.beginPath()
    path.rect(0, 0, width, 800)
    canvas.clipPath(path, stroke=0)


def in_form(canvas):
    canvas.beginForm("inner")
    secret(canvas)
    canvas.endForm()
    canvas.doForm("inner")


HIDING = {
    "white": lambda c: secret(c, 1),
    "nearly white": lambda c: secret(c, 0.98),
    "invisible": lambda c: secret(c, mode=3),
    "transparent": lambda c: (c.setFillAlpha(0), c.drawString(60, 600, "Floor 700")),
    "under black": lambda c: (secret(c), box(c, 0)),
    "under white": lambda c: (secret(c), box(c, 1)),
    "black on black": lambda c: (box(c, 0), secret(c)),
    "under an image": lambda c: (secret(c), image(c, "red")),
    "on a black image": lambda c: (image(c, "black"), secret(c)),
    "under a broad line": lambda c: (secret(c), c.setLineWidth(14), c.line(58, 604, 130, 604)),
    "under a comment": lambda c: (secret(c), annotate(c, "Square", [56, 595, 130, 613], IC=PDFArray([0, 0, 0]))),
    "in a covered form": lambda c: (in_form(c), box(c, 0)),
    "clipped": lambda c: (clip(c, 40), secret(c)),
    "off the page": lambda c: (c.translate(900, 0), secret(c)),
    "a speck": lambda c: (c.setFontSize(0.5), secret(c)),
}
SHOWING = {
    "white on black": lambda c: (box(c, 0), secret(c, 1)),
    "grey": lambda c: secret(c, 0.8),
    "highlighted": lambda c: (secret(c), box(c, 0.5, alpha=0.4)),
    "under a clear image": lambda c: (secret(c), image(c, (255, 0, 0, 0))),
    "white on an image": lambda c: (image(c, "navy"), secret(c, 1)),
    "outlined": lambda c: secret(c, 1, mode=2),
    "drawn again on its cover": lambda c: (secret(c), box(c, 1), secret(c)),
    "drawn twice for bold": lambda c: (secret(c), c.translate(0.3, 0.2), secret(c)),
    "in a form": in_form,
}


def page_with(draw, rotation=0):
    def page(canvas):
        canvas.drawString(60, 700, SENTENCE)
        draw(canvas)

    document = pypdfium2.PdfDocument(pdf(page, size=A4))
    document[0].set_rotation(rotation)
    document[0].set_cropbox(10, 21, 580, 820)
    document.save(file := io.BytesIO())
    return read(file.getvalue()).pages[0]


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("how", HIDING)
def test_what_cannot_be_seen_is_left_out_with_a_notice(how, rotation):
    page = page_with(HIDING[how], rotation)
    assert page.markdown == SENTENCE and INVISIBLE_LEFT_OUT in page.notices


@pytest.mark.parametrize("rotation", [0, 270])
@pytest.mark.parametrize("how", SHOWING)
def test_what_can_be_seen_is_given_once(how, rotation):
    page = page_with(SHOWING[how], rotation)
    assert page.markdown == f"{SENTENCE}\n\nFloor 700" and INVISIBLE_LEFT_OUT not in page.notices


def test_hidden_text_in_the_saved_files():
    blacked_out = case("blacked-out")
    assert blacked_out.markdown == "## Offer letter\n\nThe yearly salary is\n\nWork begins on 1 June."
    covered = case("covered-amount")
    assert covered.markdown.endswith("Total due: 1,590.00 EUR") and "950" not in covered.markdown
    assert blacked_out.notices == covered.notices == [INVISIBLE_LEFT_OUT]


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_layer_counts_only_while_it_is_on(is_shown):
    content = b"BT /F 12 Tf 60 700 Td (Terms) Tj ET /OC /L BDC BT /F 12 Tf 60 600 Td (Floor) Tj ET EMC"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/OCProperties<</OCGs[5 0 R]/D<</%s[5 0 R]>>>>>>" % (b"ON" if is_shown else b"OFF"),
        b"<</Type/Pages/Count 1/Kids[3 0 R]>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources"
        b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>/Properties<</L 5 0 R>>>>>>",
        b"<</Length %d>>stream\n%s\nendstream" % (len(content), content),
        b"<</Type/OCG/Name(Notes)>>",
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    (page,) = read(b"%PDF-1.5\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF").pages
    assert ("Floor" in page.markdown) == is_shown == (not page.notices)


@pytest.mark.parametrize("is_under_the_scan", [True, False])
def test_a_scanners_layer_stays_but_for_what_was_blacked_out(is_under_the_scan):
    def scan(canvas):
        def layer():
            canvas.drawString(60, 700, SENTENCE, mode=0 if is_under_the_scan else 3)
            secret(canvas, mode=0 if is_under_the_scan else 3)

        def picture():
            canvas.drawImage(ImageReader(Image.linear_gradient("L")), 0, 0, *A4)

        for step in (layer, picture) if is_under_the_scan else (picture, layer):
            step()
        box(canvas, 0)

    page = drawn_page(scan)
    assert page.markdown == f"{HIDDEN_TEXT}\n{SENTENCE}"
    assert page.needs_picture and INVISIBLE_LEFT_OUT in page.notices


def test_invisible_text_with_no_picture_is_no_scanners_layer():
    page = drawn_page(lambda canvas: (canvas.drawString(60, 700, "Hi"), secret(canvas, mode=3)))
    assert page.markdown == "Hi"


def test_hebrew_with_a_latin_name():
    assert case("hebrew-with-latin-name").markdown.splitlines()[-3:] == [
        "השוכר ישלם 1250 שקלים ביום 15 בכל חודש.",
        "",
        "מספר ההזמנה AB-204 אצל חברת Blue Harbor (בכפוף לאישור).",
    ]


@pytest.mark.parametrize(
    "from_the_left, expected",
    [
        ([".", "ם", "ו", "י", " ", "1", ",", "250", ".", "50", " ", "ד", "ע"], "עד 1,250.50 יום."),
        (["(", "17", "%", " ", "ם", "ע", ")", " ", "ל", "כ"], "כל (עם 17%)"),
        ([")", "17", "%", " ", "ם", "ע", "(", " ", "ל", "כ"], "כל (עם 17%)"),
        (["%", "15", " ", "ي", "ف"], "في 15%"),
        (["-", "450", " ", "ל", "כ"], "כל -450"),
        (["The", " ", "word", " ", "ם", "ע", " ", "2", " ", "ל", "כ", " ", "is", " ", "12"], "The word כל 2 עם is 12"),
    ],
)
def test_the_order_of_mixed_directions(from_the_left, expected):
    pairs = [(text, before == " ") for before, text in zip(["", *from_the_left], from_the_left) if text != " "]
    words = [Word(text, 0, 0, 0, 10, False, False, 0, spaced, False, Frame.turned(0, False)) for text, spaced in pairs]
    ordered = in_reading_order(words, is_page_right_to_left=False)
    assert "".join(" " * word.follows_space + word.text for word in ordered).strip() == expected


@pytest.mark.parametrize("scale", [(-1, 1), (1, -1)])
def test_mirrored_text_is_in_order(scale):
    rows = [["Wood", "Sent"], ["Oak planks", "71.50"], ["Ash", "64.00"]]

    def mirrored(canvas):
        canvas.translate(300, 400)
        canvas.scale(*scale)
        canvas.drawString(-200, 60, SENTENCE)
        draw_rows(canvas, rows, [-200, 0], 0)

    page = drawn_page(mirrored)
    assert page.markdown.startswith(SENTENCE) and tables_of(page) == [rows]


def test_a_slanted_watermark_stays_out_of_the_lines():
    def marked(canvas):
        draw_rows(canvas, [[SENTENCE]] * 3, [60], 420, 14)
        canvas.translate(80, 350)
        canvas.rotate(35)
        canvas.setFont("Helvetica", 40)
        canvas.drawString(0, 0, "DRAFT COPY")

    assert drawn_page(marked).markdown == "\n".join([SENTENCE] * 3) + "\n\nDRAFT COPY"


def test_only_headings_are_headings():
    lines = [
        ("Helvetica-Bold", 20, "Supply terms"),
        ("Helvetica", 11, "Orrin Timber"),
        ("Helvetica", 11, "# of crates"),
        ("Helvetica-Bold", 11, "Delivery"),
        ("Helvetica", 11, SENTENCE),
        ("Helvetica-Bold", 14, "Total due 1,200.00"),
        ("Helvetica-Bold", 11, "Payment is due within thirty days."),
        ("Helvetica", 11, SENTENCE),
    ]

    def draw(canvas):
        for number, (font, size, text) in enumerate(lines):
            canvas.setFont(font, size)
            canvas.drawString(60, 760 - 40 * number, text)

    assert [heading.title for heading in drawn_page(draw).headings] == ["Supply terms", "Delivery"]


def test_a_paragraph_is_one_line_and_a_broken_word_is_whole():
    lines = ["The supplier delivers the planks to the mill under this agree-", "ment, and stacks them in the yard."]
    text = drawn_page(lambda canvas: draw_rows(canvas, [[line] for line in lines], [60], 700, 14)).markdown
    assert text == "The supplier delivers the planks to the mill under this agreement, and stacks them in the yard."


INVOICE = b"""<?xml version="1.0" encoding="UTF-8"?>
<rsm:CrossIndustryInvoice xmlns:rsm="urn:a" xmlns:ram="urn:b">
  <rsm:ExchangedDocument><ram:ID>2071</ram:ID></rsm:ExchangedDocument>
  <ram:Summation><ram:TaxTotalAmount currencyID="EUR">-19.00</ram:TaxTotalAmount><ram:Due>119.00</ram:Due>
  <ram:AttachmentBinaryObject>JVBERi0=</ram:AttachmentBinaryObject></ram:Summation>
</rsm:CrossIndustryInvoice>"""


def with_attachment(data):
    document = pypdfium2.PdfDocument(pdf("One", "Two"))
    document.new_attachment("factur-x.xml").set_data(data)
    document.save(file := io.BytesIO())
    return file.getvalue()


def test_an_e_invoices_xml_follows_the_last_page():
    first, last = read(with_attachment(INVOICE)).pages
    assert first.markdown == "One" and not first.notices
    assert last.markdown.splitlines()[2:] == [
        "[The invoice's data from factur-x.xml, a file within the PDF:]",
        "- CrossIndustryInvoice:",
        "  - ExchangedDocument/ID: 2071",
        "  - Summation:",
        "    - TaxTotalAmount: -19.00 (currencyID EUR)",
        "    - Due: 119.00",
    ]
    assert "embedded in the invoice's XML is left out" in last.notices[0]


@pytest.mark.parametrize("data, pages", [(INVOICE, "1"), (INVOICE[:-9], None), (b"<Invoice>" + b"<a>" * 99, None)])
def test_an_e_invoice_that_is_not_read_is_named(data, pages):
    document = read(with_attachment(data), pages)
    assert "2071" not in document.markdown and "left out ('factur-x.xml')" in document.notices[0]


def test_a_pdf_with_no_pages_does_not_get_the_error_of_an_earlier_file():
    with pytest.raises(RequestError, match="is encrypted"):
        read(pdf("x", encrypt="secret"))
    with pytest.raises(RequestError, match="cannot be read as a PDF"):
        read(pdf("x").replace(b"/Count 1 /Kids", b"/Count 0 /Kidz").replace(b"/Pages ", b"/Pagez "))
