"""A number in a PDF keeps its sign, wherever and however the page shows it."""

import random
from functools import partial

import pytest
from media_files import pdf
from pdf_drawing import draw_rows, drawn_page, read, tables_of
from reportlab.lib.pagesizes import A4

# What a spreadsheet sets at the left and at the right of a cell: for a positive amount, a negative one, and zero.
FORMATS = {
    "dollars": [("$", "{}"), ("$", "({})"), ("$", "-")],
    "pounds": [("£", "{}"), ("-£", "{}"), ("£", "-")],
    "euros after": [("", "{} €"), ("-", "{} €"), ("", "- €")],
    "euros before": [("€", "{}"), ("€", "-{}"), ("€", "-")],
    "francs": [("CHF", "{}"), ("-CHF", "{}"), ("CHF", "-")],
    "no currency": [("", "{}"), ("-", "{}"), ("", "-")],
    "brackets": [("", "{}"), ("(", "{})"), ("", "-")],
}
RENT = [["Item", "Amount"], ["Rent", "450.00"], ["Refund", "120.00"], ["Total", "330.00"]]
REFUND_Y = 728
REFUND_LEFT = 269.4


def draw_sheet(canvas, head, rows, width, is_ruled, head_at):
    """Each row is a label and its cells. As in a spreadsheet, a cell's text keeps a little off its sides."""
    edges = [130 + width * column for column in range(len(rows[0]))]
    canvas.setFont("Helvetica-Bold", 10)
    for name, left in zip(head[1:], edges):
        spare = width - 6 - canvas.stringWidth(name)
        canvas.drawString(left + 3 + spare * head_at, 780, name)
    canvas.drawString(53, 780, "".join(head[:1]))
    canvas.setFont("Helvetica", 10)
    for number, (label, *cells) in enumerate(rows, 1):
        canvas.drawString(53, 780 - 15 * number, label)
        for (at_left, at_right), left in zip(cells, edges):
            canvas.drawString(left + 2, 780 - 15 * number, at_left)
            canvas.drawRightString(left + width - (1 if at_right.endswith(")") else 4.3), 780 - 15 * number, at_right)
    if is_ruled:
        canvas.grid([50, *edges], [791 - 15 * number for number in range(not head, len(rows) + 2)])


def sheet_rows(rng, spelling, num_rows, num_columns):
    def cell():
        at_left, at_right = rng.choices(FORMATS[spelling], [5, 4, 1])[0]
        return at_left, at_right.format(f"{rng.randrange(1, 10 ** rng.randint(3, 6)) / 100:,.2f}")

    labels = ["Rent", "Pell Cafe", "Harbour Fuel", "Wages"]
    return [[rng.choice(labels), *(cell() for _ in range(num_columns))] for _ in range(num_rows)]


def unspaced(rows):
    return [["".join(cell).replace(" ", "") for cell in row] for row in rows]


@pytest.mark.parametrize("spelling", FORMATS)
def test_an_accounting_format_keeps_each_sign_with_its_number(spelling):
    for seed in range(20):
        rng = random.Random(seed)
        head = ["Item", "Jan", "Feb", "Mar"][: rng.randint(2, 4)]
        rows = sheet_rows(rng, spelling, rng.randint(4, 12), len(head) - 1)
        looks = {"width": rng.choice([80, 100, 140]), "is_ruled": seed % 3 == 0, "head_at": rng.choice([0, 0.5, 1])}
        page = drawn_page(partial(draw_sheet, head=head, rows=rows, **looks))
        is_in_doubt = page.needs_picture and not any(row[1][0] for row in rows)  # see the test of such a dash
        assert is_in_doubt or list(map(unspaced, tables_of(page))) == [unspaced([head, *rows])], seed


@pytest.mark.parametrize("spelling", FORMATS)
def test_signs_stay_where_the_table_goes_on_over_a_page(spelling):
    head = ["Item", "Jan", "Feb"]
    rows = sheet_rows(random.Random(1), spelling, 60, 2)

    def draw(canvas):
        draw_sheet(canvas, head, rows[:48], 110, False, 1)
        canvas.showPage()
        draw_sheet(canvas, [], rows[48:], 110, False, 1)

    (table,) = tables_of(read(pdf(draw, size=A4)).pages[1])
    assert unspaced(table) == unspaced([head, *rows[48:]])


def table_page(rows, xs, more=lambda canvas: None):
    def draw(canvas):
        canvas.setFont("Helvetica", 10)
        draw_rows(canvas, rows, xs, 760, first_right=1)
        more(canvas)

    return drawn_page(draw)


