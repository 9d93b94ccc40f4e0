"""Takes a schema in any of the forms that users give, down to a list of fields such as `supplier, total float`."""

import json
import math
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pydantic

from qwenlet.core.errors import RequestError
from qwenlet.core.json import TYPES, Json, require_shallow
from qwenlet.core.report import notice
from qwenlet.schema.normal import BARE_NUMBERS_KEYWORD, KEYWORDS, NormalizedSchema, normalize

MAX_CHARACTERS = 4 << 20
NOTES = {"title", "description", "default", "examples", "definitions", "id", "deprecated", "readOnly", "writeOnly"}
FORMS = "a JSON Schema, fields such as 'supplier, total float', or a type such as a pydantic model or a dataclass"
FIELD_TYPES: dict[str, Json] = {
    **{word: {"type": "string"} for word in ("str", "string", "text")},
    **{word: {"type": "integer"} for word in ("int", "integer")},
    **{word: {"type": "number"} for word in ("float", "number")},
    **{word: {"type": "boolean"} for word in ("bool", "boolean")},
    "date": {"type": "string", "format": "date"},
    "list": {"type": "array", "items": {"type": "string"}},
}
FIELD = re.compile(
    r"""\s*(?P<name>[^\s:,?(){}\[\]"]+)(?P<optional>\?)?(?P<nested>(?:\[\])?\??\()?"""
    r"""(?(nested)|(?:[ \t:]+(?P<type>[^\s,"()]*(?:\([^\s,"()]*\))?[^\s,"()]*))?)"""
)
FIELD_END = re.compile(r"""(?P<optional>\?)?[ \t]*(?:"(?P<description>[^"]*)")?[ \t\r]*(?=[,\n)]|$)[,\s]*""")
NO_CHOICES = ("str", "int", "integer", "float", "bool", "boolean")  # the other types' names are ordinary words too
MAX_FIELD_NESTING = 4
STRING_AND_BARE_NUMBER = re.compile(
    r"""(?P<key>"(?:[^"\\]|\\.)*")(?:(?P<colon>\s*:\s*)(?P<number>-?\d+(?:[.,']\d+)*)(?:,(?=\s*[,}]))?)?"""
)


@dataclass(frozen=True)
class Schema:
    """What an answer must fit."""

    json: Json  # as a plain JSON Schema, to store or to send on
    normal: NormalizedSchema
    adapter: "pydantic.TypeAdapter[Any] | None" = None  # if a Python type was given

    @property
    def standard(self) -> Json:
        """The schema to show to a model or to send to another server."""
        return {key: value for key, value in self.json.items() if key != BARE_NUMBERS_KEYWORD}

    def with_quotes(self, text: str) -> str:
        """Returns an answer as JSON, with quotes around the bare numbers that the schema allows."""
        keys = self.normal.bare_number_keys

        def quoted(match: re.Match[str]) -> str:
            if match["number"] and json.loads(match["key"]) in keys:
                return f'{match["key"]}{match["colon"]}"{match["number"]}"'
            return match[0]

        return STRING_AND_BARE_NUMBER.sub(quoted, text) if keys else text

    def why_not(self, value: Any) -> str | None:
        """Says in a sentence why a JSON value does not fit, or returns None if it does."""
        reason = why_not(self.normal, value)
        return reason and f"The answer does not fit the schema: {reason}."

    def parse(self, text: str) -> Any:
        """The object that a JSON text stands for. Raises ValueError, with a sentence, if it does not fit."""
        try:
            value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The answer is not valid JSON: {error}.") from None
        if reason := self.why_not(value):
            raise ValueError(reason)
        if not self.adapter:
            return value
        try:
            return self.adapter.validate_json(text)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the top"
            raise ValueError(f"The answer does not fit the schema: at {place}, {fault['msg']}.") from None


def why_not(normal: NormalizedSchema, value: Any) -> str | None:
    """Says where and why a value does not fit, in a clause, or returns None if it does."""
    from qwenlet.schema.validation import first_fault  # jsonschema is slow to import

    return first_fault(normal, value)


def _finite(spelled: str) -> float:
    number = float(spelled)
    if not math.isfinite(number):
        raise ValueError(f"{spelled[:40]} is not a finite number")
    return number


def read_schema(given: Any) -> Schema:
    """Takes a JSON Schema, OpenAI's wrapper around one, the short form, or a Python type that pydantic knows."""
    if isinstance(given, Schema):
        return given
    adapter = None
    if isinstance(given, str):
        schema = _from_text(given)
    elif isinstance(given, Mapping):
        schema = _from_object(dict(given))
    elif isinstance(given, bool):
        schema = {} if given else {"not": {}}
    elif isinstance(given, type) or typing.get_origin(given) or hasattr(given, "model_json_schema"):
        adapter, schema = _from_type(given)
    else:
        raise RequestError(f"The schema must be {FORMS}.")
    schema = plain_json(schema, "The schema")
    return Schema(schema, normalize(schema), adapter)


def plain_json(schema: Json, name: str) -> Json:
    """A copy made of JSON's own types. Refuses a schema that is too deep or too large."""
    require_shallow(schema, name)
    try:
        text = json.dumps(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must be plain JSON: {error}.") from None
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"{name} takes over {MAX_CHARACTERS >> 20} MiB. Shorten it.")
    copy: Json = json.loads(text)
    return copy


def _from_text(text: str) -> Json:
    if "{" not in re.sub('"[^"]*"', "", text) and not text.lstrip().startswith(("[", "{")):
        return _read_short_form(text)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise RequestError(f"The schema must be {FORMS}.")
    return _from_object(schema)


