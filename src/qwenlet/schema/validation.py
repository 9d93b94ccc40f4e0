"""Checks a finished value against the whole of its schema, with jsonschema, in bounded time."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import Any

import jsonschema
import referencing
import regex
from jsonschema import ValidationError

from qwenlet.core.json import Json
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.schema.normal import Node, NormalizedSchema
from qwenlet.schema.patterns import translate

MAX_CPU_SECONDS = 5.0
MAX_MATCH_SECONDS = 1.0
MAX_PATTERN_SIZE = 50_000  # the `regex` package writes counted repeats out, at about 500 bytes a character
CHECKED_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")  # those that jsonschema can check with no other package

Errors = Iterable[ValidationError]
Keyword = Callable[[Any, Any, Any, Json], Errors | None]


class CheckLimitExceeded(Exception):
    """Whether the value fits cannot be found out within the limits."""


@dataclass
class _Check:
    """The state of one check. jsonschema's keywords take no such argument, so it is in a context variable."""

    normal: NormalizedSchema
    deadline: float
    faults: dict[tuple[str, int], ValidationError | None] = field(default_factory=dict)  # by reference and value's id
    patterns: dict[str, "regex.Pattern[str]"] = field(default_factory=dict)


_check = ContextVar[_Check]("check")


def first_fault(normal: NormalizedSchema, value: Any) -> str | None:
    """Says where and why a value does not fit, in a clause, or returns None if it does."""
    formats = jsonschema.FormatChecker(CHECKED_FORMATS)
    validator = _validator_class()(normal.document, format_checker=formats, registry=referencing.Registry())
    token = _check.set(_Check(normal, time.thread_time() + MAX_CPU_SECONDS))
    try:
        fault = next(validator.iter_errors(value), None)
    except CheckLimitExceeded as error:
        return f"it could not be checked, since {error}"
    except RecursionError:
        return "it could not be checked, since it or the schema is nested too deeply"
    finally:
        _check.reset(token)
    if fault is None:
        return None
    message = fault.message if len(fault.message) <= 240 else f"{fault.message[:100]} ... {fault.message[-130:]}"
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault.path)
    return f"at {place.removeprefix('.')[:200]}, {message}" if place else message


def surely_matches(pattern: str, text: str) -> bool:
    """Whether a schema's pattern is found in a text. False if that cannot be told."""
    try:
        return _search(_compiled(pattern), text)
    except CheckLimitExceeded:
        return False


def _compiled(pattern: str) -> "regex.Pattern[str]":
    try:
        translated = translate(pattern)
        if translated.size > MAX_PATTERN_SIZE:
            raise ValueError("it repeats too much")
        return regex.compile(translated.exact, cache_pattern=translated.size < 1000)
    except (ValueError, OverflowError, regex.error) as error:
        raise CheckLimitExceeded(f"the pattern {pattern!r:.60} cannot be used ({error})") from None


def _search(pattern: "regex.Pattern[str]", text: str) -> bool:
    try:
        return bool(pattern.search(text, timeout=MAX_MATCH_SECONDS, concurrent=True))
    except TimeoutError:
        raise CheckLimitExceeded("a pattern takes too long to match") from None


def _matches(pattern: str, text: str) -> bool:
    _watch_the_time()
    compiled = _check.get().patterns
    if pattern not in compiled:
        if len(compiled) >= 16:
            compiled.clear()
        compiled[pattern] = _compiled(pattern)
    return _search(compiled[pattern], text)


def _watch_the_time() -> None:
    raise_if_cancelled()
    if time.thread_time() > _check.get().deadline:
        raise CheckLimitExceeded("the schema takes too long to apply")


def _reference(validator: Any, reference: str, value: Any, _: Json) -> Errors:
    """Applies each definition to each value once, which keeps nested alternatives from multiplying."""
    check = _check.get()
    key = (reference, id(value))
    if key not in check.faults:
        check.faults[key] = ValidationError("the schema refers only to itself")
        check.faults[key] = next(validator.descend(value, check.normal.target(reference)), None)
    if fault := check.faults[key]:
        yield ValidationError(fault.message, path=fault.path)


def _pattern(_: Any, pattern: str, value: Any, __: Json) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: Any, _: Json) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, node in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], node, path=key)


def _is_listed(key: str, schema: Json) -> bool:
    return key in schema.get("properties", ()) or any(_matches(p, key) for p in schema.get("patternProperties", ()))


def _other_key(validator: Any, node: Node, value: Json, key: str) -> Errors:
    if node is False:
        yield ValidationError(f"the key {key!r} is not allowed")
    else:
        yield from validator.descend(value[key], node, path=key)


def _additional_properties(validator: Any, node: Node, value: Any, schema: Json) -> Errors:
    for key in value if isinstance(value, dict) else ():
        if not _is_listed(key, schema):
            yield from _other_key(validator, node, value, key)


def _unevaluated_properties(validator: Any, node: Node, value: Any, schema: Json) -> Errors:
    if not isinstance(value, dict):
        return
    applied = list(_applied(validator, schema, value))
    for part in applied:
        if "additionalProperties" in part or ("unevaluatedProperties" in part and part is not schema):
            return
    for key in value:
        if not any(_is_listed(key, part) for part in applied):
            yield from _other_key(validator, node, value, key)


def _applied(validator: Any, schema: Node, value: Json) -> Iterator[Json]:
    """The schema, and those within it that the object itself fits."""
    if isinstance(schema, bool):
        return
    _watch_the_time()
    yield schema
    inner = [*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    inner += [node for key, node in schema.get("dependentSchemas", {}).items() if key in value]
    if "$ref" in schema:
        inner.append(_check.get().normal.target(schema["$ref"]))
    if "if" in schema:
        branch = "then" if _fits(validator, schema["if"], value) else "else"
        inner += [schema["if"], schema.get(branch, True)]
    for node in inner:
        if _fits(validator, node, value):
            yield from _applied(validator, node, value)


def _fits(validator: Any, node: Node, value: Any) -> bool:
    return next(validator.descend(value, node), None) is None


def _multiple_of(validator: Any, step: float, value: Any, _: Json) -> Errors:
    """In decimals, as the numbers were written: in binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _timed(keyword: Keyword) -> Keyword:
    def timed(validator: Any, argument: Any, value: Any, schema: Json) -> Errors | None:
        _watch_the_time()
        return keyword(validator, argument, value, schema)

    return timed


@cache
def _validator_class() -> Any:
    """jsonschema's validator, without the keywords that would match a user's pattern by Python's rules for ever."""
    keywords = jsonschema.Draft202012Validator.VALIDATORS | {
        "$ref": _reference,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "unevaluatedProperties": _unevaluated_properties,
        "multipleOf": _multiple_of,
    }
    timed = {name: _timed(keyword) for name, keyword in keywords.items()}
    return jsonschema.validators.extend(jsonschema.Draft202012Validator, timed)
