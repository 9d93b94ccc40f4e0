"""A PDF's tables keep each value under its head and beside its label."""

import io
import random

import pytest
from media_files import DOCUMENTS, pdf
from pdf_drawing import draw_rows, drawn_page, read, tables_of
from reportlab.lib.pagesizes import A4
from reportlab.platypus import Paragraph, SimpleDocTemplate, Spacer, Table

HEAD = ["Date", "Details", "Paid out", "Paid in", "Balance"]
XS = [50, 120, 350, 430, 520]
STYLES = {
    "plain": [],
    "grid": [("GRID", (0, 0), (-1, -1), 0.5, "black")],
    "level rules": [("LINEBELOW", (0, 0), (-1, -1), 0.5, "black")],
    "ruled head": [("LINEBELOW", (0, 0), (-1, 0), 1, "black"), ("FONT", (0, 0), (-1, 0), "Helvetica-Bold")],
    "upright rules": [("LINEBEFORE", (0, 0), (-1, -1), 0.5, "black"), ("BOX", (0, 0), (-1, -1), 0.5, "black")],
    "stripes": [("ROWBACKGROUNDS", (0, 0), (-1, -1), ["lightgrey", None])],
    "dark head": [("BACKGROUND", (0, 0), (-1, 0), "navy"), ("TEXTCOLOR", (0, 0), (-1, 0), "white")],
}


def built(*flowables):
    file = io.BytesIO()
    SimpleDocTemplate(file, pagesize=A4).build(list(flowables))
    return file.getvalue()


def ledger(num_rows, seed, only_in_from=10**6):
    rng = random.Random(seed)
    rows = []
    for number in range(num_rows):
        amounts = [f"{rng.randrange(10**6) / 100:,.2f}", ""]
        if number >= only_in_from or number % 2:
            amounts.reverse()
        details = rng.choice(["Orrin Timber", "Pell Cafe", "Voucher 731", "Harbour Fuel and Oil"])
        rows.append([f"{number % 28 + 1:02} Mar", details, *amounts, f"{rng.randrange(-9999, 10**6) / 100:,.2f}"])
    return rows


def case(name, pages=None):
    return read((DOCUMENTS / f"{name}.pdf").read_bytes(), pages).pages


def test_a_statement_keeps_its_head_and_empty_column_on_the_next_page():
    for page in (case("statement-two-pages")[1], case("statement-two-pages", "2")[0]):
        assert tables_of(page)[0][:2] == [HEAD, ["09 Mar", "Tolland Joinery", "", "900.00", "5,634.50"]]
    (table,) = tables_of(case("cash-book-two-pages")[1])
    assert table[:2] == [["Date", "Item", "Paid out", "Paid in"], ["2031-02-04", "Voucher 731", "310.00", ""]]


@pytest.mark.parametrize("align", ["LEFT", "RIGHT", "CENTER"])
@pytest.mark.parametrize("style", STYLES)
def test_a_table_goes_on_over_pages(style, align):
    rows = ledger(85, seed=len(style), only_in_from=30)
    commands = [*STYLES[style], ("ALIGN", (2, 0), (-1, -1), align)]
    data = built(Table([HEAD, *rows], [60, 150, 75, 75, 75], style=commands))
    pages = read(data).pages
    tables = [table for page in pages for table in tables_of(page)]
    assert [table[0] for table in tables] == [HEAD] * 3
    assert [row for table in tables for row in table[1:]] == rows
    assert not any(page.needs_picture for page in pages)
    assert read(data, "3").pages[0].markdown == pages[2].markdown


@pytest.mark.parametrize("style", ["plain", "grid"])
def test_a_last_row_alone_on_its_page_has_the_head(style):
    rows = ledger(38, seed=1)
    last = read(built(Table([HEAD, *rows], [60, 150, 75, 75, 75], style=STYLES[style]))).pages[1]
    assert tables_of(last) == [[HEAD, rows[-1]]]


def test_a_head_is_carried_past_a_running_head_and_foot():
    def page(rows, number):
        def draw(canvas):
            draw_rows(canvas, [["Marlow Vale Bank", f"Page {number} of 2"]], [50, 450], 800)
            draw_rows(canvas, rows, XS, 740, first_right=2)
            canvas.drawString(50, 40, "Registered in Norbeck")

        return draw

    rows = ledger(8, seed=2, only_in_from=4)
    pages = read(pdf(page([HEAD, *rows[:4]], 1), page(rows[4:], 2), size=A4)).pages
    assert tables_of(pages[1]) == [[HEAD, *rows[4:]]]


