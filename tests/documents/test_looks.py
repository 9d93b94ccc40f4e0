"""Every format gives text as a reader sees it: without what is invisible, and with raised and struck text marked.

`resaved.zip` holds the files that `word_file`, `slides_file` and `workbook_file` make, as LibreOffice 7.4 saves them in
the other formats. So one expectation serves them all.
"""

import io
import re

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media_files import DOCUMENTS, parts_in, zipped
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from openpyxl.formatting.rule import FormulaRule
from openpyxl.styles import Font, PatternFill
from openpyxl.styles.colors import Color

from qwenlet import read_document
from qwenlet.documents.pages import INVISIBLE_LEFT_OUT, ReadOptions
from qwenlet.documents.reader import pages_of
from qwenlet.documents.seen.looks import Look, RunMarker, with_marks
from qwenlet.jobs.journal import journal_path
from qwenlet.tables.read import TableSource

RESAVED = parts_in(DOCUMENTS / "resaved.zip")
WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
MARKED = ["10^5 cells", "H_2O", "EUR 450^{1}25", "~~ninety~~ thirty"]


def assert_seen(document, pieces):
    assert [piece for piece in pieces if piece not in document.markdown] == []
    assert re.findall(r"secret\w*", document.markdown) == []
    assert any(notice.endswith(INVISIBLE_LEFT_OUT) for notice in document.notices)


@pytest.mark.parametrize(
    ("name", "pieces", "absent", "notice"),
    [
        ("red-negative.xlsx", ["| Wick Dairy | -450.00 |"], [], ""),
        ("format-sections.xlsx", ["500 g", "50.00 DR", "1234.567"], ["500.0 kg", "-50"], "Hidden rows"),
        ("raised-digits.docx", ["10^5", "40^1"], ["105", "401"], ""),
        ("superscript-and-hidden.docx", ["450^1"], ["4501", "700"], "cannot see"),
        ("hidden-slide.pptx", ["List price 900"], ["Page 2]\n#"], "page 2: A hidden slide is left out"),
    ],
)
def test_values_that_once_looked_right(name, pieces, absent, notice):
    document = read_document(DOCUMENTS / name)
    assert [piece for piece in pieces + absent if piece in document.markdown] == pieces
    assert notice in " ".join(document.notices) and bool(document.notices) == bool(notice)


LOOKS = st.sampled_from([Look(), Look(script="raised"), Look(script="lowered"), Look(is_struck=True)])