def test_a_column_with_a_name_of_its_own_is_no_sign():
    rows = [["Item", "Paid out", "Paid in", "Currency", "Balance"]]
    rows += [["Rent", "-", "450.00", "EUR", "450.00"], ["Fee", "-", "12.00", "EUR", "462.00"]]
    page = table_page(rows, [50, 250, 330, 410, 490])
    assert (tables_of(page), page.needs_picture) == ([rows], False)


@pytest.mark.parametrize("gap", [3, 5, 12])
def test_the_dash_of_a_range_and_a_code_of_three_letters_are_no_signs(gap):
    rows = [["Pell", "REP", "247", "1.35", "-", "1.42"], ["Orrin", "DEM", "69", "1.38", "-", "1.48"]]

    def draw(canvas):
        canvas.setFont("Helvetica", 10)
        draw_rows(canvas, [["Name", "Votes", "Range"]], [50, 250, 374], 760)
        draw_rows(canvas, rows, [50, 200, 250, 350, 369.5 + gap, 373 + 2 * gap], 744)
        canvas.drawString(50, 600, "The count was closed at noon, and no more votes were taken after that.")

    page = drawn_page(draw)
    assert "|Pell|REP|247|" in page.markdown
    assert "|1.35 - 1.42|" in page.markdown or ("|1.35|-|1.42|" in page.markdown and page.needs_picture)


@pytest.mark.parametrize("plus", ["+", ""])
def test_signs_after_their_numbers_stay_after_them(plus):
    rows = [["Text", "Betrag", ""], ["Miete", "450,00", "-"], ["Lohn", "2.100,00", plus], ["Strom", "80,00", "-"]]
    (table,) = tables_of(table_page(rows, [50, 300, 320]))
    assert table == [[label, amount + sign] for label, amount, sign in rows]


def test_a_dash_that_may_belong_to_either_of_two_numbers_is_left_to_the_picture():
    rows = [["Text", "Betrag", "", "Saldo"], ["Miete", "450,00", "-", "550,00"], ["Lohn", "900,00", "", "1.450,00"]]
    page = table_page(rows, [50, 300, 320, 400])
    assert (tables_of(page), page.needs_picture) == ([rows], True)


@pytest.mark.parametrize(
    ("more", "refund"),
    [
        (lambda c: c.rect(REFUND_LEFT - 6, REFUND_Y + 2.8, 5, 0.8, fill=1, stroke=0), "-120.00"),
        (lambda c: c.line(301, REFUND_Y + 3, 306, REFUND_Y + 3), "120.00-"),
        (lambda c: c.lines([(x, REFUND_Y + 3, x + 4, REFUND_Y + 3) for x in range(96, 268, 8)]), "120.00"),  # a leader
        (lambda c: c.lines([(301, REFUND_Y + 3, 306, REFUND_Y + 3), (306, 700, 306, 770)]), "120.00"),  # an axis
        (lambda c: c.line(REFUND_LEFT - 6, REFUND_Y - 1, REFUND_LEFT - 1, REFUND_Y - 1), "120.00"),
    ],
)
def test_a_minus_that_is_drawn_is_read(more, refund):
    assert tables_of(table_page(RENT, [50, 300], more)) == [[*RENT[:2], ["Refund", refund], RENT[3]]]


def triangle(canvas, x):
    path = canvas.beginPath()
    path.moveTo(x, REFUND_Y)
    path.lineTo(x + 7, REFUND_Y)
    path.lineTo(x + 3.5, REFUND_Y + 7)
    canvas.drawPath(path, fill=1, stroke=0)


def in_colour(colour, text):
    def draw(canvas):
        canvas.drawString(50, 696, "Fee")
        canvas.setFillColor(colour)
        canvas.drawRightString(300, 696, text)

    return draw


@pytest.mark.parametrize(
    ("more", "is_pictured"),
    [
        (in_colour("red", "9.00"), True),
        (in_colour("darkred", "9.00"), True),
        (in_colour("red", "-9.00"), False),
        (in_colour("red", "(9.00)"), False),
        (in_colour("navy", "9.00"), False),
        (lambda canvas: triangle(canvas, REFUND_LEFT - 9), True),
        (lambda canvas: triangle(canvas, 400), False),
        (lambda canvas: canvas.line(268, 726, 302, 737), True),  # crossed out
    ],
)
def test_a_page_is_pictured_if_only_a_colour_or_a_shape_sets_a_value_apart(more, is_pictured):
    assert table_page(RENT, [50, 300], more).needs_picture == is_pictured