def test_another_table_does_not_get_the_head():
    def first(canvas):
        draw_rows(canvas, [HEAD, *ledger(4, seed=3)], XS, 740, first_right=2)

    def second(canvas):
        draw_rows(canvas, [["Oak", "1", "2.50"], ["Ash", "4", "7.00"]], [50, 150, 230], 740)

    page = read(pdf(first, second, size=A4)).pages[1]
    assert tables_of(page) == [[["", "", ""], ["Oak", "1", "2.50"], ["Ash", "4", "7.00"]]]
    assert page.needs_picture


def test_two_ruled_tables_stay_apart():
    first, second = tables_of(case("two-ruled-tables")[0])
    assert len(first) == 5 and dict(zip(*second[:2])).items() >= {"Sent": "71", "Broken": "3"}.items()


@pytest.mark.parametrize("gap", [0, 4, 14])
@pytest.mark.parametrize("widths", [[90] * 3, [130, 70, 110]])
@pytest.mark.parametrize("style", STYLES)
def test_stacked_tables_stay_apart(style, widths, gap):
    first = [["Wood", "Sent", "Broken"], ["Oak", "71", "3"], ["Ash", "64", "1"], ["Elm", "5", "0"]]
    second = [["Town", "Crates", "Weight"], ["Oban", "12", "80.5"], ["Norbeck", "7", "41.0"]]
    data = built(Table(first, 90, style=STYLES[style]), Spacer(1, gap), Table(second, widths, style=STYLES[style]))
    assert tables_of(read(data).pages[0]) == [first, second]


@pytest.mark.parametrize("style", ["plain", "grid", "ruled head"])
def test_tables_side_by_side_stay_apart(style):
    left = [["Wood", "Sent"], ["Oak", "71"], ["Ash", "64"], ["Elm", "5"]]
    right = [["Town", "Crates"], ["Oban", "12"], ["Norbeck", "7"]]
    both = Table([[Table(rows, 70, style=STYLES[style]) for rows in (left, right)]], 220)
    assert tables_of(read(built(both)).pages[0]) == [left, right]


@pytest.mark.parametrize("place", ["TOP", "MIDDLE", "BOTTOM"])
@pytest.mark.parametrize("style", ["plain", "grid", "level rules", "stripes"])
def test_a_cell_that_wraps_stays_in_its_row(style, place):
    long = "Planks of seasoned oak, planed on both sides"
    rows = [["Item", "Count", "Price"], [long, "4", "80.00"], ["Nails", "200", "3.10"], [long, "1", "20.00"]]
    cells = [[Paragraph(row[0]), *row[1:]] for row in rows]
    data = built(Table(cells, [140, 60, 60], style=[*STYLES[style], ("VALIGN", (0, 0), (-1, -1), place)]))
    assert tables_of(read(data).pages[0]) == [rows]


@pytest.mark.parametrize("is_ruled", [True, False])
def test_a_head_is_in_each_column_that_it_spans(is_ruled):
    rows = [["", "2030", "", "2031", ""], ["Wood", "Sent", "Lost", "Sent", "Lost"], ["Oak", "71", "3", "80", "2"]]
    rows.append(["Ash", "64", "1", "55", "0"])
    style = [("SPAN", (1, 0), (2, 0)), ("SPAN", (3, 0), (4, 0)), ("ALIGN", (1, 0), (-1, -1), "CENTER")]
    (page,) = read(built(Table(rows, 60, style=style + STYLES["grid"] * is_ruled))).pages
    assert tables_of(page) == [[["", "2030", "2030", "2031", "2031"], *rows[1:]]]
    assert page.needs_picture != is_ruled


def test_leaders_sections_and_signs_of_currency():
    def sheet(canvas):
        draw_rows(canvas, [["", "2031", "2030"]], [0, 400, 480], 700, first_right=1)
        canvas.drawString(50, 684, "Assets")
        rows = [["Cash " + "." * 60, "1,200", "(950)"], ["Stock " + ". " * 30, "80", "75"]]
        draw_rows(canvas, rows, [60, 400, 480], 668, first_right=1)
        draw_rows(canvas, [["$", "$"]], [345, 425], 668)

    expected = [["", "2031", "2030"], ["Assets", "", ""], ["Cash", "$ 1,200", "$ (950)"], ["Stock", "80", "75"]]
    assert tables_of(drawn_page(sheet)) == [expected]


