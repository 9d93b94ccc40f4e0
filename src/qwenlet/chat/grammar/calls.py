"""Writes the rules for tool calls: in JSON, or in Qwen3.5's tags, where only strings are not JSON but bare text."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from qwenlet.chat.grammar.rules import Rules
from qwenlet.chat.grammar.spacing import COMMA, STYLE_BITS, STYLED_COMMA, in_any_style
from qwenlet.chat.grammar.values import NUM_BITS, Member, ValueRules, counts, repeat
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

    separator = ""  # before a listed parameter that is not the first
    other_separator = ""  # likewise, before one that is not listed
    first_bit = 0  # of a rule's parameter that is free to count the tool's parameters
    ending: str  # after the last parameter

    def __init__(self, rules: Rules, name: str, parameters: NormalizedSchema) -> None:
        self._rules = rules
        self._name = name
        self._shapes = Shapes(parameters)
        self._json = ValueRules(rules, self._shapes)

    def call(self, with_schema: bool) -> str:
        """The rule for all that follows `<tool_call>`."""
        ways = self._argument_ways() if with_schema else []
        return self._call(self._rules.rule(" | ".join(ways) or self._any_arguments()))

    def _argument_ways(self) -> list[str]:
        """The alternatives for all the parameters, or none if the schema cannot be written as rules."""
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
        """Parameters come in any order. The rule's own parameter has a bit for each that has come, while bits last."""
        rest = self._rules.new_name()
        ways = []
        later_ways = []
        optional = [key for key in shape.keys if key not in shape.required]
        for bit, key in enumerate([*shape.required, *optional], self.first_bit):
            if parameter := self._parameter(key, self._shapes.member(shape, key), rest):
                once = f"set_bit({bit}) %if bit_clear({bit})" if bit < NUM_BITS else "_"
                ways.append(f"{parameter}::{once}")
                later_ways.append(f"{self.separator} {ways[-1]}")
            elif key in shape.required:
                return
        if other := self._other_parameter(shape):
            ways.append(f"{other} {rest}::_")
            later_ways.append(f"{self.other_separator} {ways[-1]}")
        if not ways:
            yield self._no_arguments()
            return
        required_bits = f"[{self.first_bit}:{min(self.first_bit + len(shape.required), NUM_BITS)}]"
        end = f"{self.ending} %if {f'is_ones({required_bits})' if shape.required else 'true'}"
        self._rules.define(f"{rest}::_", "\n | ".join([*later_ways, end]))
        first = rest
        if self.separator:
            first = self._rules.new_name()
            self._rules.define(f"{first}::_", "\n | ".join([*ways, end]))
        yield self._arguments(first)

    @abstractmethod
    def _call(self, arguments: str) -> str:
        """The rule for a call, given that for its arguments."""

    @abstractmethod
    def _arguments(self, first: str) -> str:
        """The rule for the arguments, given the name of that for all from the first parameter on."""

    @abstractmethod
    def _no_arguments(self) -> str:
        """The rule for the arguments of a tool that takes none."""

    @abstractmethod
    def _any_arguments(self) -> str:
        """The rule for any parameters with any values."""

    @abstractmethod
    def _parameter(self, key: str, nodes: Nodes, rest: str) -> str | None:
        """The rule for a listed parameter and then `rest`, or None if no value fits. It ends in a rule's name."""

    @abstractmethod
    def _other_parameter(self, shape: Shape) -> str | None:
        """The rule for a parameter that is not listed, if there may be one."""


def _is_open(shape: Shape) -> bool:
    """Whether a tool takes parameters of any name. One with no schema or with empty `properties` takes none."""
    unlisted = shape.parts and not shape.every("properties")
    return bool(shape.wants_other_keys and (unlisted or shape.every("additionalProperties")))


class JsonCallRules(CallRules):
    """`{"name": "f", "arguments": {"key": "value"}}`, with or without a line of its own."""

    separator = STYLED_COMMA
    other_separator = COMMA
    first_bit = STYLE_BITS
    ending = "CLOSE_OBJECT"

    def _call(self, arguments: str) -> str:
        members = [Member("name", self._json.constant(self._name), True), Member("arguments", arguments, True)]
        return f'"\\n"? {self._json.object_of(members)} CALL_END'

    def _arguments(self, first: str) -> str:
        return in_any_style(first)

    def _no_arguments(self) -> str:
        return "OPEN_OBJECT CLOSE_OBJECT"

    def _any_arguments(self) -> str:
        return "any_object"

    def _parameter(self, key: str, nodes: Nodes, rest: str) -> str | None:
        value = self._json.rule(nodes)
        return value and self._json.member(key, value, f"{rest}::_")

    def _other_parameter(self, shape: Shape) -> str | None:
        return self._json.other_member(shape) if _is_open(shape) or shape.every("patternProperties") else None


class TagCallRules(CallRules):
    """`<function=f>`, and then `<parameter=key>` for each parameter."""

    ending = json.dumps("</function>\n</tool_call>")

    def _call(self, arguments: str) -> str:
        opening = self._rules.literal(f"\n<function={self._name}>\n")
        return f"{opening} {arguments}"

    def _arguments(self, first: str) -> str:
        return f"{first}::0"

    def _no_arguments(self) -> str:
        return self.ending

    def _any_arguments(self) -> str:
        return f'("<parameter=" {OTHER_KEY} ">\\n" {self._rules.terminal(f"BARE {VALUE_END}")})* {self.ending}'

    def _parameter(self, key: str, nodes: Nodes, rest: str) -> str | None:
        opening = self._rules.literal(f"<parameter={key}>\n")
        value = self._value(nodes)
        return value and f"{opening} {value} {rest}"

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
            if spellings := [self._rules.literal(word) for value in shape.values for word in _spellings(value)]:
                yield self._rules.terminal(f"({' | '.join(spellings)}) {VALUE_END}")
            yield from (f"{way} {VALUE_END}" for way in self._json.nested_constants(shape.values))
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
    """The ways to write a scalar in a tag."""
    if isinstance(value, list | dict):
        return []
    if isinstance(value, str):
        return [value]
    if isinstance(value, bool | None):
        return [str(value), json.dumps(value)]
    return [json.dumps(value, ensure_ascii=False)]
