"""Writes the rules for tool calls: in JSON, or in Qwen3.5's tags, where only strings are not JSON but bare text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from qwenlet.chat.grammar.rules import Rules
from qwenlet.chat.grammar.values import COMMA, NUM_BITS, ValueRules, counts, repeat
from qwenlet.chat.qwen_format import CallForm
from qwenlet.core.errors import RequestError
from qwenlet.schema.normal import LARK_KEYWORD, NormalizedSchema
from qwenlet.schema.shapes import Nodes, Shape, Shapes

VALUE_END = json.dumps("\n</parameter>\n")
OTHER_KEY = r'/[^<>"\x27\n ][^<>\n]{0,63}/'
PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}  # the chat template writes earlier calls with these

_DATE = r"[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": r"[^@\s]+@[^@\s]+",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class CallRules(ABC):
    """The rules for one tool's calls, in one form."""

    separator = ""  # between two parameters
    ending: str  # of the call, after its last parameter

    def __init__(self, rules: Rules, name: str, parameters: NormalizedSchema) -> None:
        self._rules = rules
        self._name = name
        self._shapes = Shapes(parameters)
        self._json = ValueRules(rules, self._shapes)

    def call(self, with_schema: bool) -> str:
        """The rule for all that follows `<tool_call>`."""
        ways = self._argument_ways() if with_schema else []
        arguments = " | ".join(ways) or f"{self._any_parameters()} {self.ending}"
        return f"{self._opening()} {self._rules.rule(arguments)}"

    def _argument_ways(self) -> list[str]:
        """The alternatives for the parameters and the ending, or none if the schema cannot be written as rules."""
        ways: list[str] = []
        for shape in self._shapes.of(self._shapes.root):
            if not self._shapes.spend(shape.cost):
                ways.clear()
                break
            if "object" in shape.declared_types:
                ways += self._parameters(shape)
        self._json.finish()
        return ways

    def _parameters(self, shape: Shape) -> Iterator[str]:
        """Parameters come in any order. The rule's own parameter has a bit for each of the first 64 that has come."""
        rest = self._rules.new_name()
        ways = []
        optional = [key for key in shape.keys if key not in shape.required]
        for bit, key in enumerate([*shape.required, *optional]):
            if parameter := self._parameter(key, self._shapes.member(shape, key)):
                once = f"set_bit({bit}) %if bit_clear({bit})" if bit < NUM_BITS else "_"
                ways.append(f"{parameter} {rest}::{once}")
            elif key in shape.required:
                return
        if other := self._other_parameter(shape):
            ways.append(f"{other} {rest}::_")
        if not ways:
            yield self.ending
            return
        num_required = min(len(shape.required), NUM_BITS)
        end = f"{self.ending} %if {f'is_ones([0:{num_required}])' if num_required else 'true'}"
        self._rules.define(f"{rest}::_", "\n | ".join([*(f"{self.separator} {way}" for way in ways), end]))
        first = rest
        if self.separator:
            first = self._rules.new_name()
            self._rules.define(f"{first}::_", "\n | ".join([*ways, end]))
        yield f"{first}::0"

    @abstractmethod
    def _opening(self) -> str:
        """The rule for all that comes before the first parameter."""

    @abstractmethod
    def _any_parameters(self) -> str:
        """The rule for any parameters with any values."""

    @abstractmethod
    def _parameter(self, key: str, nodes: Nodes) -> str | None:
        """The rule for a listed parameter, or None if no value fits."""

    @abstractmethod
    def _other_parameter(self, shape: Shape) -> str | None:
        """The rule for a parameter that is not listed, if there may be one."""


def _is_open(shape: Shape) -> bool:
    """Whether a tool takes parameters of any name. One with no schema or with empty `properties` takes none."""
    unlisted = shape.parts and not shape.every("properties")
    return bool(shape.wants_other_keys and (unlisted or shape.every("additionalProperties")))


class JsonCallRules(CallRules):
    """`{"name": "f", "arguments": {"key": "value"}}`, with or without a line of its own."""

    separator = COMMA
    ending = '"}}" CALL_END'

    def _opening(self) -> str:
        name = json.dumps(self._name, ensure_ascii=False)
        return self._rules.terminal('"\\n"? ' + self._rules.literal(f'{{"name": {name}, "arguments": {{'))

    def _any_parameters(self) -> str:
        return f'(STRING ": " any ({COMMA} STRING ": " any)*)?'

    def _parameter(self, key: str, nodes: Nodes) -> str | None:
        return self._json.member(key, nodes)

    def _other_parameter(self, shape: Shape) -> str | None:
        return self._json.other_member(shape) if _is_open(shape) or shape.every("patternProperties") else None


