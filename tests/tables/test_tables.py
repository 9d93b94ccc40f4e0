"""Tables as people save them, and results as spreadsheets read them."""

import csv
import datetime
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qwenlet
from qwenlet.tables.grids import records
from qwenlet.tables.read import TableSource
from qwenlet.tables.write import write_records

ROWS = [["007", "Café, s'il vous plaît"], ["010", 'two\nlines; "quoted"'], ["011", "plain"]]


def as_csv(rows, separator=",", ending="\n"):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue().replace("\n", ending)


def read(path, columns=("id", "text"), **how):
    rows = [row for table in TableSource([path], **how).open(columns) for row in table.rows()]
    return [row.error or [row.get(name) for name in columns] for row in rows]


CLEAN = as_csv([["id", "text"], *ROWS])
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 tabs": as_csv([["id", "text"], *ROWS], "\t", "\r\n").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "windows semicolons": as_csv([["id", "text"], *ROWS], ";", "\r\n").encode(),
    "old mac": as_csv([["id", "text"], *ROWS], ending="\r").encode(),
    "declared": ("sep=|\n" + as_csv([["id", "text"], *ROWS], "|")).encode(),
    "title": ("Text\nExported today, by hand\n\n" + CLEAN).encode(),
    "empty rows": as_csv([["", ""], ["id", "text"], [], ROWS[0], ["", ""], *ROWS[1:], [" "]]).encode(),
    "case and padding": as_csv([[" ID", "Text ", ""], *[[*row, ""] for row in ROWS]]).encode(),
    "two files joined": (as_csv([["id", "text"], ROWS[0]]) + "\ufeff" + as_csv([["id", "text"], *ROWS[1:]])).encode(),
    "json lines": "\r\n\r\n".join(json.dumps({"ID": a, "text": b}) for a, b in ROWS).encode("utf-16"),
    "json array": json.dumps([{"id": a, "text": b} for a, b in ROWS], indent=2).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name, tmp_path):
    (path := tmp_path / ("rows.json" if "json" in name else "rows.csv")).write_bytes(SAVED[name])
    assert read(path) == ROWS


def test_an_old_encoding_is_found_even_far_into_the_file(tmp_path):
    text = "今日は東京で会議があります。資料を送ってください。"
    rows = "id,text\n" + f"1,{'x' * 1000}\n" * 1100 + f"2,{text}\n"
    (path := tmp_path / "rows.csv").write_bytes(rows.encode("cp932"))
    assert read(path)[-1] == ["2", text]


def test_an_encoding_that_is_not_sure_is_asked_for(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes("id,text\n1,Please call Michał about it\n".encode("cp1250"))
    with pytest.raises(qwenlet.Error, match="--encoding"):
        read(path)
    assert read(path, encoding="cp1250") == [["1", "Please call Michał about it"]]


def test_a_workbook_gives_cells_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "nothing here"])
    sheet = book.create_sheet("Data")
    for row in (["Report"], [], ["ID", "Text"], [7, datetime.datetime(2026, 3, 1)], [], ["010", 0.25], [3.0, 1.5]):
        sheet.append(row)
    sheet["A4"].number_format, sheet["B6"].number_format = "00000", "0%"
    book.save(path := tmp_path / "rows.xlsx")
    assert read(path) == [["00007", "2026-03-01"], ["010", "25%"], ["3", "1.5"]]


def test_parquet_keeps_its_types(tmp_path):
    table = pyarrow.table({"id": [1, 2], "text": [datetime.date(2026, 3, 1), None]})
    pyarrow.parquet.write_table(table, path := tmp_path / "rows.parquet")
    assert read(path) == [[1, "2026-03-01"], [2, None]]


def test_a_bad_line_spoils_only_itself(tmp_path):
    (path := tmp_path / "rows.csv").write_text('id,text\n1,"open\n2,fine\n3,a,b\n4,"Great" value\n5, "at, last"\n')
    first, second, third, *rest = read(path)
    assert "quote is not closed" in first and "3 cells under 2 columns" in third
    assert [second, *rest] == [["2", "fine"], ["4", '"Great" value'], ["5", "at, last"]]


