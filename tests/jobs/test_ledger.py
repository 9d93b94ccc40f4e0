"""An output that grows as a ledger, and that no fault of the machine and no spreadsheet can harm."""

import errno
import json
import random
import shutil

import pytest
from table_cases import ASK, csv_rows, dry_run, run_json, write_csv

import qwenlet
from qwenlet.jobs.batch import writing
from qwenlet.jobs.batch.job import BatchJob
from qwenlet.jobs.tasks import Answer
from qwenlet.tables.resaved import Resaving


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    for name in "abc":
        (tmp_path / f"inbox/{name}.txt").write_text(f"Note {name}")
    return tmp_path / "inbox"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.csv"


def job(source, out, *flags):
    prompt = ASK if source.suffix else ["--prompt", "Hm?"]
    return run_json("batch", source, *prompt, "--max-tokens", 1, "-o", out, *flags)


def correct(out, index, **cells):
    rows = csv_rows(out)
    rows[index] |= cells
    write_csv(out, [dict.fromkeys(cells, "") | row for row in rows])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def column(out, name):
    return [row[name] for row in csv_rows(out)]


def test_rows_and_corrections_stay_when_files_are_archived(inbox, out):
    assert job(inbox, out)["cut_off"] == 3
    correct(out, 1, answer="Mine")
    saved = out.read_bytes()
    (inbox / "b.txt").unlink()
    assert job(inbox, out)["archived"] == 1 and out.read_bytes() == saved
    shutil.rmtree(inbox)
    inbox.mkdir()
    assert job(inbox, out)["kept"] == 3 and out.read_bytes() == saved
    (inbox / "b.txt").write_text("Another note, under a name that was free again")
    assert job(inbox, out)["new"] == 1
    assert column(out, "file") == ["a.txt", "b.txt", "c.txt", "b.txt"] and column(out, "answer")[1] == "Mine"
    job(inbox, out, "--restart")
    assert len(csv_rows(out)) == 1 and len(csv_rows(out.with_name("out.edited-2.csv"))) == 4


def test_a_moved_file_keeps_its_row_and_a_changed_one_replaces_it(inbox, out, caplog):
    shutil.copy(inbox / "a.txt", inbox / "a2.txt")
    job(inbox, out)
    correct(out, 1, answer="The copy's")
    correct(out, 2, answer="Of the old b")
    correct(out, 3, answer="Moved")
    (inbox / "a.txt").unlink()
    (inbox / "b.txt").write_text("Changed")
    (inbox / "done").mkdir()
    (inbox / "c.txt").rename(inbox / "done/c.txt")
    assert job(inbox, out)["new"] == 1
    assert column(out, "file") == ["a.txt", "a2.txt", "b.txt", "done/c.txt"]
    assert column(out, "answer")[1::2] == ["The copy's", "Moved"] and "old b" not in out.read_text()
    assert "old b" in out.with_name("out.edited-1.csv").read_text() and "now only in" in caplog.text


def test_a_job_over_a_table_follows_it_but_a_limit_drops_no_row(tmp_path, out):
    rows = [{"id": str(number), "country": "Peru"} for number in range(3)]
    table = write_csv(tmp_path / "in.csv", rows)
    job(table, out)
    correct(out, 2, answer="Mine")
    job(table, out, "--limit", 1)
    assert column(out, "id") == ["0", "1", "2"]
    job(write_csv(table, rows[1:]), out)
    assert column(out, "id") == ["1", "2"] and column(out, "answer")[1] == "Mine"


def test_no_job_s_files_are_input(inbox):
    job(inbox, inbox / "a.csv")
    correct(inbox / "a.csv", 0, answer="Mine")
    (inbox / "d.txt").write_text("Note d")
    job(inbox, inbox / "a.csv")
    assert job(inbox, inbox / "b.xlsx")["rows"] == 4
    assert dry_run("batch", *inbox.iterdir(), "--prompt", "Hm?", "--max-tokens", 1, "-o", inbox / "a.csv")["kept"] == 4


def test_another_s_file_is_refused_or_kept(inbox, out):
    out.write_text("Mine")
    with pytest.raises(qwenlet.Error, match="exists"):
        job(inbox, out)
    assert names_in(out.parent) == ["inbox", "out.csv"]
    job(inbox, out, "--restart")
    assert out.with_name("out.edited-1.csv").read_text() == "Mine"


def test_an_edit_that_is_saved_during_the_write_is_carried_over(inbox, out, monkeypatch):
    job(inbox, out)
    (inbox / "d.txt").write_text("Note d")
    true_write = writing.write_records

    def write_while_saving(*arguments):
        monkeypatch.setattr(writing, "write_records", true_write)
        true_write(*arguments)
        correct(out, 0, answer="Mine")

    monkeypatch.setattr(writing, "write_records", write_while_saving)
    job(inbox, out)
    assert len(csv_rows(out)) == 4 and column(out, "answer")[0] == "Mine"