def test_a_table_in_a_column_of_prose():
    rows = [["Wood", "Sent", "Lost"], ["Oak", "71", "3"], ["Ash", "64", "1"]]

    def columns(canvas):
        canvas.setFont("Helvetica", 10)
        draw_rows(canvas, [["the left column goes on with a few more of its words"]] * 16, [50], 700, 12)
        draw_rows(canvas, [["the right column goes on with some more of its words"]] * 5, [310], 700, 12)
        draw_rows(canvas, rows, [310, 400, 480], 616, 12)

    page = drawn_page(columns)
    assert tables_of(page) == [rows] and page.markdown.rindex("left") < page.markdown.index("right")


def test_two_addresses_are_each_whole():
    text = case("two-addresses")[0].markdown
    assert "From:\nQuarrel & Finch Ltd\n8 Dyers Lane\nNorbeck NB4 2QT\nVAT 111 2222 33\n" in text
    assert "Bill to:\nHollin Bakery\n41 Mill Steps\nEasterby EA9 7LD\nVAT 999 8888 77\n" in text


@pytest.mark.parametrize("by_rows", [True, False])
@pytest.mark.parametrize(
    "right",
    [
        ["Ship to", "Pell Cafe", "Unit 2", "8 Dyers Lane", "Norbeck NB4 2QT"],
        ["Invoice no: 2071", "Date: 3 May 2031", "Terms: 30 days"],
    ],
)
def test_blocks_side_by_side_are_each_whole(right, by_rows):
    left = ["Hollin Bakery", "Attn. Eve Marsh", "41 Mill Steps", "Easterby EA9 7LD"]
    items = [HEAD, *ledger(3, seed=4)]

    def invoice(canvas):
        lines = [(row, x, text) for x, block in ((50, left), (350, right)) for row, text in enumerate(block)]
        for row, x, text in sorted(lines) if by_rows else lines:
            canvas.drawString(x, 700 - 14 * row, text)
        draw_rows(canvas, items, XS, 610, first_right=2)

    page = drawn_page(invoice)
    assert page.markdown.split("\n\n")[:2] == ["\n".join(left), "\n".join(right)]
    assert tables_of(page) == [items]


def test_a_table_of_words_is_not_taken_for_blocks():
    rows = [["Name", "Role"], ["Ann Pell", "Chair"], ["Tom Wick", "Treasurer"], ["Eve Marsh", "Clerk"]]
    assert tables_of(drawn_page(lambda canvas: draw_rows(canvas, rows, [50, 350], 700))) == [rows]


@pytest.mark.parametrize("seed", range(20))
def test_no_word_is_lost_or_made_up_wherever_words_and_rules_are(seed):
    rng = random.Random(seed)
    places = rng.sample([(x, y) for x in range(30, 540, 64) for y in range(500, 780, 14)], rng.randrange(1, 140))
    words = [rng.choice(["{}.5", "w{}", "Item{}", "{}7"]).format(number) for number in range(len(places))]

    def scatter(canvas):
        canvas.setFont("Helvetica", 9)
        for (x, y), word in zip(places, words):
            canvas.drawString(x + rng.choice([0, 0, 17]), y, word)
        for _ in range(seed % 4 * 12):
            x, y = 26 + 64 * rng.randrange(8), 497 + 14 * rng.randrange(20)
            canvas.rect(x, y, 64 * rng.randrange(4), 14 * rng.randrange(9))

    page = drawn_page(scatter)
    assert {page.markdown[anchor.start : anchor.end] for anchor in page.anchors} == set(words)


WORDS = ["Card", "Pell", "Cafe", "Ref", "88213", "order", "Harbour", "Ltd", "rent", "from", "INV-4471"]


def wrapped_ledger(seed):
    rng = random.Random(seed)
    rows = ledger(rng.randint(3, 12), seed)
    for row in [rows[0], *rows[3:]]:  # two plain rows show how far apart rows are
        lines = [" ".join(rng.choices(WORDS, k=rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2, 3]))]
        row[1] = "Paid " + "\n".join(lines)
    return rows


def assert_one_table(data, rows):
    (page,) = read(data).pages
    tables = [[[cell.replace("<br>", " ") for cell in row] for row in table] for table in tables_of(page)]
    assert tables == [[[cell.replace("\n", " ") for cell in row] for row in rows]]


@pytest.mark.parametrize("valign", ["TOP", "MIDDLE", "BOTTOM"])
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("first_column", "padding"), [(0, 0), (0, 3), (1, 3)])
def test_the_lines_of_a_cell_stay_in_their_row(first_column, padding, style, valign):
    commands = [("VALIGN", (0, 0), (-1, -1), valign), ("ALIGN", (-3, 0), (-1, -1), "RIGHT"), *STYLES["ruled head"][1:]]
    commands += [(side, (0, 0), (-1, -1), padding) for side in ("TOPPADDING", "BOTTOMPADDING")]
    for seed in range(4):
        rows = [row[first_column:] for row in [HEAD, *wrapped_ledger(seed)]]
        widths = [60, 170, 65, 65, 65][first_column:]
        assert_one_table(built(Table(rows, widths, style=[*commands, *STYLES[style]])), rows)


