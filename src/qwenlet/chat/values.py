"""Gives types to a tool call's arguments, which the model writes as bare text."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qwenlet.core.json import TYPES, require_shallow, type_of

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
