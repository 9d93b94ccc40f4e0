"""Dates and numbers in `run` and `batch`, which the model copies and code converts."""

import json

import pytest
from table_cases import csv_rows, run, write_csv

import qwenlet
from qwenlet.chat.reply import Event, Reply

FIELDS = "date date, total float"


@pytest.fixture
def says(monkeypatch):
    """Returns a function that makes the next stream's answer this value."""

    def use(**value):
        reply = Reply(content=json.dumps(value))
        reply.parsed = value
        events = [Event("content", reply.content), Event("done", reply=reply)]
        monkeypatch.setattr(qwenlet.Model, "stream", lambda *_, **__: (event for event in events))
        monkeypatch.setattr("sys.stdin", None)

    return use


def test_run_prints_the_values_in_their_types(says):
    says(date="28/11/2025", total="1.056,02")
    printed = run("run", "Date : 28/11/2025. Total : 1.056,02 €", "--schema", FIELDS)
    assert json.loads(printed) == {"date": "2025-11-28", "total": 1056.02}


def test_run_guesses_no_order(says):
    says(date="01/02/2026", total="5")
    arguments = ["run", "Date: 01/02/2026. Total: 5", "--schema", FIELDS, "--json"]
    with pytest.raises(qwenlet.Error, match=r"01/02/2026.*--date-order"):
        run(*arguments)
    assert json.loads(run(*arguments, "--date-order", "mdy"))["parsed"] == {"date": "2026-01-02", "total": 5}


def test_batch_flags_what_its_row_does_not_hold(script, tmp_path):
    script(lambda *_: {"date": "2025-11-28", "total": "12"})
    rows = [{"text": "On 28/11/2025 we paid 12,00 €."}, {"text": "Twelve planks were left at the gate."}]
    out = tmp_path / "out.csv"
    run("batch", write_csv(tmp_path / "in.csv", rows), "--prompt", "{text}", "--schema", FIELDS, "-o", out)
    copied, invented = csv_rows(out)
    assert (copied["date"], float(copied["total"]), copied["notices"]) == ("2025-11-28", 12, "")
    assert "date: 2025-11-28 is not in the text" in invented["notices"]
    assert "total: 12 is not in the text" in invented["notices"]


def test_a_real_model_that_leaves_out_the_quotes_still_gives_its_number(smollm2):
    rows = [{"text": "Thank you. Total: 56.02 EUR"}]
    (reply,) = smollm2.batch(rows, prompt="{text}\nWhat is the total?", schema="total float")
    assert (reply.parsed, reply.notices) == ({"total": 56.02}, [])