def _from_type(given: Any) -> tuple["pydantic.TypeAdapter[Any]", Json]:
    try:
        adapter = pydantic.TypeAdapter[Any](given if not isinstance(given, pydantic.BaseModel) else type(given))
        return adapter, given.model_json_schema() if hasattr(given, "model_json_schema") else adapter.json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise RequestError(f"{given!r:.80} has no JSON Schema. Give its fields plain types.") from error


def _from_object(given: Json) -> Json:
    """Unwraps a schema, and tells it from an object that would silently allow any JSON."""
    if given.get("type") == "json_schema" and isinstance(given.get("json_schema"), dict):
        given = given["json_schema"]
    is_wrapper = given.get("type") == "json_schema" or not given.keys() & KEYWORDS
    if is_wrapper and isinstance(given.get("schema"), dict):
        given = given["schema"]
    unknown = [key for key in given if key not in KEYWORDS | NOTES and not str(key).startswith(("$", "x-"))]
    if not unknown or "$schema" in given:
        return given
    fields = {
        key: _field_schema(word) if isinstance(word, str) and " " not in word else None for key, word in given.items()
    }
    if all(fields.values()) and not _has_only_notes_beside_a_type(given, unknown):
        return _with_fields(fields)
    if not given.keys() & KEYWORDS:
        raise RequestError(
            f"The schema is no JSON Schema, and would allow anything: {unknown[0]!r:.60} is not a keyword. "
            'Put the fields under {"type": "object", "properties": ...}, or list them as in "supplier, total float".'
        )
    return given


def _has_only_notes_beside_a_type(given: Json, unknown: list[str]) -> bool:
    """Whether this is like {"type": "string", "name": "date"}, a schema, and not like a list of fields."""
    return given.get("type") in TYPES and not any(given[key] in TYPES for key in unknown)


def _field_schema(word: str) -> Json | None:
    """The schema for a type's name, for choices such as `low|high`, or for a list of either, such as `int[]`.

    `?` after it allows null, and so does `|null`.
    """
    if word.count("[]") > MAX_FIELD_NESTING:
        return None
    if word.endswith("?"):
        schema = _field_schema(word.rstrip("?") or "str")
        return schema and _or_null(schema)
    if word.endswith("[]"):
        items = _field_schema(word.removesuffix("[]").removeprefix("(").removesuffix(")"))
        return items and {"type": "array", "items": items}
    if "|" not in word:
        return FIELD_TYPES.get(word.lower())
    choices = word.removeprefix("(").removesuffix(")").split("|")
    others = [choice for choice in choices if choice.lower() not in ("null", "none")]
    if len(others) == 1 and len(choices) > 1 and (schema := _field_schema(others[0])):
        return _or_null(schema)
    if types := [choice for choice in choices if choice.lower() in FIELD_TYPES]:
        if len(types) == len(others) or any(choice.lower() in NO_CHOICES for choice in types):
            raise RequestError(
                f"{word!r:.60} would be a choice between words, and {types[0]} is a type. Give one type, with ? after "
                'it if it may be null. For those very words, use a JSON Schema with an "enum".'
            )
        notice("%r is read as a choice between those words, and not as the type %s.", word, types[0])
    schema = {"type": "string", "enum": [choice for choice in choices if choice != "null"]}
    return _or_null(schema) if "null" in choices else schema


def _or_null(schema: Json) -> Json:
    if isinstance(schema["type"], list):
        return schema
    values = {"enum": [*schema["enum"], None]} if "enum" in schema else {}
    return schema | {"type": [schema["type"], "null"]} | values


def _with_fields(fields: Json) -> Json:
    """The schema of an object that has just these fields."""
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _read_short_form(text: str) -> Json:
    """Reads fields between commas or line breaks. Each is a name, perhaps a type, and perhaps text in quotes."""
    text = text.strip(", \t\r\n")
    if not text:
        raise RequestError("The schema is empty. Give a JSON Schema, or fields such as 'supplier, total float'.")
    schema, end = _read_fields(text, 0, 0)
    if end < len(text):
        raise _bad_field(text, end)
    return schema


def _read_fields(text: str, position: int, depth: int) -> tuple[Json, int]:
    """Returns the object whose fields begin at a position, and where they end."""
    fields: Json = {}
    while position < len(text) and text[position] != ")":
        match = FIELD.match(text, position)
        if not match or depth > MAX_FIELD_NESTING:
            raise _bad_field(text, position)
        if match["nested"]:
            members, end = _read_fields(text, match.end(), depth + 1)
            schema = {"type": "array", "items": members} if match["nested"].startswith("[]") else members
            rest = FIELD_END.match(text, end + 1) if end < len(text) and members["properties"] else None
        else:
            schema = _field_schema(match["type"] or "str") or {}
            rest = FIELD_END.match(text, match.end())
        if not (schema and rest):
            raise _bad_field(text, position)
        if match["name"] in fields:
            raise RequestError(f"The schema has the field {match['name']!r:.60} twice. Rename one.")
        if match["optional"] or rest["optional"] or "?" in (match["nested"] or ""):
            schema = _or_null(schema)
        fields[match["name"]] = schema | ({"description": rest["description"]} if rest["description"] else {})
        position = rest.end()
    return _with_fields(fields), position


def _bad_field(text: str, position: int) -> RequestError:
    entry = re.split("[,\n]", text[position:].strip())[0]
    return RequestError(
        f"The schema's field {entry!r:.60} must be a name with no spaces, and then perhaps str, int, float, bool, "
        "date, choices such as low|high, or a list such as int[] or lines[](item, amount float). A ? allows null, "
        "and text in quotes describes it."
    )
