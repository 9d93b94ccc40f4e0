"""Decides whether an answer is correct, wrong, or no attempt."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.evals.matching import affirmed, chosen_letter, final_number, numbers_in, parsed
from qwenlet.evals.values import ValueComparison, is_code
from qwenlet.jobs.prompts.choices import normal, right_letter
from qwenlet.jobs.tasks import Answer
from qwenlet.tables.rows import as_text, column_key
from qwenlet.tables.spelling import WrittenFloat

ABSTAINING = re.compile(
    r"^(unknown|n/a|no idea|not sure)$|\b(i|we) (do not|don't) (know|have (enough|that|any|the|access|sufficient))"
    r"|\bi(?:'m| am) (not sure|not certain|unsure|unable to|not able to)|\bi (cannot|can't|can not) "
    r"(answer|determine|say|tell|know|provide|verify|find)|(cannot|can't) be determined|not enough information"
)
MISSING = object()  # a field that an answer lacks


@dataclass(frozen=True)
class AnswerKey:
    """What a task expects."""

    grader: str
    expected: Any
    choices: Sequence[str] = ()  # of a multiple-choice task
    labels: Sequence[str] = ()  # that the table's tasks pick from
    comparison: ValueComparison = field(default_factory=ValueComparison)


def accepted(expected: Any) -> list[Any]:
    """Returns the right answers. A list names several, be it JSON or a cell's text."""
    if isinstance(expected, str) and expected.startswith("["):
        with suppress(ValueError, RecursionError):
            return [*json.loads(expected, parse_float=WrittenFloat)]
    return expected if isinstance(expected, list) else [expected]


def _exact(answer: Answer, key: AnswerKey) -> bool:
    options = accepted(key.expected)
    if answer.content.lstrip().startswith("[") and key.comparison.same(parsed(answer.content), options, False):
        return True
    return any(key.comparison.same_text(answer.content, option) for option in [key.expected, *options])


def _contains(answer: Answer, key: AnswerKey) -> bool:
    """Among labels, the answer must name the right one and no other."""
    options = list(map(as_text, accepted(key.expected)))
    named = set(map(normal, affirmed(answer.content, [*key.labels, *options])))
    if named:
        return named <= set(map(normal, options))
    comparison = key.comparison
    amounts = [comparison.expected_number(option) for option in options if re.search(r"\d[.,' ]\d", option)]
    given = numbers_in(answer.content, comparison.spelling.decimal_mark) if amounts else ()
    return any(comparison.same_number(number, amount) for number in given for amount in amounts)


def _choice(answer: Answer, key: AnswerKey) -> bool:
    return chosen_letter(answer.content, key.choices) == right_letter(key.expected, key.choices)


def _numeric(answer: Answer, key: AnswerKey) -> bool:
    comparison = key.comparison
    if comparison.same_text(answer.content, as_text(key.expected)):
        return True
    given = final_number(answer.content, comparison.spelling.decimal_mark)
    return any(comparison.same_number(given, comparison.expected_number(option)) for option in accepted(key.expected))


def expected_fields(key: AnswerKey) -> Json:
    """Returns the fields that a task is graded on, if it is graded as JSON."""
    expected = parsed(key.expected) if key.grader == "json" else None
    return expected if isinstance(expected, dict) else {}


def given_field(answer: Answer, name: str) -> Any:
    """Returns a field of the object in an answer, or MISSING. Its name may be spelled as a column's may."""
    given = parsed(answer.content)
    if not isinstance(given, dict):
        return MISSING
    if name in given:
        return given[name]
    return next((value for other, value in given.items() if column_key(other) == column_key(name)), MISSING)


def field_verdicts(answer: Answer, key: AnswerKey) -> dict[str, bool]:
    """Returns whether each expected field is right."""
    verdicts = {}
    for name, expected in expected_fields(key).items():
        given = MISSING if answer.error else given_field(answer, name)
        verdicts[name] = given is not MISSING and key.comparison.same(given, expected, more_fields=True)
    return verdicts


