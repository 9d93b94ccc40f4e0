"""Running a job again: what is kept, what is asked again, and what becomes of the user's edits."""

import json
import os
import random
import re
import shutil
import sqlite3

import openpyxl
import pyarrow.parquet
import pytest
from helpers import DATA, TINY_GGUF, read_lines, relay, write_lines
from table_cases import AS_JSON, ASK, csv_rows, dry_run, run, run_json, write_csv

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.jobs.batch.job import BatchJob, open_job
from qwenlet.jobs.batch.plan import BatchPlan
from qwenlet.jobs.keys import model_identity
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.runtime.settings import Settings
from qwenlet.tables.read import TableSource

RELEASED = DATA / "resumed"


def countries(folder, *names):
    return write_csv(folder / "in.csv", [{"id": f"00{name[0]}", "country": name} for name in names])


def test_rows_are_known_by_content_and_none_is_escalated_twice(url, tmp_path):
    folder = tmp_path / "notes"
    folder.mkdir()
    for name in "bc":
        (folder / f"{name}.txt").write_text(f"Note {name}")
    with relay(url) as remote:
        flags = ["--prompt", "Hm?", "--schema", '{"const": "cut off"}', "--max-tokens", 1, "--escalate", remote.url]
        command = ["batch", folder, *flags, "-o", tmp_path / "out.csv"]
        assert run_json(*command)["escalated"] == len(remote.seen) == 2
        (folder / "a.txt").write_text("Note a")
        os.utime(folder / "b.txt", (1, 1))
        (folder / "c.txt").rename(folder / "d.txt")
        assert dry_run(*command)["kept"] == len(remote.seen) == 2
        totals = run_json(*command)
        assert (totals["new"], totals["kept"], len(remote.seen)) == (1, 2, 3)
        (folder / "b.txt").write_text("Note B")
        assert run_json(*command)["new"] == 1
    assert "Note B" in json.dumps(remote.seen[-1])


def test_a_repeated_row_is_sampled_again(tmp_path):
    run(
        "batch",
        countries(tmp_path, *5 * ["Peru"]),
        *ASK,
        "--temperature",
        50,
        "--max-tokens",
        6,
        "-o",
        out := tmp_path / "o.csv",
    )
    assert len({row["answer"] for row in csv_rows(out)}) > 1


def edit(path, change):
    """Changes a file's rows as a user's program would, and returns them."""
    if path.suffix == ".xlsx":
        book = openpyxl.load_workbook(path)
        header, *cells = book.active.values
        rows = change([dict(zip(header, row)) for row in cells])
        book.active.delete_rows(1, 100)
        for row in [rows[0].keys(), *(row.values() for row in rows)]:
            book.active.append(list(row))
        book.save(path)
    elif path.suffix == ".parquet":
        rows = change(pyarrow.parquet.read_table(path).to_pylist())
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        write_lines(path, rows := change(read_lines(path)))
    else:
        write_csv(path, rows := change(csv_rows(path)), ";")
    return rows


@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl", "parquet"])
def test_edits_survive(ending, tmp_path):
    out = tmp_path / f"out.{ending}"
    run("batch", countries(tmp_path, "Peru", "Japan", "Italy"), *AS_JSON, "-o", out)
    edit(out, lambda rows: [rows[2] | {"note": "sure"}, rows[0] | {"capital": "Cusco", "note": None}])
    edited = out.read_bytes()
    assert run_json("batch", tmp_path / "in.csv", *AS_JSON, "-o", out)["edited"] == 2
    assert out.read_bytes() == edited
    run("batch", countries(tmp_path, "Egypt", "Peru", "Japan", "Italy"), *AS_JSON, "-o", out)
    assert (tmp_path / f"out.edited-1.{ending}").read_bytes() == edited
    run("batch", countries(tmp_path, "Spain", "Egypt", "Peru", "Japan", "Italy"), *AS_JSON, "-o", out)
    assert [(row["capital"], row.get("note") or None) for row in edit(out, list)] == [
        ("Madrid", None),
        ("Cairo", None),
        ("Cusco", None),
        ("Rome", "sure"),
    ]


def test_an_edit_is_never_lost_with_its_row_or_by_a_restart(tmp_path, caplog):
    out = tmp_path / "out.csv"
    run("batch", countries(tmp_path, "Peru", "Japan"), *ASK, "-o", out)
    out.write_text(out.read_text().replace("Lima", "Cusco").replace("Tokyo", "Kyoto"))
    run("batch", countries(tmp_path, "Japan"), *ASK, "-o", out)
    assert "corrections of 1 row whose input has left" in caplog.text
    assert "Cusco" in (tmp_path / "out.edited-1.csv").read_text() and "Kyoto" in out.read_text()
    run("batch", tmp_path / "in.csv", *ASK, "-o", out, "--restart")
    assert "Tokyo" in out.read_text() and "Kyoto" in (tmp_path / "out.edited-2.csv").read_text()


