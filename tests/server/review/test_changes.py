"""What a reviewer's change makes of a field."""

import random

import pytest

from qwenlet.chat.options import Options
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.server.review.changes import Change, Refusal, changed

OBJECT = {"type": "object", "properties": {"city": {"type": "string"}}}
TYPES = {
    "due": {"type": "string", "format": "date"},
    "total": {"type": "number"},
    "count": {"type": "integer"},
    "paid": {"type": "boolean"},
    "kind": {"enum": ["bill", "credit"]},
    "note": {"type": "string"},
    "address": {"anyOf": [OBJECT, {"type": "null"}]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "lines": {"type": "array", "items": {"properties": {"item": {"type": "string"}, "amount": {"type": "number"}}}},
}
FIELDS = RowFormat(options=Options(schema={"type": "object", "properties": TYPES})).answer


def make(current, action, steps, seen, order=None, **more):
    change = Change(key="", action=action, steps=steps, seen=seen, **more)
    return changed({steps[0]: current}, change, FIELDS, order)[0]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("due", "28.11.2025", "2025-11-28"),
        ("due", "3 March 2026", "2026-03-03"),
        ("total", "1.234,50 €", 1234.5),
        ("total", "(12.00)", -12),
        ("total", " ", None),
        ("count", "1,200", 1200),
        ("paid", "False", False),
        ("kind", "credit", "credit"),
        ("note", " 0041 ", "0041"),
    ],
)
def test_a_correction_is_read_like_a_printed_value(name, text, expected):
    assert make(None, "set", [name], None, text=text) == expected


@pytest.mark.parametrize(
    ("name", "text", "choices"),
    [
        ("due", "01/02/2026", {"2026-02-01": "2026-02-01", "2026-01-02": "2026-01-02"}),
        ("total", "1.234", {"1.234": 1.234, "1234": 1234}),
        ("total", "12O", {"12.00": 12}),
        ("due", "31/02/2026", {}),
        ("total", "12 or 13", {}),
        ("total", "5k", {}),
        ("count", "2.5", {}),
        ("kind", "other", {}),
    ],
)
def test_what_is_not_certain_is_refused_with_its_readings(name, text, choices):
    with pytest.raises(Refusal, match=text) as refused:
        make(None, "set", [name], None, text=text)
    assert {one: make(None, "set", [name], None, text=one, is_exact=True) for one in refused.value.choices} == choices


def test_the_job_s_date_order_settles_a_typed_date():
    assert make(None, "set", ["due"], None, "mdy", text="01/02/2026") == "2026-01-02"


def test_another_s_correction_is_not_overwritten_but_one_s_own_is():
    with pytest.raises(Refusal, match=r"'7\.00' elsewhere"):
        make(7.0, "set", ["total"], 5.0, text="6")
    assert make(7.0, "set", ["total"], 5.0, text="6", replaces=["7,00"]) == 6
    assert make(1.234, "set", ["total"], 5.0, text="6", replaces=["1.234"]) == 6


def test_an_optional_object_comes_and_goes_with_its_values():
    assert make(None, "set", ["address", "city"], None, text="Easterby") == {"city": "Easterby"}
    assert make({"city": "x"}, "set", ["address", "city"], {"city": "x"}, text="") is None


@pytest.mark.parametrize(
    ("action", "steps"),
    [
        ("set", ["checked"]),
        ("set", ["lines"]),
        ("set", ["lines", -1, "item"]),
        ("set", ["lines", 0, "other"]),
        ("set", ["note", 0]),
        ("remove", ["lines", 5]),
        ("add", ["note", 0]),
        ("add", ["lines"]),
    ],
)
def test_steps_that_lead_nowhere_are_refused(action, steps):
    lines = [{"item": "a", "amount": 1}]
    with pytest.raises(Refusal):
        make(lines, action, steps, lines, text="x")


def test_one_of_two_like_items_is_removed_only_once():
    once = make(["a", "a", "b"], "remove", ["tags", 0], ["a", "a", "b"])
    assert make(once, "remove", ["tags", 0], ["a", "a", "b"]) == once == ["a", "b"]


@pytest.mark.parametrize("seed", range(30))
def test_changes_from_tabs_that_saw_the_same_list_all_reach_their_own_lines(seed):
    """The twin knows each line by its identity. Each change is sent twice, as after a lost answer."""
    chance = random.Random(seed)
    seen = [{"item": f"part {index}", "amount": float(index)} for index in range(chance.randint(3, 8))]
    twin = {index: dict(line) for index, line in enumerate(seen)}
    current = seen
    for index in chance.sample(range(len(seen)), 3):
        action, column = chance.choice([("remove", None), ("set", "item"), ("set", "amount")])
        if column:
            twin[index][column] = 100.0 + index if column == "amount" else f"{100 + index}"
        else:
            del twin[index]
        for _ in range(2):
            current = make(current, action, ["lines", index, column][: 2 + bool(column)], seen, text=f"{100 + index}")
    for _ in range(2):
        current = make(current, "add", ["lines", len(seen)], seen)
    assert current == [*twin.values(), {"item": None, "amount": None}]
