"""`Model.batch`, `Model.classify` and `--choices`."""

import datetime
import sys

import numpy as np
import pandas
import pyarrow
import pydantic
import pytest
import scipy.special
from helpers import CAPITALS, DATA, TINY
from PIL import Image
from table_cases import csv_rows, run, write_csv

import qwenlet

PROMPT = "What is the capital of {country}?"
ROWS = [{"country": name} for name in CAPITALS] * 5
ANSWERS = [f"The capital of {name} is {city}." for name, city in CAPITALS.items()] * 5


class Place(pydantic.BaseModel):
    country: str
    capital: str


def polars_frame(rows):
    return pytest.importorskip("polars").DataFrame(rows)


@pytest.mark.parametrize("form", [list, iter, pandas.DataFrame, polars_frame, pyarrow.Table.from_pylist])
def test_replies_come_in_the_order_of_the_rows(form, tiny):
    assert [reply.content for reply in tiny.batch(form(ROWS), PROMPT)] == ANSWERS


def test_a_bad_row_has_its_own_error(tiny):
    rows = [{"country": "Peru"}, {"city": "Oslo"}, 7, "Italy"]
    good, lacking, odd, bare = tiny.batch(rows, "Give {country} as JSON.", schema=Place, show_schema=False)
    assert (good.parsed, good.error) == (Place(country="Peru", capital="Lima"), None)
    assert (lacking.parsed, lacking.finish_reason) == (None, "error") and "no 'country'" in lacking.error
    assert "not an object" in odd.error and bare.parsed.capital == "Rome"
    (cut,) = tiny.batch(rows[:1], PROMPT, schema=Place, max_tokens=2)
    assert "token limit" in cut.error and cut.usage.prompt_tokens > good.usage.prompt_tokens + 30


def test_what_would_fail_every_row_is_raised(tiny):
    with pytest.raises(qwenlet.Error, match="no column 'city'"):
        tiny.batch(ROWS, "{city}")
    with pytest.raises(qwenlet.Error, match="list of dicts"):
        tiny.batch({"country": ["Peru"]}, PROMPT)
    assert tiny.batch([], PROMPT) == []


def test_a_frame_s_own_values_become_plain_text(tiny):
    frame = pandas.DataFrame({"n": pandas.array([1, None]), "day": [datetime.datetime(2026, 3, 1, 9), None]})
    frame["x"] = [np.float32(0.5), np.nan]
    texts = ["1|2026-03-01 09:00:00|0.5", "||"]
    lengths = [reply.usage.prompt_tokens for reply in tiny.batch(frame, "{n}|{day}|{x}", max_tokens=1)]
    assert lengths == [tiny.chat(text, max_tokens=1).usage.prompt_tokens for text in texts]


def test_pictures_and_paths_in_cells_are_attached(tiny):
    rows = [{"photo": Image.open(DATA / "media/green-top-exif.jpg")}, {"photo": DATA / "media/red-left.png"}]
    replies = tiny.batch(rows, "{photo}What is in the picture?")
    assert [reply.content for reply in replies] == ["A green disc at the top.", "A red disc at the left."]


def test_progress_shows_in_a_notebook_and_not_in_a_log(tiny, capsys, monkeypatch):
    tiny.batch(ROWS[:2], PROMPT)
    assert "2/2" not in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    tiny.batch(ROWS[:2], PROMPT)
    assert "2/2" in capsys.readouterr().err


def test_a_label_s_probability_is_that_of_all_its_tokens_and_the_end():
    labels = ["I do", "I do not", "I have no", "red disc"]
    system = "Answer with exactly one of these labels:\n" + "\n".join(labels)
    turns = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nHm?<|im_end|>\n"
    with qwenlet.load(TINY, quant="none", threads=1) as model:
        prompt = model.tokenize(f"{turns}<|im_start|>assistant\n<think>\n\n</think>\n\n")
        totals = []
        for label in labels:
            ids = model.tokenize(f"{label}<|im_end|>")
            rows = scipy.special.log_softmax(model.logits(prompt + ids)[len(prompt) - 1 : -1], axis=1)
            totals.append(rows[np.arange(len(ids)), ids].sum())
        found = model.classify("Hm?", labels)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert np.log([found[label] for label in labels]) == pytest.approx(scipy.special.log_softmax(totals), abs=0.01)


@pytest.mark.parametrize("labels", ["ab", ["a"], ["a", "a"], ["a", ""], ["a", 1], None])
def test_bad_labels_are_refused(labels, tiny):
    with pytest.raises(qwenlet.Error, match="choices"):
        tiny.classify("Hm?", labels)


def test_choices_give_a_column_for_each_label(tiny, tmp_path):
    labels = [ANSWERS[0], ANSWERS[1]]
    flags = ["--prompt", PROMPT, "--choices", ",".join(labels), "--no-show-schema"]
    run("batch", write_csv(tmp_path / "in.csv", ROWS[:2]), *flags, "-o", tmp_path / "out.csv")
    replies = tiny.batch(ROWS[:2], PROMPT, choices=labels, show_schema=False)
    for row, reply, label in zip(csv_rows(tmp_path / "out.csv"), replies, labels, strict=True):
        assert row["answer"] == reply.content == label
        assert float(row[f"probability_{label}"]) == pytest.approx(reply.probabilities[label], abs=1e-3)
        assert sum(reply.probabilities.values()) == pytest.approx(1) and float(row["confidence"]) > 0.99
