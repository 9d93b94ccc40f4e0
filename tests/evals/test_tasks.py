"""Labelled tables through `qwenlet eval`, and the same ones through `batch`, `finetune` and `distill`."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import CAPITALS, TINY, relay
from table_cases import AS_JSON, PLACE, TABLES, TASKS, csv_rows, dry_run, run, run_json, write_csv

import qwenlet
from qwenlet.train import finetune


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(finetune, "find_spec", lambda _: None)  # as without torch, so that a dry run times nothing


def result_of(name, *flags):
    (result,) = run_json("eval", TASKS / name, *flags)["models"]
    return result


def test_another_invoice_number_is_wrong():
    flags = ["--schema", '{"const": 4000127000}']
    assert result_of("eval-invoice-number.csv", *flags)["accuracy"] == 0
    assert result_of("eval-invoice-number.csv", *flags, "--tolerance", 1e-6)["accuracy"] == 1


def test_a_decimal_comma_and_a_list_in_a_cell_are_understood():
    assert result_of("eval-decimal-comma.csv", "--schema", '{"const": 1200.5}')["accuracy"] == 1
    assert result_of("eval-list-in-csv.csv", "--grader", "contains")["accuracy"] == 1


def test_an_ambiguous_number_is_refused_until_a_flag_settles_it():
    Path("t.csv").write_text("question;expected\nHow many?;1.234\n")
    with pytest.raises(qwenlet.Error, match=r"line 2: '1\.234' could be"):
        run("eval", "t.csv")
    assert result_of(Path("t.csv").resolve(), "--schema", '{"const": 1234}', "--decimal", "comma")["accuracy"] == 1


def test_each_field_is_graded():
    def accuracies(result):
        return {name: field["accuracy"] for name, field in result["fields"].items()}

    columns = result_of("eval-field-columns.csv", "--expected", "country", "--expected", "capital")
    assert accuracies(columns) == {"country": 1, "capital": 1} and columns["accuracy"] == 1
    one_wrong = result_of("eval-one-field-wrong.csv")
    assert accuracies(one_wrong) == {"country": 1, "capital": 0} and one_wrong["accuracy"] == 0


CATEGORY = ["--prompt", "Category? {text}", "--expected", "category"]


@pytest.mark.parametrize(
    ("table", "flags", "pieces", "answer"),
    [
        (TASKS / "eval-image-column.csv", [], ["image tokens]", "What is in the picture?"], "A red disc at the left."),
        (TASKS / "eval-system-column.csv", [], ["system\nYou read invoices.", "user\nTotal of"], "1200.50"),
        (TASKS / "eval-alpaca.csv", [], ["Extract the total.\n\nInvoice 2041 from Lantern Mill"], "1200.50"),
        (TASKS / "eval-pages.jsonl", [], ["[Page 2]\nThis is page two.", "Which page?"], "two"),
        (TASKS / "finetune-file-column.csv", [], ["invoice.pdf", "200.00", "What is the total?"], "1200.00"),
        (TASKS / "finetune-prompt-input.csv", [], ["Extract the total.\n\nInvoice 2041: total"], "1200.50"),
        (TASKS / "corrections.csv", CATEGORY, ["user\nCategory? Invoice 11 from Lantern Mill."], "timber"),
        (
            TASKS / "corrections.csv",
            [*CATEGORY, "--schema", "category"],
            ['"category"', "Category?"],
            '{"category": "timber"}',
        ),
        (TASKS / "alpaca-history.json", [], ["shop open?", "At nine", "And on Sundays?"], "It stays shut on Sundays."),
        (TABLES / "embedded-images.parquet", [], ["image tokens]", "What"], "Red."),
    ],
    ids=lambda value: value.name if isinstance(value, Path) else "",
)
def test_every_command_builds_the_same_prompt(table, flags, pieces, answer):
    learned = dry_run("finetune", table, *flags, "--held-out", 0)
    prompts = learned["prompts"]
    assert learned["answers"][0] == f"{answer}<|im_end|>"
    places = [prompts[0].index(piece) for piece in pieces]
    assert places == sorted(places) and "page one" not in prompts[0] and "page three" not in prompts[0]
    assert dry_run("eval", table, *flags, "--max-tokens", 1)["prompts"] == prompts
    assert dry_run("batch", table, *flags, "--max-tokens", 1)["prompts"] == prompts
    taught = dry_run("distill", table, *flags, "--held-out", 0, "--teacher", TINY, "--max-tokens", 1)
    assert taught["prompts"] == prompts
    assert not list(Path().iterdir())


def test_arrow_s_padding_is_not_learned():
    learned = dry_run("finetune", TASKS / "tools-in-arrow.parquet")
    tide, alarm = (prompt + answer for prompt, answer in zip(learned["prompts"], learned["answers"]))
    assert "<parameter=harbour>\nOban" in tide and "hour" not in tide
    assert "<parameter=hour>\n6" in alarm and "harbour" not in alarm
    assert "null" not in tide + alarm and "None" not in tide + alarm
    expected = json.loads(dry_run("eval", TASKS / "tools-in-arrow.parquet", "--max-tokens", 1)["answers"][0])
    assert expected[0]["function"]["arguments"] == {"harbour": "Oban"}


def test_a_corrected_output_is_graded_and_learned_with_the_prompt_that_made_it():
    write_csv(Path("in.csv"), [{"country": name} for name in ("Peru", "Japan", "=Italy")])
    asked = dry_run("batch", "in.csv", *AS_JSON)["prompts"]
    run("batch", "in.csv", *AS_JSON, "-o", "out.csv")
    peru, japan, italy = csv_rows(Path("out.csv"))
    corrected = [peru | {"capital": "Cusco"}, japan, italy | {"country": "x", "capital": "y"}]
    write_csv(Path("fixed.csv"), corrected, ";")
    learned = dry_run("finetune", "fixed.csv", *AS_JSON)
    assert learned["prompts"] == asked == dry_run("eval", "fixed.csv", *AS_JSON)["prompts"]
    assert learned["answers"][0] == '{"country": "Peru", "capital": "Cusco"}<|im_end|>'
    stored = ["--answers", "answer", "--answers", "out.csv"]
    for result in run_json("eval", "fixed.csv", *AS_JSON, *stored, model=None)["models"]:
        assert [entry["verdict"] for entry in result["answers"]] == ["wrong", "correct", "wrong"]
        assert result["fields"]["country"]["correct"] == 2 and result["prompt_tokens_per_task"] > 10


def test_an_input_s_column_is_told_from_a_field_that_differs_in_case():
    write_csv(Path("in.csv"), [{"Country": "Peru"}])
    run("batch", "in.csv", *AS_JSON, "-o", "out.csv")
    write_csv(Path("out.csv"), [csv_rows(Path("out.csv"))[0] | {"country": "Chile"}])
    learned = dry_run("finetune", "out.csv", *AS_JSON)
    assert "Give Peru as JSON." in learned["prompts"][0] and '"Chile"' in learned["answers"][0]


def test_a_further_job_reads_the_answer_s_fields_and_no_answer_is_graded_against_itself():
    Path("out.csv").write_text("row,input_city,city,answer,finish_reason\n1,lima?,Lima,Yes,stop\n")
    assert "Where is Lima?" in dry_run("batch", "out.csv", "--prompt", "Where is {city}?")["prompts"][0]
    for flags in ([], ["--expected", "answer"]):
        with pytest.raises(qwenlet.Error, match="--expected"):
            run("eval", "out.csv", "--answers", "answer", *flags, model=None)


def test_the_files_of_a_folder_s_output_are_found_and_named():
    Path("scans").mkdir()
    shutil.copy(TASKS / "disc.png", "scans")
    flags = ["--prompt", "What is in the picture?"]
    run("batch", "scans", *flags, "-o", "out/seen.xlsx")
    (result,) = run_json("eval", "out/seen.xlsx", *flags)["models"]
    assert [(entry["files"], entry["verdict"]) for entry in result["answers"]] == [(["disc.png"], "correct")]
    assert "disc.png" in Path("eval.html").read_text()
    assert dry_run("finetune", "out/seen.xlsx", *flags)["prompts"] == dry_run("batch", "scans", *flags)["prompts"]


def test_an_answer_that_the_schema_forbids_is_not_learned():
    write_csv(Path("t.csv"), [{"text": "a", "account": "timbre"}])
    with pytest.raises(qwenlet.Error, match="line 2: The model could never give its answer"):
        dry_run("finetune", "t.csv", "--schema", '{"properties": {"account": {"enum": ["timber"]}}}')


def test_prompts_side_by_side_with_their_difference_and_their_cost():
    write_csv(Path("t.csv"), [{"country": name, "answer": city} for name, city in CAPITALS.items()])
    prompts = ["--prompt", "What is the capital of {country}?", "--prompt", "Count to 3.{country}"]
    report = run_json("eval", "t.csv", *prompts, "--grader", "contains", "--max-tokens", 12, "--stop", "JSON")
    good, bad = report["models"]
    assert (good["prompt"], good["accuracy"], bad["accuracy"]) == (prompts[1], 1, 0)
    (difference,) = report["differences"]
    assert difference["significant"] and difference["p_value"] == pytest.approx(2 / 2**6)
    assert good["cost_per_1000_tasks"] == pytest.approx(1000 * good["cost_per_task"])
    month = run_json("cost", "--from-eval", "eval.html", "--documents", "50k", model=None)["volumes"][good["model"]]
    assert month["input_tokens"] == pytest.approx(50_000 * good["prompt_tokens_per_task"])
    assert month["local"]["hours"] == pytest.approx(50_000 * good["seconds_per_task"] / 3600)


def test_labels_get_a_confusion_matrix():
    said = ["About a bug, not a delivery.", "Delivery", "bug", "A bug or a delivery."]
    topics = ["delivery", "delivery", "bug", "bug"]
    write_csv(Path("t.csv"), [{"said": text, "topic": topic} for text, topic in zip(said, topics)])
    flags = ["--answers", "said", "--expected", "topic", "--grader", "contains"]
    (result,) = run_json("eval", "t.csv", *flags, model=None)["models"]
    assert result["confusion"] == {
        "bug": {"bug": 1, "delivery": 0, "(other)": 1},
        "delivery": {"bug": 1, "delivery": 1, "(other)": 0},
    }


def test_a_dry_run_sends_nothing_and_counts_the_tokens_of_the_real_one():
    write_csv(Path("t.csv"), [{"country": name, "capital": city} for name, city in CAPITALS.items()])
    flags = ["--prompt", "{country}", "--schema", json.dumps(PLACE), "--max-tokens", 2]
    with relay("") as remote:
        hosted, local = run_json("eval", "t.csv", *flags, "-m", remote.url, "--dry-run")["previews"]
    assert not remote.seen and hosted["rows"] == local["rows"] == 6 and local["seconds"] > 0
    (result,) = run_json("eval", "t.csv", *flags)["models"]
    assert local["prompt_tokens"] == pytest.approx(6 * result["prompt_tokens_per_task"])


def graded(tmp_path, rows, *flags):
    table = write_csv(tmp_path / "t.csv", [{"given": given, "expected": right} for given, right in rows])
    return run_json("eval", table, "--answers", "given", "-o", tmp_path / "r.html", *flags, model=None)["models"][0]


@pytest.mark.parametrize(
    ("given", "expected", "message"),
    [
        ("2026-02-01", "01/02/2026", "--dates"),
        ("01/02/2026", "2026-02-01", "--dates"),
        ("2026-03-01", "46082", "cannot be read as a date"),
        ("2026-03-01", "1 Mawrth 2026", "cannot be read as a date"),
        ("12", "#DIV/0!", "a spreadsheet's error"),
    ],
)
def test_an_answer_that_cannot_be_read_is_named_and_not_scored(given, expected, message, tmp_path):
    with pytest.raises(qwenlet.Error, match=f"line 2: .*{message}"):
        graded(tmp_path, [(given, expected)])


def test_dates_that_can_be_read_are_scored(tmp_path):
    rows = [("01/02/2026", "01/02/2026"), ("2026-03-01", "1st March 2026"), ("2026-05-05", "01/02/2026")]
    assert graded(tmp_path, rows)["correct"] == 2
    assert graded(tmp_path, [("2026-02-01", "01/02/2026")], "--dates", "dmy")["correct"] == 1


@pytest.mark.parametrize(("field", "cell"), [("total float", "EUR"), ("due date", "46082"), ("due date", "soon")])
def test_a_typed_field_takes_no_other_right_answer(field, cell, tmp_path):
    table = write_csv(tmp_path / "t.csv", [{"text": "Hi", "id": "a", field.split()[0]: cell}])
    with pytest.raises(qwenlet.Error, match=f"line 2: Its answer, '{cell}'"):
        dry_run("eval", table, "--prompt", "{text}", "--schema", f"id, {field}")


def test_a_row_of_units_is_named(tmp_path, caplog):
    table = write_csv(tmp_path / "t.csv", [{"text": "", "mass": "kg"}, {"text": "Oak", "mass": "12.5"}])
    dry_run("batch", table, "--prompt", "{text} {mass}", "--max-tokens", 1)
    assert "line 2 looks like units (kg)" in caplog.text


def test_a_report_that_was_edited_is_not_replaced(tmp_path):
    graded(tmp_path, [("a", "a")])
    graded(tmp_path, [("a", "b")])
    (tmp_path / "r.html").write_text("With my notes")
    with pytest.raises(qwenlet.Error, match="was changed"):
        graded(tmp_path, [("a", "a")])
    graded(tmp_path, [("a", "a")], "--restart")
    assert (tmp_path / "r.edited-1.html").read_text() == "With my notes"