@given(st.lists(st.tuples(st.text("0123456789", min_size=1, max_size=3), LOOKS), max_size=6))
def test_digits_of_different_looks_never_join(runs):
    numbers = []
    for index, (digits, look) in enumerate(runs):
        numbers.append(numbers.pop() + digits if index and runs[index - 1][1] == look else digits)
    assert re.findall(r"\d+", with_marks("".join(RunMarker().shown(*run) for run in runs))) == numbers


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def line(*runs, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{''.join(runs)}</w:p>"


def word_file():
    raised = '<w:vertAlign w:val="superscript"/>'
    white = '<w:color w:val="FFFFFF"/>'
    navy = '<w:shd w:val="clear" w:color="auto" w:fill="000080"/>'
    black = '<w:shd w:val="clear" w:color="auto" w:fill="000000"/>'
    cells = [(navy, run("white in a dark cell", white)), (black, run("automatic in a black cell"))]
    row = "".join(f"<w:tc><w:tcPr>{shading}</w:tcPr>{line(text)}</w:tc>" for shading, text in cells)
    body = [
        line(run("~~~~~~")),
        line(run("Terms"), properties='<w:pStyle w:val="Heading1"/>'),
        line(run("10"), run("5", raised), run(" cells of H"), run("2", '<w:vertAlign w:val="subscript"/>'), run("O")),
        line(run("EUR 450"), run("1", '<w:rStyle w:val="Note"/>'), run("25 "), run("bold", "<w:b/><w:i/>")),
        line(run("ninety", "<w:dstrike/>"), run(" thirty"), run(" 7"), run("3", '<w:position w:val="8"/>')),
        line(run("# of seats")),
        line(run("Fee"), '<w:del w:id="1" w:author="A"><w:r><w:delText>secret0</w:delText></w:r></w:del>'),
        line(run("A"), run("secret1", "<w:vanish/>"), run("secret2", '<w:rStyle w:val="Child"/>'), run("B")),
        line(run("secret3"), run("shown again", '<w:vanish w:val="0"/>'), properties='<w:pStyle w:val="Aside"/>'),
        line(run("secret4", white), run("secret5", '<w:sz w:val="2"/>'), run("secret6", '<w:color w:val="FAFAFA"/>')),
        line(run("Pay "), run("secret7", '<w:highlight w:val="black"/>'), run("secret8", black), run(" now")),
        line(run("white on a dark line", white), properties=navy),
        f'<w:tbl><w:tblGrid><w:gridCol w:w="3000"/><w:gridCol w:w="3000"/></w:tblGrid><w:tr>{row}</w:tr></w:tbl>',
        line(),
        f"<w:tbl><w:tr><w:tc>{line(run('secret9', white))}</w:tc></w:tr></w:tbl>",
        line(run("Signed"), "<w:r><w:br/></w:r>", run("------")),
        line(run("End")),
    ]
    style = '<w:style w:type="{0}" w:styleId="{1}"><w:name w:val="{1}"/>{2}</w:style>'
    styles = [
        style.format("character", "Note", f"<w:rPr>{raised}</w:rPr>"),
        style.format("character", "Parent", "<w:rPr><w:vanish/></w:rPr>"),
        style.format("character", "Child", '<w:basedOn w:val="Parent"/>'),
        style.format("paragraph", "Aside", "<w:rPr><w:vanish/></w:rPr>"),
    ]
    parts = parts_in(DOCUMENTS / "contract.docx")
    parts["word/document.xml"] = f"<w:document {WORD}><w:body>{''.join(body)}</w:body></w:document>"
    parts["word/styles.xml"] = parts["word/styles.xml"].decode().replace("</w:styles>", "".join(styles) + "</w:styles>")
    return zipped(parts)


@pytest.mark.parametrize("ending", ["docx", "doc", "odt", "rtf"])
def test_a_text(ending):
    document = read_document(RESAVED.get(f"text.{ending}") or word_file())
    kept = ["shown again", "white on a dark line", "white in a dark cell", "automatic in a black cell"]
    bar = "Pay [blacked out] now" if ending != "doc" else "Pay "
    assert_seen(document, [*MARKED, *kept, bar, "25 bold\n", "7^3", "\nAB\n"])
    (page,) = document.pages
    assert page.place(page.markdown.index("End"), len(page.markdown)).headings == ["Terms"]


def test_a_text_s_theme_colors_backdrops_and_hidden_footnotes():
    backdrop = '<w:r><w:pict><w:rect style="position:absolute;z-index:-1"/></w:pict></w:r>'
    body = [
        line(run("secret1", '<w:color w:val="000000" w:themeColor="background1"/>')),
        line(run("Fee"), '<w:r><w:rPr><w:vanish/></w:rPr><w:footnoteReference w:id="2"/></w:r>'),
        line(backdrop, run("Cover", '<w:color w:val="FFFFFF"/>')),
    ]
    parts = parts_in(DOCUMENTS / "contract.docx")
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/footnotes"
    relation = f'<Relationship Id="notes" Type="{kind}" Target="footnotes.xml"/></Relationships>'
    relations = "word/_rels/document.xml.rels"
    parts[relations] = parts[relations].decode().replace("</Relationships>", relation)
    note = f'<w:footnote w:id="2">{line(run("secret2"))}</w:footnote>'
    parts["word/footnotes.xml"] = f"<w:footnotes {WORD}>{note}</w:footnotes>"
    parts["word/document.xml"] = f"<w:document {WORD}><w:body>{''.join(body)}</w:body></w:document>"
    assert_seen(read_document(zipped(parts)), ["Fee\n", "Cover"])


def test_a_text_box_has_its_own_ground():
    spaces = {"mc": "openxmlformats.org/markup-compatibility/2006", "a": "openxmlformats.org/drawingml/2006/main"}
    spaces["wps"] = "microsoft.com/office/word/2010/wordprocessingShape"
    declared = " ".join(f'xmlns:{prefix}="http://schemas.{address}"' for prefix, address in spaces.items())
    box = """<w:r><mc:AlternateContent><mc:Choice Requires="wps"><w:drawing><wps:wsp><wps:spPr>{}</wps:spPr><wps:txbx>
    <w:txbxContent>{}</w:txbxContent></wps:txbx></wps:wsp></w:drawing></mc:Choice></mc:AlternateContent></w:r>"""
    boxes = [("000080", "kept"), ("bg1", "secret")]
    body = line(*(box.format(solid(fill), line(run(text, '<w:color w:val="FFFFFF"/>'))) for fill, text in boxes))
    parts = parts_in(DOCUMENTS / "contract.docx")
    parts["word/document.xml"] = f"<w:document {WORD} {declared}><w:body>{body}</w:body></w:document>"
    document = read_document(zipped(parts))
    assert_seen(document, [])
    assert document.markdown == "kept"


def solid(color):
    kind = "srgbClr" if color.isupper() or color.isdigit() else "schemeClr"
    return f'<a:solidFill><a:{kind} val="{color}"/></a:solidFill>'


def span(text, attributes="", inner=""):
    return f"<a:r><a:rPr {attributes}>{inner}</a:rPr><a:t>{text}</a:t></a:r>"


def shape(row, text="", fill="<a:noFill/>", attributes="", width=300):
    frame = f'<a:off x="0" y="{row * 40 * 12700}"/><a:ext cx="{width * 12700}" cy="{36 * 12700}"/>'
    return f"""<p:sp><p:nvSpPr><p:cNvPr id="{row + 100 + width}" name="" {attributes}/><p:cNvSpPr/><p:nvPr/></p:nvSpPr>
    <p:spPr><a:xfrm>{frame}</a:xfrm><a:prstGeom prst="rect"/>{fill}</p:spPr>
    <p:txBody><a:bodyPr/><a:p>{text}</a:p></p:txBody></p:sp>"""


def slides_file():
    """Its second slide is hidden."""
    raised = 'baseline="30000"'
    shapes = [
        shape(0, span("10") + span("5", raised) + span(" cells of H") + span("2", 'baseline="-25000"') + span("O")),
        shape(1, span("EUR 450") + span("1", raised) + span("25")),
        shape(2, span("ninety", 'strike="sngStrike"') + span(" thirty")),
        shape(3, span("secret1"), attributes='hidden="1"'),
        shape(4, span("secret2", inner=solid("bg1")) + span("secret3", 'sz="100"')),
        shape(5, span("white in a dark box", inner=solid("FFFFFF")), solid("000080")),
        shape(6, fill=solid("000080"), width=400) + shape(6, span("white over a dark box", inner=solid("bg1"))),
        shape(7, span("secret4")) + shape(7, fill=solid("FFFFFF"), width=400),
        shape(8, span("secret5")) + shape(8, fill=solid("000000"), width=100),
        shape(9, span("Pay ") + span("secret6", inner='<a:highlight><a:srgbClr val="000000"/></a:highlight>')),
        shape(40, span("secret7")),
    ]
    parts = parts_in(DOCUMENTS / "hidden-slide.pptx")
    for number, own in ((1, shapes), (2, [shape(0, span("secret8"))])):
        part = f"ppt/slides/slide{number}.xml"
        parts[part] = re.sub("<p:sp>.*</p:sp>", "".join(own), parts[part].decode(), flags=re.DOTALL)
    return zipped(parts)


@pytest.mark.parametrize("ending", ["pptx", "odp"])
def test_slides(ending):
    document = read_document(RESAVED.get(f"slides.{ending}") or slides_file())
    assert_seen(document, [*MARKED, "white in a dark box", "white over a dark box", "Pay [blacked out]"])
    assert [(page.place(0, 1).page, bool(page.content)) for page in document.pages] == [(1, True), (2, False)]


def test_old_slides_say_what_cannot_be_told():
    document = read_document(RESAVED["slides.ppt"])
    assert [piece for piece in MARKED[:3] if piece not in document.pages[0].markdown] == []
    assert [secret for secret in ("secret1", "secret3", "secret8") if secret in document.markdown] == []
    said = " ".join(document.notices)
    assert "page 2: A hidden slide" in said and "has the colour of its ground" in said


def workbook_file():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Stock"
    sheet.append(["item", "aside", "value"])
    rich = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "5"))
    white = CellRichText("Oak ", TextBlock(InlineFont(color="FFFFFFFF"), "secret2"))
    cells = [
        (rich, {}),
        (white, {}),
        (90, {"font": Font(strike=True)}),
        (777, {"number_format": ";;;"}),
        ("secret3", {"number_format": ";;;"}),
        ("secret4", {"font": Font(color=Color(theme=0))}),
        ("secret5", {"font": Font(color="000000"), "fill": PatternFill("solid", "000000")}),
        ("white on dark", {"font": Font(color="FFFFFF"), "fill": PatternFill("solid", "000080")}),
        (-450, {"number_format": "0.00;[Red]0.00"}),
        ("secret6", {}),
    ]
    for number, (value, style) in enumerate(cells, 2):
        sheet.append([f"r{number}", "secret1", value])
        for name, setting in style.items():
            setattr(sheet.cell(number, 3), name, setting)
    sheet.column_dimensions["B"].hidden = sheet.row_dimensions[11].hidden = True
    sheet["C11"].comment = Comment("secret7", "")
    old = book.create_sheet("Old")
    old.sheet_state = "hidden"
    old["A1"] = "secret8"
    old["A1"].comment = Comment("secret9", "")
    book.save(file := io.BytesIO())
    return file.getvalue()