class TagCallRules(CallRules):
    """`<function=f>`, and then `<parameter=key>` for each parameter."""

    ending = json.dumps("</function>\n</tool_call>")

    def _opening(self) -> str:
        return self._rules.literal(f"\n<function={self._name}>\n")

    def _any_parameters(self) -> str:
        return f'("<parameter=" {OTHER_KEY} ">\\n" {self._rules.terminal(f"BARE {VALUE_END}")})*'

    def _parameter(self, key: str, nodes: Nodes) -> str | None:
        opening = self._rules.literal(f"<parameter={key}>\n")
        value = self._value(nodes)
        return value and f"{opening} {value}"

    def _other_parameter(self, shape: Shape) -> str | None:
        ways = []
        for source in shape.key_patterns:
            pattern = self._rules.pattern(source)
            if pattern and (value := self._value(shape.other_member(source))):
                ways.append(f"{self._other_key(shape, f'/{pattern.loose}/')} {value}")
        if _is_open(shape) and (value := self._value(shape.other_member())):
            ways.append(f"{self._other_key(shape)} {value}")
        return self._rules.rule(" | ".join(ways)) if ways else None

    def _other_key(self, shape: Shape, *limits: str) -> str:
        listed = [f"~({' | '.join(map(self._rules.literal, shape.keys))})"] if shape.keys else []
        body = f'"<parameter=" ({" & ".join([OTHER_KEY, *listed, *limits])}) ">\\n"'
        if not self._rules.compiles(body, terminal=True):
            body = f'"<parameter=" {OTHER_KEY} ">\\n"'
        return self._rules.terminal(body)

    def _value(self, nodes: Nodes) -> str | None:
        """The rule for a value with its closing tag, or None if no value fits."""
        ways: list[str] = []
        for shape in self._shapes.of(nodes):
            if not self._shapes.spend(shape.cost):
                return self._rules.terminal(f"BARE {VALUE_END}")
            ways += self._ways(shape)
        return self._rules.rule(" | ".join(dict.fromkeys(ways))) if ways else None

    def _ways(self, shape: Shape) -> Iterator[str]:
        if shape.values is not None:
            spellings = [self._rules.literal(word) for value in shape.values for word in _spellings(value)]
            yield self._rules.terminal(f"({' | '.join(spellings)}) {VALUE_END}")
            return
        if "string" in shape.types:
            yield self._text(shape)
        for way in self._json.ways_of_shape(shape, shape.types - {"string"}):
            yield f"{way} {VALUE_END}"
        for kind in sorted(shape.types):
            yield from (f'"{word}" {VALUE_END}' for word in PYTHON_WORDS.get(kind, ()))

    def _text(self, shape: Shape) -> str:
        for grammar in shape.every(LARK_KEYWORD):
            body = f"%lark {{\n{grammar}\n}}"
            if not self._rules.compiles(body):
                raise RequestError(f"The grammar of the tool {self._name} is not valid Lark. Check its syntax.")
            return f"{self._rules.rule(body)} {VALUE_END}"
        translated = filter(None, map(self._rules.pattern, shape.every("pattern")))
        patterns = [f"/{pattern.loose}/" for pattern in translated]
        formats = [f"/{FORMATS[name]}/" for name in shape.every("format") if name in FORMATS]
        lengths = [f"/(?s:.{repeat(*counts(shape, 'Length'))})/"] if counts(shape, "Length") != (0, None) else []
        for limits in (patterns + formats + lengths, patterns + lengths, patterns, lengths):
            body = f"({' & '.join([*limits, 'BARE'])}) {VALUE_END}"
            if limits and self._rules.compiles(body, terminal=True):
                return self._rules.terminal(body)
        return self._rules.terminal(f"BARE {VALUE_END}")


CALL_RULES: dict[CallForm, type[CallRules]] = {"tags": TagCallRules, "json": JsonCallRules}


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, bool | None):
        return [str(value), json.dumps(value)]
    return [json.dumps(value, ensure_ascii=False)]
