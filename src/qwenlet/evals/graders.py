"""Decides whether an answer is correct, wrong, or no attempt."""

import json
import math
import re
import string
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from qwenlet.answering.tasks import Answer
from qwenlet.core.errors import RequestError
from qwenlet.tables.prompts import as_text

NUMBER = re.compile(r"(?:(?<![\w.])-[$€£]?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d{1,3})?")
ABSTAINING = re.compile(
    r"^(unknown|n/a|no idea|not sure)$|\b(i|we) (do not|don't) (know|have (enough|that|any|the|access|sufficient))"
    r"|\bi(?:'m| am) (not sure|not certain|unsure|unable to|not able to)|\bi (cannot|can't|can not) "
    r"(answer|determine|say|tell|know|provide|verify|find)|(cannot|can't) be determined|not enough information"
)


@dataclass(frozen=True)
class Key:
    """What a task expects."""

    grader: str
    expected: Any
    choices: Sequence[str] = ()
    tolerance: float = 1e-6


def normal(value: Any) -> str:
    """Without letter case, spacing, emphasis, or quotes and stops at the ends."""
    text = unicodedata.normalize("NFKC", as_text(value)).casefold().replace("’", "'").replace("−", "-")
    return " ".join(text.split()).strip(" \"'`*_").rstrip(" \"'`*_.!。")


def parsed(value: Any) -> Any:
    """The JSON in a text, which may have a fence or sentences around it."""
    if not isinstance(value, str):
        return value
    for start in [0, *(match.start() for match in re.finditer(r"[{\[]", value[:100_000]))][:50]:
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.JSONDecoder(strict=False).raw_decode(value, start)[0], dict | list):
                return found
    return None


def _number(value: Any) -> float | None:
    text = normal(value).strip("$€£% ")
    return float(re.sub("[,$€£]", "", text)) if text and NUMBER.fullmatch(text) else None


def _accepted(expected: Any) -> list[Any]:
    """A list names several right answers."""
    return expected if isinstance(expected, list) else [expected]


def _mentions(text: str, phrase: str) -> bool:
    """As whole words, in the scripts that have spaces between them."""
    before = r"(?<![^\W\u0e00-\uffff])(?<!\d[.,])" if re.match(r"[^\W\u0e00-\uffff]", phrase) else ""
    after = r"(?![^\W\u0e00-\uffff])(?![.,]\d)" if re.match(r"[^\W\u0e00-\uffff]", phrase[-1:]) else ""
    return bool(phrase and re.search(before + re.escape(phrase) + after, text))


def _exact(answer: Answer, key: Key) -> bool:
    return normal(answer.content) in map(normal, _accepted(key.expected))


def _contains(answer: Answer, key: Key) -> bool:
    return any(_mentions(normal(answer.content), normal(phrase)) for phrase in _accepted(key.expected))


def chosen_letter(text: str, choices: Sequence[str]) -> str | None:
    letters, plain = string.ascii_uppercase[: len(choices) or 10], re.sub(r"[*`$]|\\text", "", text).strip()
    if normal(text) in (texts := list(map(normal, choices))):
        return letters[texts.index(normal(text))]
    if re.fullmatch(rf"\W*[{letters}]\W*", plain, re.IGNORECASE):
        return re.sub(r"\W", "", plain).upper()
    letter = rf"([{letters}])\b(?<![AI](?= [a-z]))"  # not the words A and I
    for pattern in (rf"(?i:answer|boxed)(?i: is| would be)?(?i: option)?\W*{letter}", rf"^\(?{letter}[).:\n]"):
        if found := re.findall(pattern, plain):
            return str(found[-1])
    named = {letters[index] for index, choice in enumerate(texts) if _mentions(normal(text), choice)}
    for candidates in (set(re.findall(rf"\b{letter}", plain)), named):
        if len(candidates) == 1:
            return str(candidates.pop())
    return None


def right_letter(key: Key) -> str | None:
    """The expected answer is a letter, a choice's text, or a JSON number that counts from 0."""
    letters, texts = string.ascii_uppercase[: len(key.choices) or 10], list(map(normal, key.choices))
    if re.fullmatch(rf"\(?[{letters}]\)?", given := as_text(key.expected).strip()):
        return given.strip("()")
    if normal(given) in texts:
        return letters[texts.index(normal(given))]
    if type(key.expected) is int and 0 <= key.expected < len(texts):
        return letters[key.expected]
    return given.upper() if len(given) == 1 and given.upper() in letters else None


