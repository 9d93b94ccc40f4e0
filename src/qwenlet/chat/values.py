"""What schemas say about values. A tool call's arguments are bare text, and get their types here."""

import ast
import copy
import json
import math
from collections.abc import Iterator
from typing import Any

from qwenlet.core.json import Json, require_shallow

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
PYTHON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
LITERALS = {"true": True, "false": False, "null": None, "none": None}


def _type_of(value: object) -> str:
    return PYTHON_TYPES.get(type(value), "null")


def referenced(schema: dict[str, Any], root: Any) -> Any:
    """What a `$ref` within the same document names, or None."""
    for step in str(schema["$ref"]).split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def allowed_types(schema: Any, root: Any) -> frozenset[str]:
    """The JSON types that a schema can accept, through references and alternatives."""
    types: set[str] = set()
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, dict):
            return ALL_TYPES
        branches = [
            branch for key in ("anyOf", "oneOf", "allOf") if isinstance(node.get(key), list) for branch in node[key]
        ]
        if node.get("nullable") is True:
            types.add("null")
        if declared := node.get("type"):
            types |= {str(name).lower() for name in (declared if isinstance(declared, list) else [declared])}
        elif isinstance(node.get("enum"), list) or "const" in node:
            types |= set(map(_type_of, [node["const"]] if "const" in node else node["enum"]))
        elif isinstance(node.get("$ref"), str):
            pending.append(referenced(node, root))
        elif branches:
            pending += branches
        else:
            types |= {"object"} if "properties" in node else {"array"} if "items" in node else ALL_TYPES
    return frozenset(types)


def typed(text: str, types: frozenset[str]) -> Any:
    """The value if it fits one of the types, and otherwise the text."""
    word = text.strip()
    for parse in (lambda word: LITERALS[word.lower()], json.loads, _python_container):
        try:
            value = parse(word)
            require_shallow(value, "The value")
            value = json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
        except (KeyError, ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
        kind = _type_of(value)
        if kind == "number" and "number" not in types and value == math.floor(value) and "string" not in types:
            kind, value = "integer", int(value)
        fits = kind in types or (kind == "integer" and "number" in types)
        spelled_out = kind != "null" or "string" not in types or word in ("null", "None")
        return value if fits and spelled_out and kind != "string" else text
    return text


def _python_container(word: str) -> Any:
    if not word.startswith(("[", "{")):
        raise ValueError
    return ast.literal_eval(word)


def _subschemas(schema: Any) -> Iterator[Json]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
                yield from _subschemas(value)


def without_other_keys(schema: Json) -> Json:
    """An object that lists its properties gets no others unless it says so: a small model would invent them for ever.

    A schema that merges objects stays as it is, since each would then rule out the other's properties."""
    parts = list(_subschemas(schema := copy.deepcopy(schema)))
    for part in parts:
        joined = [key for key in ("properties", "required", "$ref", "anyOf", "oneOf") if key in part]
        if "allOf" in part or (len(joined) > 1 and joined != ["properties", "required"]):
            return schema
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if listed and isinstance(listed, dict) and isinstance(required, list):
            wants_more = part.keys() & {"patternProperties", "minProperties"}
            if not wants_more and all(isinstance(key, str) and key in listed for key in required):
                part.setdefault("additionalProperties", False)
    return schema
