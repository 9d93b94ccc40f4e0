"""Which PDF pages are pictured, and how their tables and forms are read."""

import io

import pypdfium2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import pdf
from PIL import Image
from reportlab.lib.pagesizes import A4
from reportlab.lib.utils import ImageReader

from qwenlet import read_document

IMAGE = ImageReader(Image.linear_gradient("L"))


def page_with(draw, **options):
    def page(canvas):
        canvas.drawString(60, 700, "Lantern Mill Ltd. The terms of this agreement are set out below.")
        draw(canvas)

    return read_document(pdf(page, size=A4), **options)


def line_chart(canvas):
    canvas.lines([(100, 300, 200, 380), (200, 380, 300, 320), (300, 320, 400, 450)])


def lying_bars(canvas):
    for index, length in enumerate([80, 200, 140]):
        canvas.rect(100, 300 + 20 * index, length, 12, fill=1, stroke=0)


def pie(canvas):
    canvas.wedge(200, 300, 340, 440, 0, 250, fill=1)


def ticked_box(canvas):
    canvas.rect(100, 400, 9, 9)
    canvas.lines([(100, 400, 109, 409), (100, 409, 109, 400)])


def pasted_line(canvas):
    canvas.drawImage(IMAGE, 100, 400, 260, 30)


def image_in_a_scaled_form(canvas):
    canvas.beginForm("inner")
    canvas.drawImage(IMAGE, 10, 30, 20, 20)
    canvas.endForm()
    canvas.scale(10, 10)
    canvas.doForm("inner")


def shaded_table(canvas):
    for row in range(8):
        for left, width in ((60, 200), (260, 90), (350, 120)):
            canvas.setFillGray(0.9 if row % 2 else 1)
            canvas.rect(left, 500 - 20 * row, width, 20, fill=1)
            canvas.setFillGray(0)
            if left != 260:
                canvas.drawString(left + 4, 505 - 20 * row, f"item {row}")


def rounded_frame(canvas):
    canvas.roundRect(40, 400, 500, 330, 10)


@pytest.mark.parametrize("draw", [line_chart, lying_bars, pie, ticked_box, pasted_line, image_in_a_scaled_form])
def test_what_the_text_does_not_carry_is_pictured(draw):
    document = page_with(draw)
    assert len(document.pictures) == 1 and "Lantern Mill" in document.markdown


@pytest.mark.parametrize("draw", [shaded_table, rounded_frame, lambda canvas: canvas.line(0, 690, 595, 690)])
def test_rules_frames_and_shading_are_not(draw):
    document = page_with(draw)
    assert not document.pictures and not document.notices


def test_a_logo_is_left_out_and_said_to_be():
    def logo(canvas):
        canvas.drawImage(IMAGE, 420, 740, 130, 70)

    document = page_with(logo)
    assert not document.pictures
    assert "such as a logo, is left out. --as both" in document.notices[0]
    both = page_with(logo, mode="both")
    assert len(both.pictures) == 1 and not both.notices


def test_form_fields_of_each_kind():
    def form(canvas):
        canvas.acroForm.textfield(name="t", tooltip="Your town", value="Oban", x=60, y=600)
        canvas.acroForm.checkbox(name="insured", checked=True, x=60, y=550)
        canvas.acroForm.checkbox(name="smoker", checked=False, x=60, y=500)
        canvas.acroForm.choice(name="wood", value="oak", options=["ash", "oak"], x=60, y=450)
        for left, size in ((60, "small"), (90, "large")):
            canvas.acroForm.radio(name="size", value=size, selected=size == "large", x=left, y=400)
        canvas.textAnnotation("Check this price.")

    lines = page_with(form).markdown.splitlines()
    assert [line for line in lines if line.startswith(("[Form", "[Comment"))] == [
        "[Form field] Your town: Oban",
        "[Form field] insured: ticked",
        "[Form field] wood: oak",
        "[Form field] size: ticked (large)",
        "[Comment] Check this price.",
    ]


def test_a_field_whose_name_says_nothing_brings_the_picture():
    assert page_with(lambda canvas: canvas.acroForm.textfield(name="f1_07", value="950", x=60, y=600)).pictures


def test_columns_are_read_one_after_the_other_and_the_foot_is_kept():
    def columns(canvas):
        for left, side in ((50, "left"), (310, "right")):
            for line in range(20):
                canvas.drawString(left, 700 - 14 * line, f"the {side} column goes on with more words, {line}")
        canvas.drawString(280, 30, "Page 17")

    text = read_document(pdf(columns, size=A4)).markdown
    assert text.rindex("left") < text.index("right") and "Page 17" in text


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.booleans(), st.integers(1, 10**6)), min_size=3, max_size=12),
    st.booleans(),
    st.booleans(),
    st.booleans(),
)
def test_each_amount_stays_in_its_row_and_column(entries, is_ruled, by_columns, is_turned):
    rows = [["Date", "Item", "Debit", "Credit"]]
    for number, (is_debit, cents) in enumerate(entries, 1):
        amount = f"{cents / 100:,.2f}"
        rows.append([f"2026-03-{number:02}", "Oak planks", *((amount, "") if is_debit else ("", amount))])

    def ledger(canvas):
        if is_turned:
            canvas.transform(0, 1, -1, 0, 595, 0)
        cells = [(column, row) for row in range(len(rows)) for column in range(4)]
        for column, row in sorted(cells) if by_columns else cells:
            if column < 2:
                canvas.drawString(65 + 110 * column, 505 - 20 * row, rows[row][column])
            else:
                canvas.drawRightString(165 + 110 * column, 505 - 20 * row, rows[row][column])
        if is_ruled:
            canvas.grid(range(60, 501, 110), [520 - 20 * row for row in range(len(rows) + 1)])

    lines = read_document(pdf(ledger, size=A4)).markdown.splitlines()
    assert [line[1:-1].split("|") for line in lines if line.startswith("|") and "---" not in line] == rows


def test_an_attached_file_is_said_to_be_left_out():
    document = pypdfium2.PdfDocument(pdf("Invoice"))
    document.new_attachment("factur-x.xml").set_data(b"<invoice/>")
    file = io.BytesIO()
    document.save(file)
    (notice,) = read_document(file.getvalue()).notices
    assert "left out ('factur-x.xml')" in notice


@pytest.mark.parametrize("font_size", [12, -12])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_text_is_read_in_order_however_it_is_turned(degrees, font_size):
    clauses = [f"Clause {number}: the supplier delivers oak planks to the mill in thirty days." for number in range(4)]

    def page(canvas):
        canvas.translate(300, 300)
        canvas.rotate(degrees)
        canvas.setFont("Helvetica", font_size)
        for number, clause in enumerate(clauses):
            canvas.drawString(-15 * font_size, -1.2 * font_size * number, clause)

    (read,) = read_document(pdf(page, size=(600, 600))).pages
    assert read.markdown.split() == " ".join(clauses).split()
