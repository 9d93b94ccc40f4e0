"""Documents as offices have them, in which the right passage is easily taken for its neighbour."""

import openpyxl
from helpers import DATA

CASES = DATA / "cases/search"


def test_a_word_section_is_found_under_its_own_heading(search):
    best = search("notice period for managers", CASES / "staff-terms.docx")[0]
    assert "three months" in best.text
    assert best.place(short=True) == "staff-terms.docx, under Staff terms > Managers"


def test_each_heater_has_its_own_warranty(search):
    for number, name in enumerate(["Alder", "Birch", "Cedar", "Damson", "Elder", "Fir", "Gorse", "Hazel"]):
        best = search(f"How long is the warranty of the {name} heater?", CASES / "heater-range")[0]
        assert f"{14 + 3 * number} months" in best.text
        assert best.headings == ("Heater range", f"{name} heater", "Warranty")


def test_rows_are_found_by_their_sheet(search):
    for year, outstanding in (("2024", 460), ("2025", 4653)):
        best = search(f"Morvane Dairy outstanding {year}", CASES / "receivables.xlsx")[0]
        [row] = [line for line in best.text.splitlines() if "Morvane Dairy" in line]
        assert row.endswith(f"| {outstanding} |")
        assert best.headings == (year,)


def test_a_title_row_is_no_head(search):
    hits = search("Alder panel", CASES / "stock-with-title.xlsx")
    assert "Alder panel" in hits[0].text
    assert all(hit.text.startswith("| Article | Cost price | Sale price | In stock |\n") for hit in hits)


def test_a_source_names_its_sheet_and_cell(search):
    path = CASES / "stock-with-title.xlsx"
    sheet = openpyxl.load_workbook(path).active
    for hit in search("Alder panel", path):
        assert hit.headings[0] == hit.sheet == sheet.title
        assert hit.text.splitlines()[2].startswith(f"| {sheet[hit.cell].value} |")
        assert f"sheet {sheet.title}, from cell {hit.cell}" in hit.place()


def test_copies_take_one_place_and_list_their_files(search):
    gate, notice = search("What is the code for the side gate?", CASES / "copied-files", count=5)
    assert sorted([gate.file, *gate.copies]) == sorted(map(str, CASES.glob("copied-files/gate*")))
    assert (notice.name, notice.copies) == ("notice.txt", ())
