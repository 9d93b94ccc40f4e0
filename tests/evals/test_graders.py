"""Verdicts on single answers, and the statistics over many."""

import json

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from qwenlet.evals.graders import GRADERS, AnswerKey, verdict
from qwenlet.evals.results import mcnemar_p_value, wilson_interval
from qwenlet.evals.values import ValueComparison
from qwenlet.jobs.tasks import Answer

CITIES = ["Oslo", "Rome", "Lima"]


@pytest.mark.parametrize(
    ("grader", "expected", "text", "outcome"),
    [
        ("exact", "Paris", " **paris.**\n", "correct"),
        ("exact", ["Paris", "Lutetia"], "Lutetia", "correct"),
        ("exact", "007", "7", "wrong"),
        ("exact", "Paris", "I don’t know.", "abstained"),
        ("exact", "Paris", "", "abstained"),
        ("exact", "unknown", "Unknown", "correct"),
        ("contains", "Rome", "It is ROME, I think", "correct"),
        ("contains", "Rome", "Ask Jerome", "wrong"),
        ("contains", "5", "It is 2.5 or 15", "wrong"),
        ("contains", "東京", "首都は東京です", "correct"),
        ("choice", "B", "b)", "correct"),
        ("choice", "Rome", "A guess would be C, but the answer is (B).", "correct"),
        ("choice", 1, "Rome", "correct"),
        ("choice", "A", "A city such as Lima", "wrong"),
        ("choice", "A", "A or B", "wrong"),
        ("choice", "C", r"\boxed{\text{C}}", "correct"),
        ("numeric", "1234.5", "3 x 411.5 = $1,234.50.", "correct"),
        ("numeric", -4, "Answer: −4, after 2 steps", "correct"),
        ("numeric", 4, "From 3-4", "correct"),
        ("numeric", 4, "-4", "wrong"),
        ("numeric", 4, "I cannot determine that", "abstained"),
        ("json", '{"total": 5, "to": "Oslo"}', '```json\n{"to": "oslo", "total": 5.0, "x": 1}\n```', "correct"),
        ("json", {"total": 5, "to": None}, '{"total": 5}', "wrong"),
        ("numeric", "4000123456", "4000127000", "wrong"),
        ("numeric", "12500.00", "12500.01", "wrong"),
        ("numeric", 12500.0, "12500.01", "wrong"),
        ("numeric", "12500", "12500.01", "wrong"),
        ("numeric", "90071992547409931", "90071992547409930", "wrong"),
        ("numeric", "3.14", "About 3.14159.", "correct"),
        ("numeric", "3.14", "3.145", "wrong"),
        ("numeric", "3.15", "3.145", "correct"),
        ("numeric", "1200,50", "1200.5", "correct"),
        ("numeric", "1.200,50 €", "It comes to 1,200.50 euros.", "correct"),
        ("numeric", "1200.50", "Es sind 1.200,50 Euro.", "correct"),
        ("numeric", "1 200,50", "Cela fait 1\u202f200,50 euros.", "correct"),
        ("numeric", "(45.00)", "-45", "correct"),
        ("numeric", 3, "1,2,3", "correct"),
        ("exact", '["Paris", "Lutetia"]', "Lutetia", "correct"),
        ("exact", '["a", "b"]', '["a","b"]', "correct"),
        ("exact", '["a", "b"]', '["a"]', "wrong"),
        ("exact", "31.03.2026", "2026-03-31", "correct"),
        ("exact", "3/31/2026", "March 31, 2026", "correct"),
        ("contains", "delivery", "It is about a bug, not a delivery.", "wrong"),
        ("contains", "bug", "It is about a bug, not a delivery.", "correct"),
        ("contains", "Rome", "It isn't Rome.", "wrong"),
        ("contains", "Rome", "No, Rome.", "correct"),
        ("contains", "1200,50", "The total is 1,200.50.", "correct"),
        ("json", '{"total": 12500.00}', '{"total": 12500.01}', "wrong"),
        ("json", '{"id": "4000123456"}', '{"id": 4000127000}', "wrong"),
        ("json", {"total": "1200,50", "paid": "yes"}, '{"Total": 1200.5, "paid": true}', "correct"),
        ("json", {"tags": '["a", "b"]'}, '{"tags": ["a", "b"]}', "correct"),
        ("json", {"code": "007"}, '{"code": 7}', "wrong"),
        ("json", {"count": 1}, '{"count": true}', "wrong"),
        ("json", {"id": 12345678}, '{"id": 12345679}', "wrong"),
    ],
)
def test_graders(grader, expected, text, outcome):
    assert verdict(Answer(text), AnswerKey(grader, expected, CITIES if grader == "choice" else ())) == outcome


def test_calls_match_in_any_order_and_with_nothing_extra():
    a, b = {"name": "f", "arguments": {"x": 1}}, {"name": "f", "arguments": {"x": 2}}
    key = AnswerKey("tool", json.dumps([a, {"function": b | {"arguments": '{"x": 2}'}}]))
    outcomes = [verdict(Answer(tool_calls=calls), key) for calls in ([b, a], [a], [a, b, b], [a, a])]
    assert outcomes == ["correct", "wrong", "wrong", "wrong"]


@given(st.text(st.sampled_from('AB1,.-e$ {}[]":٣') | st.characters()), st.sampled_from(sorted(set(GRADERS) - {"tool"})))
def test_any_answer_gets_a_verdict(text, grader):
    assert verdict(Answer(text), AnswerKey(grader, 1, CITIES)) in ("correct", "wrong", "abstained")


@pytest.mark.parametrize(("num_correct", "count"), [(0, 5), (7, 20), (1000, 1000)])
def test_the_interval_is_wilson_s(num_correct, count):
    expected = scipy.stats.binomtest(num_correct, count).proportion_ci(method="wilson")
    assert wilson_interval(num_correct, count) == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(("first", "second"), [(1, 0), (6, 0), (3, 3), (12, 30), (2400, 2550)])
def test_the_p_value_is_the_exact_binomial_test_s(first, second):
    assert mcnemar_p_value(first, second) == pytest.approx(scipy.stats.binomtest(first, first + second).pvalue)


@pytest.mark.parametrize(
    ("expected", "text", "outcome"),
    [
        ("bug", "It is billing, a bug or delivery.", "wrong"),
        ("bug", "A bug rather than delivery.", "correct"),
        ("urgent", "This is not urgent.", "wrong"),
        ("not urgent", "This is not urgent.", "correct"),
    ],
)
def test_an_answer_must_name_just_the_right_label(expected, text, outcome):
    labels = ["billing", "bug", "delivery", "urgent", "not urgent"]
    assert verdict(Answer(text), AnswerKey("contains", expected, labels=labels)) == outcome


def test_a_tolerance_is_a_share():
    key = AnswerKey("numeric", "1000", comparison=ValueComparison(tolerance=0.01))
    assert [verdict(Answer(text), key) for text in ("1009", "1011")] == ["correct", "wrong"]