CELLS = ["10^5", "Oak", "~~90~~", "", "", "", "[blacked out]", "white on dark", "-450"]


@pytest.mark.parametrize("ending", ["xlsx", "xls", "ods"])
def test_a_workbook_and_the_places_of_its_cells(ending):
    data = RESAVED.get(f"cells.{ending}") or workbook_file()
    assert_seen(read_document(data), [f"| r{number} | {text}" for number, text in enumerate(CELLS, 2)] + ["r5 |  |"])
    (page,) = pages_of(io.BytesIO(data), ReadOptions(None, places=True))
    texts = {anchor.cell: page.markdown[anchor.start : anchor.end] for anchor in page.anchors}
    assert [texts.get(cell) for cell in ("A1", "B1", "C1", "C2", "A10")] == ["item", None, "value", "10^5", "r10"]
    start = page.markdown.index("on dark")
    place = page.place(start, start + 7)
    assert (place.sheet, place.cell, place.headings) == ("Stock", "C9", ["Stock"])


def test_a_table_s_rows_are_those_of_the_document(tmp_path, caplog):
    (path := tmp_path / "stock.xlsx").write_bytes(workbook_file())
    (table,) = TableSource([path]).open(["item"])
    assert [row.get("value").removesuffix(".00") for row in table.rows()] == CELLS
    assert table.columns == ["item", "value"]
    assert "Hidden rows or columns" in caplog.text and INVISIBLE_LEFT_OUT in caplog.text