def _choice(answer: Answer, key: Key) -> bool:
    return chosen_letter(answer.content, key.choices) == right_letter(key)


def _numeric(answer: Answer, key: Key) -> bool:
    """The first number after `answer` or in a box, or else the last."""
    text = normal(answer.content)
    marked = NUMBER.findall(re.split(r"answer(?: is|\W*:)|\\boxed|####", text)[-1])
    if not (numbers := NUMBER.findall(text)):
        return False
    given = _number(marked[0] if marked and re.search(r"answer(?: is|\W*:)|\\boxed|####", text) else numbers[-1])
    wanted = map(_number, _accepted(key.expected))
    return any(given is not None and n is not None and math.isclose(given, n, rel_tol=key.tolerance) for n in wanted)


def _same(given: Any, expected: Any, key: Key, more_fields: bool) -> bool:
    if isinstance(expected, dict):
        fits = isinstance(given, dict) and (more_fields or set(given) == set(expected))
        return fits and all(name in given and _same(given[name], v, key, more_fields) for name, v in expected.items())
    if isinstance(expected, list):
        fits = isinstance(given, list) and len(given) == len(expected)
        return fits and all(_same(a, b, key, more_fields) for a, b in zip(given, expected))
    if type(expected) in (int, float) and (number := _number(given)) is not None:
        return math.isclose(number, expected, rel_tol=0 if type(expected) is int else key.tolerance)
    return normal(given) == normal(expected)


def _fields(answer: Answer, key: Key) -> bool:
    return _same(parsed(answer.content), parsed(key.expected), key, more_fields=True)


def _calls(expected: Any) -> list[Any]:
    calls = [call.get("function", call) for call in _accepted(parsed(expected))]
    return [{"name": call["name"], "arguments": parsed(call.get("arguments")) or {}} for call in calls]


def _tool(answer: Answer, key: Key) -> bool:
    """The same calls, in any order."""
    left = list(answer.tool_calls)
    for wanted in _calls(key.expected):
        if not (same := [c for c in left if c["name"] == wanted["name"] and _same(c, wanted, key, more_fields=False)]):
            return False
        left.remove(same[0])
    return not left


GRADERS: dict[str, Callable[[Answer, Key], bool]] = {
    "exact": _exact,
    "contains": _contains,
    "choice": _choice,
    "numeric": _numeric,
    "json": _fields,
    "tool": _tool,
}


def suited_grader(expected: Any, has_choices: bool, has_tools: bool) -> str:
    if has_choices or has_tools:
        return "choice" if has_choices else "tool"
    if isinstance(parsed(expected), dict) and as_text(expected).lstrip().startswith("{"):
        return "json"
    return "numeric" if _number(expected) is not None and not re.match(r"0\d", as_text(expected)) else "exact"


def check_key(key: Key) -> None:
    if key.grader not in GRADERS:
        raise RequestError(f"There is no grader {key.grader!r:.40}. Use one of {', '.join(GRADERS)}.")
    shown, fix = f"Its answer, {as_text(key.expected)!r:.80},", None
    if key.expected is None or key.expected == "":
        raise RequestError("It has no expected answer. Fill that in, or remove the row.")
    if key.grader == "choice" and not right_letter(key):
        fix = "is not a choice. Give its letter or its text."
    elif key.grader == "numeric" and None in map(_number, _accepted(key.expected)):
        fix = "is not a number. Write it as in 1234.5."
    elif key.grader == "json" and not parsed(key.expected):
        fix = "is not a JSON object. Fix it."
    elif key.grader == "tool":
        try:
            _calls(key.expected)
        except (AttributeError, KeyError, TypeError):
            fix = 'is not a call. Write {"name": ..., "arguments": {...}}, or a list of those.'
    if fix:
        raise RequestError(f"{shown} {fix}")


def verdict(answer: Answer, key: Key) -> str:
    """correct, wrong, abstained, or error."""
    if answer.error:
        return "error"
    if GRADERS[key.grader](answer, key):
        return "correct"
    silent = not (answer.content.strip() or answer.finish_reason == "length")
    return "abstained" if not answer.tool_calls and (silent or ABSTAINING.search(normal(answer.content))) else "wrong"


def wilson_interval(num_correct: int, count: int) -> tuple[float, float]:
    """At 95%."""
    z, share = 1.959964, num_correct / count
    middle, reach = share + z * z / (2 * count), z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    return max(0.0, (middle - reach) / (1 + z * z / count)), min(1.0, (middle + reach) / (1 + z * z / count))
