"""Schemas for people in a hurry: `supplier, total float`, or `{"supplier": "string", "total": "number"}`."""

import re

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json

TYPES: dict[str, Json] = {
    **{word: {"type": "string"} for word in ("str", "string", "text")},
    **{word: {"type": "integer"} for word in ("int", "integer")},
    **{word: {"type": "number"} for word in ("float", "number")},
    **{word: {"type": "boolean"} for word in ("bool", "boolean")},
    "date": {"type": "string", "format": "date"},
    "list": {"type": "array", "items": {"type": "string"}},
}
FIELD = re.compile(r"(?P<name>[^\s:{}\[\]\"]+)(?:[\s:]+(?P<type>\S+))?")


def field_schema(word: str) -> Json | None:
    """The schema for a type's name, for choices such as `low|high`, or for a list of either, such as `int[]`."""
    if word.endswith("[]"):
        items = field_schema(word.removesuffix("[]").removeprefix("(").removesuffix(")")) if len(word) < 1000 else None
        return items and {"type": "array", "items": items}
    if "|" in word:
        return {"type": "string", "enum": word.split("|")}
    return TYPES.get(word.lower())


def with_fields(fields: Json) -> Json:
    """The schema of an object that has just these fields."""
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def read_short_form(text: str) -> Json:
    """Reads fields between commas or line breaks. Each is a name and perhaps a type, which is `str` if left out."""
    fields: Json = {}
    for entry in filter(None, map(str.strip, re.split("[,\n]", text))):
        match = FIELD.fullmatch(entry)
        schema = field_schema(match["type"] or "str") if match else None
        if not match or not schema:
            raise RequestError(
                f"The schema's field {entry!r:.60} must be a name with no spaces, and then perhaps str, int, float, "
                "bool, date, choices such as low|high, or a list such as int[]."
            )
        if match["name"] in fields:
            raise RequestError(f"The schema has the field {match['name']!r:.60} twice. Rename one.")
        fields[match["name"]] = schema
    if not fields:
        raise RequestError("The schema is empty. Give a JSON Schema, or fields such as 'supplier, total float'.")
    return with_fields(fields)
