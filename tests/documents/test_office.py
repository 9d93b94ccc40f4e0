"""Word, PowerPoint, Excel, OpenDocument and EPUB files."""

import io

import openpyxl
import openpyxl.chart
import openpyxl.comments
import openpyxl.drawing.image
import pytest
from media_files import DOCUMENTS, parts_in, saved, zipped
from PIL import Image

import qwenlet
from qwenlet import read_document

PICTURE = saved(Image.new("RGB", (320, 256), "red"), "PNG")
WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
ODF = "urn:oasis:names:tc:opendocument:xmlns"


def paragraph(text):
    return f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"


def docx(body, **more):
    parts = parts_in(DOCUMENTS / "contract.docx")
    parts["word/document.xml"] = f"<w:document {WORD}><w:body>{body}</w:body></w:document>"
    return zipped(parts | {f"word/{name}.xml": f"<w:part {WORD}>{xml}</w:part>" for name, xml in more.items()})


def open_document(kind, body, **more):
    names = {"office": "office", "text": "text", "table": "table", "draw": "drawing"}
    spaces = " ".join(f'xmlns:{prefix}="{ODF}:{name}:1.0"' for prefix, name in names.items())
    content = f"""<office:document-content {spaces} xmlns:xlink="http://www.w3.org/1999/xlink">
    <office:body><office:{kind}>{body}</office:{kind}></office:body></office:document-content>"""
    return zipped({"mimetype": f"application/vnd.oasis.opendocument.{kind}", "content.xml": content, **more})


def test_headers_comments_and_tracked_changes():
    changed = "<w:p><w:del><w:r><w:delText>900</w:delText></w:r></w:del><w:ins><w:r><w:t>950</w:t></w:r></w:ins></w:p>"
    data = docx(changed, header1=paragraph("Ref. 2041"), footer1=paragraph("Draft"), comments=paragraph("Too high?"))
    document = read_document(data)
    assert document.markdown == "950\n\n[Header] Ref. 2041\n\n[Footer] Draft\n\n[Comment] Too high?"
    assert document.notices == ["The file: It has tracked changes, and is read as if they were accepted."]


def test_text_in_markup_that_the_parser_does_not_know_is_kept():
    document = read_document(docx(paragraph("Known") + f"<w:novelty>{paragraph('Penalty of 5%')}</w:novelty>"))
    assert "Penalty of 5%" in document.markdown


def test_powerpoint_slides_are_pages():
    parts = parts_in(DOCUMENTS / "deck.pptx")
    parts["ppt/slides/slide2.xml"] = parts["ppt/slides/slide1.xml"].replace(b"Plan", b"Risks")
    parts["ppt/slides/_rels/slide2.xml.rels"] = parts["ppt/slides/_rels/slide1.xml.rels"]
    kind = b"http://schemas.openxmlformats.org/officeDocument/2006/relationships/slide"
    relation = b'<Relationship Id="second" Type="%s" Target="slides/slide2.xml"/></Relationships>' % kind
    relations = "ppt/_rels/presentation.xml.rels"
    parts[relations] = parts[relations].replace(b"</Relationships>", relation)
    entry = b'<p:sldId id="999" r:id="second"/></p:sldIdLst>'
    parts["ppt/presentation.xml"] = parts["ppt/presentation.xml"].replace(b"</p:sldIdLst>", entry)
    assert read_document(zipped(parts), "2").markdown == "[Page 2]\n## Risks\n\n- Total due: 1,200.00 EUR"


def test_opendocument_slides_are_pages_even_when_empty():
    slide = "<draw:page><draw:frame><draw:text-box><text:p>{}</text:p></draw:text-box></draw:frame></draw:page>"
    data = open_document("presentation", slide.format("One") + "<draw:page/>" + slide.format("Three"))
    assert [(page.number, page.markdown) for page in read_document(data).pages] == [(1, "One"), (2, ""), (3, "Three")]


def test_a_diagram_is_said_to_be_only_its_text():
    (notice,) = read_document(open_document("presentation", "<draw:page><draw:g/></draw:page>")).notices
    assert notice.startswith("The file, page 1: A diagram is given only as its text.")