def test_one_column_keeps_its_commas(tmp_path):
    (path := tmp_path / "rows.csv").write_text("text\nyes, please\nno; thanks\n")
    assert read(path, ["text"]) == [["yes, please"], ["no; thanks"]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no rows"),
        (b"```csv\na,b\n1,2\n```\n", "Markdown fence"),
        (b"id,text\n", "no rows"),
        (b"PK\x03\x04 cut off", "damaged"),
        (b"PAR1 cut off", "damaged"),
        (b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
        (bytes(range(256)), "neither text"),
        (b'{"a":' * 100_000, "line 1: It is not valid JSON"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_table_is_named_as_such(data, message, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(data)
    with pytest.raises(qwenlet.Error, match=message):
        read(path)


CELL = st.text('ab,;\t|"\n é', max_size=6)


@given(st.lists(st.lists(CELL, min_size=2, max_size=2), max_size=5), st.sampled_from(",;\t|"))
def test_what_the_csv_module_quotes_is_read_back(rows, separator):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
    assert [cells for _, cells in records(io.StringIO(out.getvalue()), separator)] == rows


@given(st.lists(st.text('a,"', max_size=6), max_size=6))
def test_no_line_vanishes_whatever_its_quotes(lines):
    numbered = [f"<{number}>,{line}\n" for number, line in enumerate(lines)]
    found = list(records(numbered, ","))
    for number in range(len(lines)):
        assert any(start == number + 1 or f"<{number}>" in str(cells) for start, cells in found)


def test_a_given_encoding_is_used(tmp_path):
    (path := tmp_path / "rows.csv").write_bytes("id,text\n1,ğ\n".encode("cp1254"))
    assert read(path, encoding="cp1254") == [["1", "ğ"]]


def test_rows_above_the_header_and_cells_under_no_title_are_not_lost_in_silence(tmp_path, caplog):
    (path := tmp_path / "rows.csv").write_text("Report,March\nid,,text\n1,note,a\n")
    assert read(path, ["id", "text", "column 2"]) == [["1", "a", "note"]]
    assert "the header is row 2" in caplog.text


def test_merged_cells_fill_their_rows_but_a_merged_title_is_no_header(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    for row in (["Text"], ["id", "text", "note"], [1, "a", "x"], [2, None, None], [3, "tall", "y"], [], [4, "wide"]):
        sheet.append(row)
    for cells in ("A1:C1", "B3:C4", "A5:A6", "B5:B6", "B7:C7"):
        sheet.merge_cells(cells)
    book.save(path := tmp_path / "rows.xlsx")
    assert read(path, ["id", "text", "note"]) == [
        ["1", "a", "a"],
        ["2", "a", "a"],
        ["3", "tall", "y"],
        ["4", "wide", "wide"],
    ]


def test_excel_output_keeps_types_and_holds_no_formula(tmp_path, caplog):
    values = ["=1+1", "#N/A", "007", 1.5, True, 10**17 + 1, ["a"], "bell\x07"]
    write_records(path := tmp_path / "out.xlsx", lambda: ({"value": value} for value in values))
    cells = [cell for (cell,) in openpyxl.load_workbook(path).active.iter_rows(min_row=2)]
    assert [cell.value for cell in cells] == ["=1+1", "#N/A", "007", 1.5, True, str(10**17 + 1), '["a"]', "bell\ufffd"]
    assert [cell.data_type for cell in cells[:2]] == ["s", "s"]
    assert "control characters replaced" in caplog.text


def test_text_in_csv_output_is_never_a_formula(tmp_path):
    values = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-5", -5, "007", "a=b"]
    write_records(path := tmp_path / "out.csv", lambda: ({"=name": value} for value in values))
    cells = [cell for (cell,) in csv.reader(path.open(encoding="utf-8-sig", newline=""))]
    assert cells == ["'=name", *(f"'{value}" for value in values[:6]), "-5", "-5", "007", "a=b"]


def test_parquet_output_has_a_type_for_each_column(tmp_path):
    rows = [{"n": 1, "x": 1, "mixed": 1, "end": None}, {"n": None, "x": 1.5, "late": [1], "mixed": "a", "end": True}]
    write_records(path := tmp_path / "out.parquet", lambda: iter(rows))
    assert pyarrow.parquet.read_table(path).to_pydict() == {
        "n": [1, None],
        "x": [1.0, 1.5],
        "late": [None, "[1]"],
        "mixed": ["1", "a"],
        "end": [None, True],
    }
