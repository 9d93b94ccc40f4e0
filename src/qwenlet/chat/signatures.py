"""Gives a tool call's arguments, which the model writes as bare text, the types that the tool's schema has for them."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qwenlet.core.json import TYPES, Json, require_shallow, type_of
from qwenlet.schema.normal import NormalizedSchema, normalize
from qwenlet.schema.reading import plain_json
from qwenlet.schema.shapes import Nodes, Shapes

LITERALS = {"true": True, "false": False, "null": None, "none": None}
MAX_PYTHON_LITERAL = 100_000  # characters


@dataclass(frozen=True)
class Parameter:
    """What a parameter's schema says about how to read its text."""

    types: frozenset[str] = frozenset({"string"})
    words: frozenset[str] = frozenset()  # the strings that its enums list
    required: bool = False

    @property
    def is_text(self) -> bool:
        """Whether the value is the text itself, whatever that is, so that it can be streamed."""
        return self.types <= {"string"}

    def is_left_out(self, text: str) -> bool:
        """Models write an empty tag for an optional number or list that they do not mean to give."""
        return not (text.strip() or self.required or self.is_text or "string" in self.types)

    def read(self, text: str) -> Any:
        """The value that the text spells if it has one of the types, and otherwise the text."""
        if self.is_text or text in self.words:
            return text
        word = text.strip()
        try:
            value = _spelled_value(word)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return text
        may_be_text = "string" in self.types
        if isinstance(value, float) and value.is_integer() and "number" not in self.types and not may_be_text:
            value = int(value)
        kind = type_of(value)
        if kind == "string" or (kind == "null" and may_be_text and word not in ("null", "None")):
            return text
        fits = kind in self.types or (kind == "integer" and "number" in self.types)
        return value if fits else text


def _spelled_value(word: str) -> Any:
    """Reads JSON or Python's spelling of it."""
    if word.lower() in LITERALS:
        return LITERALS[word.lower()]
    try:
        value = json.loads(word)
    except ValueError:
        if not word.startswith(("[", "{")) or len(word) > MAX_PYTHON_LITERAL:
            raise
        value = ast.literal_eval(word)
    return sendable(value)


def sendable(value: Any) -> Any:
    """The value in JSON's types. Raises ValueError for infinity, a lone surrogate or too deep a nest."""
    require_shallow(value, "The value")
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())


@dataclass(frozen=True)
class Signature:
    """How to read each parameter of one tool."""

    listed: Mapping[str, Parameter] = field(default_factory=dict)
    other: Parameter = Parameter(frozenset(TYPES))

    def __getitem__(self, key: str) -> Parameter:
        return self.listed.get(key, self.other)


def read_parameters(function: Json) -> NormalizedSchema:
    """The schema of a tool's parameters. Only a strict tool's must be well formed."""
    name = f"The schema of the tool {function['name']}"
    return normalize(plain_json(function.get("parameters") or {}, name), name, forgiving=not function.get("strict"))


def signature_of(parameters: NormalizedSchema) -> Signature:
    """Gathers the parameters from every alternative of the schema."""
    shapes = Shapes(parameters)
    alternatives = shapes.of(shapes.root)
    members: dict[str, list[Nodes]] = {}
    others: list[Nodes] = []
    for shape in alternatives:
        if not shapes.spend(shape.cost):
            break
        others += map(shape.other_member, shape.key_patterns)
        if shape.wants_other_keys:
            others.append(shape.other_member())
        for key in shape.keys:
            members.setdefault(key, []).append(shapes.member(shape, key))
    required = {key for key in members if all(key in shape.required for shape in alternatives)}
    listed = {key: _parameter(shapes, ways, key in required) for key, ways in members.items()}
    return Signature(listed, _parameter(shapes, others, required=False))


def _parameter(shapes: Shapes, ways: list[Nodes], required: bool) -> Parameter:
    types: set[str] = set()
    words: set[str] = set()
    for nodes in ways:
        for shape in shapes.of(nodes):
            if not shapes.spend(shape.cost):
                return Parameter(frozenset(TYPES), required=required)
            types |= shape.types
            words.update(value for value in shape.values or () if isinstance(value, str))
    return Parameter(frozenset(types), frozenset(words), required)
