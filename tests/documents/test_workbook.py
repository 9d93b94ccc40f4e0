"""Excel's cells, which documents and tables read alike."""

import datetime
import io
import re
from decimal import Decimal

import openpyxl
from hypothesis import given
from hypothesis import strategies as st
from media_files import DOCUMENTS, parts_in, zipped
from openpyxl.utils.datetime import MAC_EPOCH

from qwenlet import read_document
from qwenlet.documents.number_formats import cell_text
from qwenlet.tables.read import TableSource

ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
WEIGHT = '[>=1000]0.0," kg";0" g"'
PHONE = "[<=9999999]###-####;(###) ###-####"
AS_EXCEL_SHOWS = [
    (1200.5, '"€"#,##0.00', "€1,200.50"),
    (1200.5, "#,##0.00\\ [$€-407]", "1,200.50 €"),
    (-1200.5, "[$CHF-807] #,##0.00", "-CHF 1,200.50"),
    (3, 'General" boxes"', "3 boxes"),
    (50, '0.00" CR";0.00" DR"', "50.00 CR"),
    (-50, '0.00" CR";0.00" DR"', "50.00 DR"),
    (-50, '[>=0]0" over";0" under"', "50 under"),
    (-0.05, "▲0%;▼0%", "▼5%"),
    (500, WEIGHT, "500 g"),
    (1500, WEIGHT, "1.5 kg"),
    (2_500_000, '0.0,,"M"', "2.5M"),
    (12, '0";"', "12;"),
    (12, '0"%"', "12%"),
    (0.155, "0.00%", "15.50%"),
    (12345678, "000-00-0000", "012-34-5678"),
    (5551234, PHONE, "555-1234"),
    (2125551234, PHONE, "(212) 555-1234"),
    (417, "00000", "00417"),
    (1200.5, "0.00", "1200.50"),
    (0.1 + 0.2, "General", "0.3"),
    (7, "@", "7"),
    ("A7", '"No. "@', "No. A7"),
]
WITH_NOTHING_LOST = [
    (-450, "#,##0.00;[Red]#,##0.00", "-450.00"),
    (-450, '0" kg";[Red]0"kg"', "-450kg"),
    (-450, '0;[Red]0" €"', "-450 €"),
    (-450, "0.00;0.00-", "-450.00"),
    (-0.25, "0%;(0%)", "-25%"),
    (-5000, WEIGHT, "-5000 g"),
    (0, "0;-0;;@", "0"),
    (-1200.5, ACCOUNTING, "-$1,200.50"),
    (0, ACCOUNTING, "$0.00"),
    (1200.567, "$#,##0.00", "$1,200.567"),
    (1234.567, "#,##0", "1234.567"),
    (2_512_345, '0.0,,"M"', "2.512345M"),
    (2_512_345, "#,##0,", "2512345"),
    (1, '"Yes";;"No"', "Yes (1)"),
    (1.3, '# ?/8" in"', "1.3 in"),
    (12.5, "0.00 USD", "12.50 USD"),
    (1234567890123456, "General", "1234567890123456"),
    (1500, "0.00E+00", "1500"),
    (4e-7, "General", "0.0000004"),
    (1e300, "0.00", "1e+300"),
    (46082, "dd/mm/yy", "2026-03-01"),
    (46082.5, "dd/mm/yy", "2026-03-01 12:00:00"),
    (1.25, "[h]:mm", "30:00:00"),
    (-0.25, "[h]:mm", "-6:00:00"),
    (1e9, "dd/mm/yy", "1000000000"),
]
CASES = AS_EXCEL_SHOWS + WITH_NOTHING_LOST


def saved(book):
    book.save(file := io.BytesIO())
    return file


def test_documents_and_tables_give_a_cell_alike(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["value"])
    for number, (value, number_format, _) in enumerate(CASES, 2):
        book.active.cell(number, 1, value).number_format = number_format
    book.save(path := tmp_path / "cells.xlsx")
    expected = [text for _, _, text in CASES]
    (table,) = TableSource([path]).open(["value"])
    assert [row.get("value") for row in table.rows()] == expected
    assert read_document(path).pages[0].markdown.splitlines()[2:] == [f"| {text} |" for text in expected]


SECTION = st.tuples(
    st.sampled_from(["", "[Red]", "[<0]", "[>=100]", "[<-5]", "[=1]"]),
    st.sampled_from(["", "0", "#,##0.00", "(0.0)", "-0", "General", '"-"??', "0.00E+00", "# ?/?", "#,##0,", "$0"]),
).map("".join)


@given(st.decimals(-(10**9), 10**9, places=4), st.lists(SECTION, min_size=1, max_size=4).map(";".join))
def test_no_format_changes_a_number(value, number_format):
    assert Decimal(re.sub("[$,()]", "", cell_text(float(value), number_format))) == value


@given(st.floats(), st.text('0#?.,;%"\\[]<=E+/_*@dh: ', max_size=12))
def test_any_format_gives_some_text(value, number_format):
    assert cell_text(value, number_format)


def test_a_sheet_leaves_out_what_is_hidden_or_empty():
    book = openpyxl.Workbook()
    book.epoch = MAC_EPOCH
    cells = {"C3": "due", "D3": "Secret", "E3": "a|b\nc", "C4": "Secret", "C5": datetime.date(2026, 3, 1), "XFD9999": 1}
    for name, value in cells.items():
        book.active[name] = value
    book.active.column_dimensions["D"].hidden = book.active.row_dimensions[4].hidden = True
    assert read_document(saved(book).getvalue()).markdown.splitlines() == [
        "| due | a\\|b<br>c |  |",
        "| --- | --- | --- |",
        "| 2026-03-01 |  |  |",
        "|  |  |  |",
        "|  |  | 1 |",
    ]


def test_cells_as_other_programs_write_them():
    cells = """<x:c t="inlineStr"><x:is><x:r><x:t>Oak</x:t></x:r><x:r><x:t>_x0020_beam</x:t></x:r><x:rPh><x:t>o</x:t>
    </x:rPh></x:is></x:c><x:c/><x:c t="e"><x:v>#N/A</x:v></x:c><x:c t="d"><x:v>2026-03-01T00:00:00</x:v></x:c>"""
    sheet = f"""<x:worksheet xmlns:x="http://purl.oclc.org/ooxml/spreadsheetml/main">
    <x:sheetData><x:row>{cells}</x:row></x:sheetData></x:worksheet>"""
    box = """<xml><v:shape id="a"><v:textbox><div>Paid<br></div></v:textbox><x:ClientData ObjectType="Checkbox">
    <x:Anchor>1, 0, 4, 2, 2, 0, 5, 0</x:Anchor><x:Checked>1</x:Checked></x:ClientData></v:shape></xml>"""
    parts = parts_in(saved(openpyxl.Workbook())) | {"xl/worksheets/sheet1.xml": sheet, "xl/drawings/a.vml": box}
    first, *_, last = read_document(zipped(parts)).markdown.splitlines()
    assert (first, last) == ("| Oak beam | #N/A | 2026-03-01 |", "[Check box] [x] Paid (row 5)")


def test_an_old_workbook_reads_like_a_new_one():
    document = read_document(DOCUMENTS / "balances.xls")
    rows = ["| Wick Dairy | -450.00 |", "| Wick Dairy | 12.345 kg |", "| Due | 2026-03-01 |"]
    assert document.pages[0].markdown.splitlines() == ["| customer | balance |", "| --- | --- |", *rows]
    assert "'Old'" in document.notices[0] and "rows or columns" in document.notices[1]
