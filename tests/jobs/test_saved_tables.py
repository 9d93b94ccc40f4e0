"""Tables that are easily misread, through `qwenlet batch`."""

import pytest
from table_cases import TABLES, csv_rows, dry_run, run

import qwenlet


def asked(name, prompt, *flags):
    """The user's message in each row's prompt."""
    prompts = dry_run("batch", TABLES / name, "--prompt", prompt, *flags)["prompts"]
    return [prompt.removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0] for prompt in prompts]


def test_files_that_do_not_exist_are_refused():
    with pytest.raises(qwenlet.Error, match=r"files such as 'invoices/2041\.pdf', which are not in"):
        asked("wrong-folder.csv", "{doc}")


def test_every_kind_of_file_is_attached():
    whole, contract, notes, one_page = asked("mixed-files.csv", "{doc}")
    assert all(f"This is page {number}" in whole for number in ("one", "two", "three"))
    assert "Total due: 1,200.00 EUR" in contract
    assert (TABLES / "../documents/notes.md").read_text().strip() in notes
    assert "page two" in one_page and "page one" not in one_page and "page three" not in one_page


def test_other_sheets_are_named_and_can_be_read(caplog, tmp_path):
    assert asked("three-sheets.xlsx", "{text}") == ["Oak planks"]
    assert "not February, March" in caplog.text
    assert asked("three-sheets.xlsx", "{text}", "--sheet", "march") == ["March nails"]
    run("batch", TABLES / "three-sheets.xlsx", "--prompt", "{text}", "--sheet", "all", "-o", tmp_path / "out.csv")
    assert [row["sheet"] for row in csv_rows(tmp_path / "out.csv")] == ["January", "February", "March"]
    with pytest.raises(qwenlet.Error, match=r"no sheet 'May'.*January, February, March"):
        asked("three-sheets.xlsx", "{text}", "--sheet", "May")


def test_a_merged_cell_is_in_each_of_its_rows():
    assert asked("merged-customer.xlsx", "{customer}") == [*3 * ["Fenwick Bakery"], "Tarn Cafe"]


def test_a_formula_without_a_value_is_reported(caplog):
    asked("formula-no-value.xlsx", "{text}: {amount}")
    assert "a formula with no saved value" in caplog.text and "B2" in caplog.text


def test_currencies_can_be_told_apart():
    assert asked("currency-format.xlsx", "{amount}") == ["€1,200.50", "$1,200.50"]


@pytest.mark.parametrize("name", ["polish-cp1250.csv", "turkish-cp1254.csv", "utf8-with-one-cp1252-row.csv"])
def test_an_encoding_that_is_not_sure_is_not_guessed(name):
    with pytest.raises(qwenlet.Error, match="--encoding"):
        asked(name, "{text}")


def test_legacy_encodings():
    assert asked("polish-cp1250.csv", "{text}", "--encoding", "cp1250")[0] == "Zapłacono fakturę za usługę"
    assert asked("turkish-cp1254.csv", "{text}", "--encoding", "cp1254")[1] == "İstanbul şubesi değişti"
    assert asked("turkish-cp1254.csv", "{text}", "--encoding", "cp1252")[1] == "Ýstanbul þubesi deðiþti"


def test_one_row_in_another_encoding_does_not_garble_the_rest(caplog):
    assert asked("utf8-with-one-cp1252-row.csv", "{text}", "--encoding", "utf-8")[0] == "Café für März"
    assert "--encoding" in caplog.text


@pytest.mark.parametrize("flags", [["--prompt", "{image}{question}"], []], ids=["placed", "by its name"])
def test_pictures_inside_parquet_are_seen(flags, tmp_path):
    run("batch", TABLES / "embedded-images.parquet", *flags, "-o", tmp_path / "out.csv")
    assert [row["answer"] for row in csv_rows(tmp_path / "out.csv")] == [
        f"A {c} disc at the left." for c in ("red", "blue")
    ]


def test_a_row_for_each_page_and_several_inputs(tmp_path):
    documents = TABLES / "../documents"
    inputs = [documents / "three-pages.pdf#2-", documents / "notes.md"]
    flags = ["--prompt", "Summarize page {page}.", "--per-page", "--max-tokens", 1]
    second, third, notes = dry_run("batch", *inputs, *flags)["prompts"]
    assert "Summarize page 2." in second and "page two" in second and "page three" not in second
    assert "page three" in third and "notes.md" in notes
    run("batch", *inputs, *flags, "-o", tmp_path / "out.csv")
    assert [row["page"] for row in csv_rows(tmp_path / "out.csv")] == ["2", "3", ""]
    assert dry_run("eval", tmp_path / "out.csv", *flags[:2], "-o", tmp_path / "r.html")["prompts"][:2] == [
        second,
        third,
    ]
    tables = [TABLES / "polish-cp1250.csv", TABLES / "three-sheets.xlsx"]
    run("batch", *tables, "--encoding", "cp1250", "--prompt", "{text}", "--max-tokens", 1, "-o", tmp_path / "both.csv")
    assert [row["source"] for row in csv_rows(tmp_path / "both.csv")] == list(map(str, [tables[0], *tables]))