def test_a_filter_in_a_job_s_output_deletes_no_row(tmp_path):
    (path := tmp_path / "out.xlsx").write_bytes(workbook_file())
    journal_path(path).touch()
    (table,) = TableSource([path]).open(["item"])
    assert [row.get("value") for row in table.rows()][2::7] == ["90", "secret6"]


def test_white_cells_stay_where_a_condition_may_fill_them():
    book = openpyxl.Workbook()
    book.active["A1"] = "Late"
    book.active["A1"].font = Font(color="FFFFFF")
    book.active.conditional_formatting.add("A1:A9", FormulaRule(["1"], fill=PatternFill(bgColor="800000")))
    book.save(file := io.BytesIO())
    assert read_document(file.getvalue()).markdown.startswith("| Late |")


SHEET = """:root {--paper: #fff} .gone, #other > i {display: none} .gone.back {display: block} .dark {background: navy}
@media (max-width: 600px) {.wide {display: none}} @media screen {.read {position: absolute; left: -9999px}}
.up {vertical-align: super} .firm {visibility: hidden !important} p::after {display: none}"""
BODY = """<h1>Terms</h1><p>10<sup>5</sup> cells of H<sub>2</sub>O, EUR 450<span class="up">1</span>25</p>
<p><s>ninety</s> thirty <span style="text-decoration: line-through">old</span></p>
<div class="gone"><p>secret1 <a href="https://example.com/secret2">secret3</a></p><img alt="secret4" src="a.png"/></div>
<p class="gone back">kept1</p><p class="wide">kept2</p><p class="read">secret5</p><p hidden="">secret6</p>
<p class="firm" style="visibility: visible">secret7 <b style="visibility: visible">kept3</b></p>
<p style="color: var(--paper)">secret8</p><p style="color: transparent">secret9</p><p style="opacity: 0">secreta</p>
<div style="font-size: 0">secretb<p style="font-size: 14px">kept4</p></div><p style="FONT: 1px serif">secretc</p>
<div style="max-height: 0; overflow: hidden">secretd<p style="position: fixed">kept8</p></div>
<p>Pay <span style="background: black">secrete</span></p>
<div class="dark"><p style="color: white">kept5</p></div><p style="color: #fff; background: url(a.png)">kept6</p>
<table bgcolor="333333"><tr><td><font color="white">kept7</font></td></tr></table>
<pre># comment</pre><p># of seats</p><p>End&nbsp;</p>"""
PAGE = f"<html><head><style>{SHEET}</style></head><body>{BODY}</body></html>"
BOOK = {
    "mimetype": "application/epub+zip",
    "META-INF/container.xml": '<container><rootfiles><rootfile full-path="a/book.opf"/></rootfiles></container>',
    "a/book.opf": '<package xmlns="http://www.idpf.org/2007/opf"><manifest><item id="a" href="a.xhtml" '
    'media-type="application/xhtml+xml"/></manifest><spine><itemref idref="a"/></spine></package>',
    "a/a.xhtml": '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/><link rel="stylesheet" href="../s.css"/>'
    f"</head><body>{BODY}</body></html>",
    "s.css": SHEET,
}
MAIL = f"MIME-Version: 1.0\nSubject: Terms\nContent-Type: text/html\n\n{PAGE}"


@pytest.mark.parametrize("data", [PAGE.encode(), MAIL.encode(), zipped(BOOK)], ids=["html", "mail", "epub"])
def test_a_web_page(data):
    document = read_document(data)
    assert_seen(document, [*MARKED, "~~old~~", "Pay [blacked out]", *(f"kept{number}" for number in range(1, 9))])
    (page,) = document.pages
    assert page.place(page.markdown.index("End"), len(page.markdown)).headings == ["Terms"]


def test_white_text_stays_where_a_missing_style_sheet_may_darken_its_ground():
    document = read_document(b'<html><link rel=stylesheet href=a.css><div class=top><p style="color:#fff">Welcome')
    assert (document.markdown.strip(), document.notices) == ("Welcome", [])