def test_any_history_of_files_edits_and_faults_loses_and_repeats_nothing(inbox, out, monkeypatch):
    """The twin is a dict from each note's text to its correction."""
    chance = random.Random(1)
    monkeypatch.setattr(BatchJob, "_answering", lambda _, tasks: ((task, Answer(task.key)) for task in tasks))
    faults = ["qwenlet.core.writer._replace", "qwenlet.jobs.batch.writing.OutputFile._adopt", None, None]
    expected = dict.fromkeys(names_in(inbox), "")

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for step in range(25):
        (inbox / f"{chance.random()}.txt").write_text(f"Note {step}")
        expected = dict.fromkeys(names_in(inbox), "") | expected
        fault = chance.choice(faults)
        with monkeypatch.context() as patch:
            if fault:
                patch.setattr(fault, full_disk)
                with pytest.raises((qwenlet.Error, OSError)):
                    job(inbox, out)
        if not fault:
            job(inbox, out)
            assert sorted((row["file"], row.get("note", "")) for row in csv_rows(out)) == sorted(expected.items())
            chance.choice(sorted(inbox.iterdir())).unlink()
        if out.exists():
            index = chance.randrange(len(csv_rows(out)))
            correct(out, index, note=f"At {step}")
            expected[column(out, "file")[index]] = f"At {step}"
    assert not list(out.parent.glob(".*"))


SAVED_AGAIN = [
    ("00417", "417"),
    ("4000123456789012345", "4.00012E+18"),
    (4000123456789012345, "4,00012E+18"),
    ("4000123456789012345", "4000123456789010000"),
    ("1200.50", "1200.5"),
    (1200.0, "1200"),
    (0.123456789012, "0.123456789"),
    ("12E3", "1.20E+04"),
    ("(45)", "-45"),
    ("12.5%", "12.50%"),
    (True, "TRUE"),
    (False, "FALSCH"),
    ("2026-03-01", "3/1/2026"),
    ("2026-03-01", "01.03.2026"),
    ("03/01/2026", "3/1/2026"),
    ("2026-03-01 09:05:30", "3/1/2026 9:05"),
    ("1 March 2026", "01-Mar-26"),
    ("3/4", "4-Mar"),
    ("MARCH1", "1-Mar"),
    ("2026-03", "Mar-26"),
    ("Michał", "Micha?"),
]
CORRECTED = [
    ("00417", "418", "418"),
    ("417", "00417", "00417"),
    ("4000123456789012345", "4.00013E+18", "4.00013E+18"),
    ("4000123456789012345", "4000123456789012346", "4000123456789012346"),
    (12.34, "12.3", 12.3),
    (12, "13", 13),
    ("$5", "€5", "€5"),
    ("5%", "5", "5"),
    ("-45", "45", "45"),
    (True, "FALSE", False),
    ("2026-03-01", "3/15/2026", "2026-03-15"),
    ("1 March 2026", "2026-03-01", "2026-03-01"),
    ("09:05", "9:50", "9:50"),
    ("Lima", "lima", "lima"),
    (3, "", None),
]


@pytest.mark.parametrize(("written", "cell"), SAVED_AGAIN)
def test_what_a_spreadsheet_does_is_no_correction(written, cell):
    assert Resaving(",").restored(written, cell) is written


@pytest.mark.parametrize(("written", "cell", "value"), CORRECTED)
def test_what_a_user_does_is_one(written, cell, value):
    assert Resaving(",").restored(written, cell) == value


def test_the_other_dates_tell_a_swapped_day_and_month():
    pairs = [("2026-03-01", "1/3/2026"), ("2026-04-02", "4/2/2026"), ("2026-05-20", "5/20/2026")]
    assert Resaving.of(",", pairs).restored(*pairs[0]) == "2026-01-03"


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_resaved_output_is_neither_learnt_nor_graded_against_itself(has_journal, inbox, out, tmp_path):
    fields = {"number": "00417", "ref": "4000123456789012345"}
    schema = {"properties": {name: {"enum": [value, "0099"]} for name, value in fields.items()}, "const": fields}
    task = ["--prompt", "Hm?", "--schema", json.dumps(schema), "--no-show-schema"]
    run_json("batch", inbox, *task, "-o", out)
    write_csv(out, [row | {"number": "417", "ref": "4.00012E+18"} for row in csv_rows(out)])
    assert run_json("batch", inbox, *task, "-o", out)["edited"] == 0
    grade = ["eval", out, *task, "-o", tmp_path / "report.html"]
    if not has_journal:
        out.with_name("out.csv.progress").unlink()
    assert list(map(json.loads, dry_run(*grade)["answers"])) == 3 * [fields]
    for answers in ("answer", out):
        with pytest.raises(qwenlet.Error, match="graded against themselves"):
            run_json(*grade, "--answers", answers, model=None)
    correct(out, 0, checked="x")
    correct(out, 1, number="0099")
    (result,) = run_json(*grade, "--answers", "answer", model=None)["models"]
    assert (result["tasks"], result["correct"]) == (2, 1)


def test_a_correction_outlasts_a_spreadsheet_too(inbox, out):
    job(inbox, out)
    correct(out, 0, answer="00418")
    job(inbox, out)
    correct(out, 0, answer="418")
    (inbox / "d.txt").write_text("Note d")
    job(inbox, out)
    assert column(out, "answer")[0] == "00418"