def _json(answer: Answer, key: AnswerKey) -> bool:
    if expected_fields(key):
        return all(field_verdicts(answer, key).values())
    return key.comparison.same(parsed(answer.content), parsed(key.expected), more_fields=True)


def expected_calls(expected: Any) -> list[Json]:
    """Returns the names and arguments in a call or a list of calls, or raises RequestError."""
    try:
        calls = [call.get("function", call) for call in accepted(parsed(expected))]
        return [{"name": call["name"], "arguments": parsed(call.get("arguments")) or {}} for call in calls]
    except (AttributeError, KeyError, TypeError):
        fix = 'Write {"name": ..., "arguments": {...}}, or a list of those.'
        raise RequestError(f"{_quoted(expected)} is not a call. {fix}") from None


def _tool(answer: Answer, key: AnswerKey) -> bool:
    """The answer must make the same calls, in any order."""
    left = list(answer.tool_calls)
    for wanted in expected_calls(key.expected):
        named = [call for call in left if call["name"] == wanted["name"]]
        same = [call for call in named if key.comparison.same(call, wanted, more_fields=False)]
        if not same:
            return False
        left.remove(same[0])
    return not left


GRADERS: dict[str, Callable[[Answer, AnswerKey], bool]] = {
    "exact": _exact,
    "contains": _contains,
    "choice": _choice,
    "numeric": _numeric,
    "json": _json,
    "tool": _tool,
}


def suited_grader(expected: Any, has_choices: bool, has_tools: bool, comparison: ValueComparison) -> str:
    """Returns the grader for a task that names none."""
    if has_choices:
        return "choice"
    is_json = as_text(expected).lstrip().startswith(("{", "["))
    if has_tools and is_json:
        return "tool"
    if is_json and any(isinstance(option, dict) for option in accepted(parsed(expected))):
        return "json"
    if not is_code(expected) and comparison.expected_number(expected) is not None:
        return "numeric"
    return "exact"


def check_key(key: AnswerKey) -> None:
    """Raises RequestError if no answer could be graded by a key."""
    if key.grader not in GRADERS:
        raise RequestError(f"There is no grader {key.grader!r:.40}. Use one of {', '.join(GRADERS)}.")
    if key.expected is None or key.expected == "":
        raise RequestError("It has no expected answer. Fill that in, or remove the row.")
    if key.grader == "choice" and not right_letter(key.expected, key.choices):
        raise RequestError(f"{_quoted(key.expected)} is not a choice. Give its letter or its text.")
    if key.grader == "numeric" and None in map(key.comparison.expected_number, accepted(key.expected)):
        raise RequestError(f"{_quoted(key.expected)} is not a number. Write it as in 1234.5.")
    if key.grader == "json" and not parsed(key.expected):
        raise RequestError(f"{_quoted(key.expected)} is not a JSON object. Fix it.")
    if key.grader == "tool":
        _check_numbers(expected_calls(key.expected), key.comparison)
    elif key.grader in ("json", "contains"):
        _check_numbers(parsed(key.expected) if key.grader == "json" else accepted(key.expected), key.comparison)


def _check_numbers(expected: Any, comparison: ValueComparison) -> None:
    """Raises for a number that could be read in two ways."""
    if isinstance(expected, dict | list):
        for item in expected.values() if isinstance(expected, dict) else expected:
            _check_numbers(item, comparison)
    else:
        comparison.expected_number(expected)


def _quoted(expected: Any) -> str:
    return f"Its answer, {as_text(expected)!r:.80},"


def verdict(answer: Answer, key: AnswerKey) -> str:
    """Returns correct, wrong, abstained or error."""
    if answer.error:
        return "error"
    if GRADERS[key.grader](answer, key):
        return "correct"
    if answer.tool_calls:
        return "wrong"
    is_silent = not answer.content.strip() and answer.finish_reason != "length"
    return "abstained" if is_silent or ABSTAINING.search(normal(answer.content)) else "wrong"