def test_a_picture_stands_in_its_place_and_a_linked_one_is_not_opened(tmp_path):
    (tmp_path / "own.png").write_bytes(saved(Image.new("RGB", (320, 256), "blue"), "PNG"))
    frame = '<text:p><draw:frame><draw:image xlink:href="{}"/></draw:frame></text:p>'
    body = f"<text:p>Before</text:p>{frame.format('a.png')}<text:p>After</text:p>"
    data = open_document("text", body + frame.format((tmp_path / "own.png").as_uri()), **{"a.png": PICTURE})
    document = read_document(data)
    before, _, picture, _, after = document.parts()
    assert (before, picture.getpixel((0, 0)), after) == ("Before\n\n[Picture 1]", (255, 0, 0), "After")
    assert "only linked is left out" in document.notices[0]


def test_an_opendocument_sheet_keeps_its_empty_cells():
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = [["Item", "Debit", "Credit"], ["Returns", "", "300"]]
    table = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in rows)
    markdown = read_document(open_document("spreadsheet", f"<table:table>{table}</table:table>")).markdown
    assert markdown == "| Item | Debit | Credit |\n| --- | --- | --- |\n| Returns |  | 300 |"


def test_an_opendocument_sheet_hides_no_sign_and_no_digit():
    cell = '<table:table-cell office:value-type="{}" office:value="{}"><text:p>{}</text:p></table:table-cell>'
    cells = [("float", -450, "450,00"), ("float", 1234.567, "1.235"), ("percentage", -0.25, "-25,0 %")]
    row = f"<table:table-row>{''.join(cell.format(*each) for each in cells)}</table:table-row>"
    markdown = read_document(open_document("spreadsheet", f"<table:table>{row}</table:table>")).markdown
    assert markdown.startswith("| -450 (shown as 450,00) | 1234.567 (shown as 1.235) | -25,0 % |")


def test_a_workbook_gives_or_names_all_that_it_holds():
    book = openpyxl.Workbook()
    sheet = book.active
    for row in [["Customer", "Total"], ["Fenwick", 1200.5], [None, 3], ["Secret", 4], ["Sum", "=SUM(B2:B4)"]]:
        sheet.append(row)
    sheet["B2"].number_format = '"€"#,##0.00'
    sheet["B2"].comment = openpyxl.comments.Comment("Paid late", "me")
    sheet.merge_cells("A2:A3")
    sheet.row_dimensions[4].hidden = True
    sheet.oddFooter.center.text = "Confidential"
    sheet.add_image(openpyxl.drawing.image.Image(io.BytesIO(PICTURE)))
    sheet.add_chart(openpyxl.chart.BarChart())
    book.create_sheet("March")["A1"] = "Planks"
    book.create_sheet("Old").sheet_state = "hidden"
    file = io.BytesIO()
    book.save(file)
    document = read_document(file.getvalue())
    pieces = ["| Fenwick | €1,200.50 |", "| Fenwick | 3 |", "# March", "[Comment on B2] Paid late", "Confidential"]
    assert [piece for piece in pieces if piece not in document.markdown] == []
    assert len(document.pictures) == 1
    said = " ".join(document.notices)
    assert [word for word in ("'Old'", "rows or columns", "no saved value", "A chart") if word not in said] == []


def test_an_epub_is_read_in_the_order_of_its_spine():
    chapter = '<html xmlns="http://www.w3.org/1999/xhtml"><body><h1>{}</h1></body></html>'
    items = "".join(f'<item id="{name}" href="{name}.xhtml" media-type="application/xhtml+xml"/>' for name in "ab")
    parts = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
        '<rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
        "book.opf": f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}</manifest>'
        '<spine><itemref idref="b"/><itemref idref="a"/></spine></package>',
        "a.xhtml": chapter.format("The end"),
        "b.xhtml": chapter.format("The start"),
    }
    assert read_document(zipped(parts)).markdown == "# The start\n\n# The end"


def test_an_archive_that_expands_enormously_is_refused():
    with pytest.raises(qwenlet.Error, match="too large once it is unpacked: 67 MiB"):
        read_document(docx(" " * 70_000_000))


def test_entities_neither_open_files_nor_expand(tmp_path):
    (tmp_path / "own.txt").write_text("lemon")
    levels = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(9))
    for entities in (f'<!ENTITY e9 SYSTEM "{(tmp_path / "own.txt").as_uri()}">', f'<!ENTITY e0 "lemon">{levels}'):
        body = f"<!DOCTYPE d [{entities}]><w:document {WORD}><w:body>{paragraph('&e9;')}</w:body></w:document>"
        with pytest.raises(qwenlet.Error, match=r"damaged.*Save it again") as refusal:
            read_document(zipped(parts_in(DOCUMENTS / "contract.docx") | {"word/document.xml": body}))
        assert "lemon" not in str(refusal.value)