@pytest.mark.parametrize("rows", [[HEAD, *ledger(6, 0)], [["Name", "Town"], *([word, "Oban"] for word in WORDS[:3])]])
def test_a_table_that_is_drawn_column_by_column_keeps_its_rows(rows):
    def draw(canvas):
        for index, x in enumerate(XS[: len(rows[0])]):
            draw_rows(canvas, [[row[index]] for row in rows], [x], 760)

    assert tables_of(drawn_page(draw)) == [rows]


@pytest.mark.parametrize(("font", "padding"), [("Helvetica", 1), ("Helvetica", 2), ("Courier", 3)])
def test_columns_that_only_a_space_parts_stay_apart(font, padding):
    rows = [["Qty", "Code", "Item", "Amount"], ["12", "4471", "long bolts", "5 400,00"]]
    rows += [["3", "882", "nuts in a box", "1 600,00"], ["150", "100", "pins of steel", "1 050,00"]]
    commands = [(side, (0, 0), (-1, -1), padding) for side in ("LEFTPADDING", "RIGHTPADDING")]
    commands += [
        ("FONT", (0, 0), (-1, -1), font),
        ("ALIGN", (0, 1), (0, -1), "RIGHT"),
        ("ALIGN", (3, 0), (3, -1), "RIGHT"),
    ]
    assert_one_table(built(Table(rows, [40, 50, 150, 80], style=commands)), rows)


@pytest.mark.parametrize("valign", ["MIDDLE", "BOTTOM"])
def test_a_page_may_begin_with_a_wrapped_row_and_end_with_totals(valign):
    head = ["Qty", "Item", "Amount"]
    rows = [
        [str(n), f"Part {n}\n{'of a long and wide kind ' * (3 if n < 9 else 1)}\nIn stock", f"{n}.50"]
        for n in range(1, 21)
    ]
    total = ["", "Total due", "220.00"]
    commands = [
        ("VALIGN", (0, 0), (-1, -1), valign),
        ("ALIGN", (2, 0), (2, -1), "RIGHT"),
        ("ALIGN", (1, -1), (1, -1), "RIGHT"),
    ]
    first, second = read(built(Table([head, *rows, total], [40, 340, 70], style=commands))).pages
    ((_, *before),), ((carried, *after),) = tables_of(first), tables_of(second)
    assert carried == head
    assert before + after == [[" ".join(cell.split()) for cell in row] for row in [*rows, total]]


def test_the_head_of_a_table_is_no_part_of_the_addresses_above_it():
    rows = [
        ["Qty", "Item", "Amount"],
        *([str(n), "A line that is long enough to pass the middle " * 2, f"{n}.50"] for n in (1, 2, 3)),
    ]
    blocks = [
        ["Orrin Timber Ltd", "Invoice no: 4471"],
        ["4 Quay Road", "Date: 3 May 2031"],
        ["Oban PA34 4LJ", "Due: 2 June 2031"],
    ]

    def draw(canvas):
        canvas.setFont("Helvetica", 10)
        for column, x in enumerate((50, 450)):
            draw_rows(canvas, [[line[column]] for line in blocks], [x], 780, step=12)
        draw_rows(canvas, rows, [50, 80, 545], 732, step=15, first_right=2)

    page = drawn_page(draw)
    assert tables_of(page) == [[[cell.strip() for cell in row] for row in rows]]
    assert page.markdown.startswith("Orrin Timber Ltd\n4 Quay Road\nOban PA34 4LJ\n\nInvoice no: 4471\n")


def test_a_page_is_pictured_if_two_names_stand_over_one_column():
    def draw(canvas):
        canvas.setFont("Helvetica", 10)
        draw_rows(canvas, [["Item", "Paid out", "Paid in", "Balance"]], [50, 410, 470, 540], 760, first_right=1)
        draw_rows(
            canvas, [["Rent", "41.19", "72.60"], ["Fuel", "4,472.67", "254.95"]], [50, 470, 540], 744, first_right=1
        )
        draw_rows(canvas, [["Subtotal", "327.55"], ["Total due", "327.55"]], [441, 540], 712, first_right=0)

    page = drawn_page(draw)
    assert page.needs_picture or tables_of(page)[0][1] == ["Rent", "", "41.19", "72.60"]