def test_an_output_that_became_something_else_is_left_alone(tmp_path):
    out = tmp_path / "out.csv"
    run("batch", countries(tmp_path, "Peru"), *ASK, "-o", out)
    out.write_text("my,notes\n1,2\n")
    with pytest.raises(qwenlet.Error, match="the edits cannot be kept"):
        run("batch", countries(tmp_path, "Peru", "Japan"), *ASK, "-o", out)
    assert out.read_text() == "my,notes\n1,2\n"


def test_a_job_of_the_first_release_goes_on_with_its_prompts_and_its_edits(tmp_path, caplog):
    """Its answers were sampled at a temperature of 50 with no seed, so only resuming can give them again."""
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    out = folder / "out.csv"
    before = edit(out, lambda rows: [rows[0] | {"number": "77"}, *rows[1:]])
    (folder / "rows.csv").write_text("country\nEgypt\nFrance\nJapan\nPeru\n")
    flags = [*ASK, "--schema", folder / "schema.json", "--temperature", 50, "-o", out]
    (preview,) = run_json("batch", folder / "rows.csv", *flags, "--dry-run", model=TINY_GGUF)["previews"]
    assert preview["prompts"][0].startswith("<|im_start|>user\nWhat is the capital of Egypt?")
    for num_kept in (3, 4):
        assert run_json("batch", folder / "rows.csv", *flags, model=TINY_GGUF)["kept"] == num_kept
        assert [row["number"] for row in csv_rows(out)[1:]] == [row["number"] for row in before]
    assert "not shown the schema" in caplog.text


def test_an_evaluation_of_the_first_release_keeps_its_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "job"))
    flags = [*ASK, "--schema", "schema.json", "--top-k", 1000, "--no-think", "--expected", "country", "-o", "r.html"]
    model = f"{TINY_GGUF},temperature=50,kv_cache=f32"
    (result,) = run_json("eval", "rows.csv", *flags, model=model)["models"]
    assert [entry["answer"] for entry in result["answers"]] == json.loads((RELEASED / "answers.json").read_text())


def test_a_damaged_record_is_answered_again(tmp_path, caplog):
    out = tmp_path / "out.csv"
    command = ["batch", countries(tmp_path, "Peru", "Japan", "Italy", "Spain"), *ASK, "-o", out]
    run(*command)
    expected = [row["answer"] for row in csv_rows(out)]
    with sqlite3.connect(f"{out}.progress") as database:
        database.execute("UPDATE records SET value = replace(value, 'Lima', 'Lyma') WHERE run = 'batch'")
        database.execute("UPDATE records SET value = x'ff00' WHERE run = 'batch' AND value LIKE '%Tokyo%'")
        database.execute("UPDATE records SET value = NULL WHERE run = 'batch' AND value LIKE '%Rome%'")
    database.close()
    out.unlink()
    assert run_json(*command)["new"] == 3 and "damaged records" in caplog.text
    assert [row["answer"] for row in csv_rows(out)] == expected


@pytest.mark.parametrize("version", [1, 3])
def test_no_damage_to_a_progress_file_gives_a_crash(version, tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    options = Options(schema=json.loads((folder / "schema.json").read_text()), temperature=50.0)
    settings = Settings(model=TINY_GGUF, file_template=False)
    plan = BatchPlan(
        TableSource([folder / "rows.csv"]), folder / "out.csv", RowFormat(ASK[1], options=options), settings
    )
    identity = model_identity(settings)
    monkeypatch.setattr("qwenlet.jobs.batch.plan.model_identity", lambda _: identity)
    monkeypatch.setattr(
        BatchJob, "_answering", lambda *_: (pair for pair in ())
    )  # a lost answer then stays a failed row

    def resume():
        with open_job(plan, BatchJob) as job:
            return job.run()

    if version == 3:
        assert resume().kept == 3
    whole = (folder / "out.csv.progress").read_bytes()
    output = plan.output.read_bytes()
    places = [place for place, byte in enumerate(whole) if byte]
    chance = random.Random(version)
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[chance.choice(places)] ^= chance.choice([1, 0x20, 0x80])
        (folder / "out.csv.progress").write_bytes(damaged)
        plan.output.write_bytes(output)
        try:
            assert resume().rows == 3
        except qwenlet.Error as error:
            assert re.search("--restart|later qwenlet|[Mm]ove it away", str(error))
