"""Writes the rules for JSON that fits a schema.

What cannot be written as a rule is left out, so the rules may allow more than the schema does. The finished value is
checked against all of it.
"""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qwenlet.chat.grammar.rules import Rules
from qwenlet.chat.grammar.spacing import COLON, COMMA, STYLED_COMMA, after_colon, in_any_style
from qwenlet.core.json import Json
from qwenlet.schema.shapes import Nodes, Shape, Shapes, comparable, identity

MAX_COUNT = 100_000  # of items or characters; a limit above it is only checked
MAX_KEYS = 5_000  # listed in one object; one with more is only checked
MAX_CONSTANT_RULES = 100  # of lists and objects in one enum; more are one terminal, which spares the parser
NUM_BITS = 64  # in the parameter of an llguidance rule
FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
BOUNDS = {"minimum": max, "exclusiveMinimum": max, "maximum": min, "exclusiveMaximum": min}
# A comma may follow, even after the last member. A model that wrote one to end the number must not have to add digits.
BARE_NUMBER = """/-?[0-9]{1,32}/ /[.,'][0-9]{1,32}/{0,8} (",")?"""


def counts(shape: Shape, what: str) -> tuple[int, int | None]:
    """The least and the most `Length`, `Items` or `Properties` that are worth a rule."""
    least = min(shape.at_least(f"min{what}"), MAX_COUNT)
    most = shape.at_most(f"max{what}")
    return least, None if most is None or most > MAX_COUNT else most


def repeat(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


class Member(NamedTuple):
    """A listed key of an object, and the rule for its value."""

    key: str
    value: str
    required: bool


class ValueRules:
    """The rules for the values within one schema. Call `finish` when all have been asked for."""

    def __init__(self, rules: Rules, shapes: Shapes, bare_number_keys: frozenset[str] = frozenset()) -> None:
        self._bare_number_keys = bare_number_keys
        self._rules = rules
        self._shapes = shapes
        self._names: dict[tuple[int, ...], str] = {(): "any"}
        self._undefined = deque[tuple[str, Nodes]]()

    def rule(self, nodes: Nodes) -> str | None:
        """The name of the rule for a value that fits all these schemas, or None if it is plain that none does."""
        if not self._shapes.of(nodes):
            return None
        key = identity(nodes)
        if key not in self._names:
            self._names[key] = self._rules.new_name()
            self._undefined.append((self._names[key], nodes))
        return self._names[key]

    def finish(self) -> None:
        """Defines the rules, the shallowest first, so that a schema past the bounds loses only its depths."""
        while self._undefined:
            name, nodes = self._undefined.popleft()
            self._rules.define(name, " | ".join(self.ways(nodes)) or "any")

    def ways(self, nodes: Nodes) -> list[str]:
        """The alternatives of the rule for these schemas."""
        ways: list[str] = []
        for shape in self._shapes.of(nodes):
            if not self._shapes.spend(shape.cost):
                return ["any"]
            ways += self.ways_of_shape(shape, shape.types)
        return list(dict.fromkeys(ways))

    def ways_of_shape(self, shape: Shape, types: frozenset[str]) -> Iterator[str]:
        """The alternatives for a value of one of these types."""
        if shape.values is not None:
            if scalars := [value for value in shape.values if not isinstance(value, list | dict)]:
                yield self._rules.terminal(" | ".join(map(self.constant, scalars)))
            yield from self.nested_constants(shape.values)
            return
        if "null" in types:
            yield '"null"'
        if "boolean" in types:
            yield from ('"true"', '"false"')
        if "integer" in types:
            yield from self._number(shape, "number" if "number" in types else "integer")
        if "string" in types:
            yield from self._string(shape)
        if "array" in types:
            yield from self._list(shape)
        if "object" in types:
            yield from self._object(shape)

    def constant(self, value: Any) -> str:
        """The rule for just this value. That for a scalar is a literal."""
        if isinstance(value, list):
            return f"OPEN_LIST {f' {COMMA} '.join(map(self.constant, value))} CLOSE_LIST"
        if isinstance(value, dict):
            members = (f"{self.constant(key)} {COLON} {self.constant(each)}" for key, each in value.items())
            return f"OPEN_OBJECT {f' {COMMA} '.join(members)} CLOSE_OBJECT"
        return self._rules.literal(json.dumps(value, ensure_ascii=False))

    def nested_constants(self, values: Sequence[Any]) -> list[str]:
        """The alternatives for the lists and objects among these values."""
        ways = [self.constant(value) for value in values if isinstance(value, list | dict)]
        return ways if len(ways) <= MAX_CONSTANT_RULES else [self._rules.terminal(" | ".join(ways))]

    def _first_that_compiles(self, schemas: list[Json], otherwise: str) -> str:
        """Has llguidance write the rule for a number or a string, from the first of these schemas that it takes."""
        for schema in schemas:
            body = f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
            if len(schema) > 1 and self._rules.compiles(body):
                return self._rules.rule(body)
        return otherwise

    def _number(self, shape: Shape, kind: str) -> Iterator[str]:
        bounds = {key: tightest(shape.every(key)) for key, tightest in BOUNDS.items() if shape.every(key)}
        lows = [bound for key, bound in bounds.items() if BOUNDS[key] is max]
        highs = [bound for key, bound in bounds.items() if BOUNDS[key] is min]
        if lows and highs and max(lows) > min(highs):
            return
        ordinary = {key: bound for key, bound in bounds.items() if abs(bound) < 1 << 53}
        steps = {"multipleOf": max(shape.every("multipleOf"))} if shape.every("multipleOf") else {}
        schemas = [{"type": kind} | limits for limits in (ordinary | steps, ordinary)]
        yield self._first_that_compiles(schemas, kind.upper())

    def _string(self, shape: Shape) -> Iterator[str]:
        least, most = counts(shape, "Length")
        if most is not None and least > most:
            return
        lengths: Json = {"minLength": least} if least else {}
        if most is not None:
            lengths["maxLength"] = most
        known = [name for name in shape.every("format") if name in FORMATS]  # any other is only a note
        formats = {"format": known[0]} if known else {}
        translated = filter(None, map(self._rules.pattern, shape.every("pattern")))
        wanted = [{"pattern": f"^{pattern.loose}$"} for pattern in translated]
        patterns = {"allOf": wanted} if wanted else {}
        tightest_first = (patterns | formats | lengths, patterns | lengths, patterns or formats, lengths)
        yield self._first_that_compiles([{"type": "string"} | limits for limits in tightest_first], "STRING")

    def _list(self, shape: Shape) -> Iterator[str]:
        least, most = counts(shape, "Items")
        num_fixed = max(map(len, shape.every("prefixItems")), default=0)
        if True in shape.every("uniqueItems") and not num_fixed:
            choices = self._few_values(shape.item(0))
            if choices is not None:
                yield from self._distinct(choices, least, len(choices) if most is None else min(most, len(choices)))
                return
        items: list[str] = []  # the rule at each fixed place, and then that for all further ones
        for index in range(num_fixed + 1):
            item = self.rule(shape.item(index))
            if item is None or index == most:
                most = index if most is None else min(most, index)
                break
            items.append(item)
        if most is not None and least > most:
            return
        rest = ""
        if len(items) > num_fixed and (most is None or most > len(items)):
            more = repeat(max(least - len(items), 0), None if most is None else most - len(items))
            rest = f"({COMMA} {items[-1]}){more}"
        for index in reversed(range(len(items))):
            from_here = self._rules.rule(f"{COMMA if index else ''} {items[index]} {rest}")
            rest = from_here if index < least else f"{from_here}?"
        yield f"OPEN_LIST {rest} CLOSE_LIST"

    def _few_values(self, nodes: Nodes) -> list[Any] | None:
        """All the values that fit, if the schemas list them."""
        values: dict[object, Any] = {}
        for shape in self._shapes.of(nodes):
            if shape.values is None:
                return None
            values |= {comparable(value): value for value in shape.values}
        return list(values.values())

    def _distinct(self, choices: list[Any], least: int, most: int) -> Iterator[str]:
        """A list in which each choice comes at most once."""
        if least > most:
            return
        if least == 0:
            yield "OPEN_LIST CLOSE_LIST"
        if most > 0:
            write = self._in_any_order if len(choices) <= NUM_BITS else self._in_their_order
            yield f"OPEN_LIST {write(list(map(self.constant, choices)), least, most)}::0 CLOSE_LIST"

    def _in_any_order(self, choices: list[str], least: int, most: int) -> str:
        """The rules' parameter has a bit for each choice that was taken."""
        item = self._rules.new_name()
        after = self._rules.new_name()
        ways = [f"{choice} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, choice in enumerate(choices)]
        self._rules.define(f"{item}::_", "\n | ".join(ways))
        goes_on = f"{COMMA} {item}::_ %if bit_count_lt(_, {most})"
        self._rules.define(f"{after}::_", f'{goes_on}\n | "" %if bit_count_ge(_, {least})')
        return item

    def _in_their_order(self, choices: list[str], least: int, most: int) -> str:
        """For more choices than a parameter has bits. The parameter counts those that were taken."""
        later = ""  # the rule for an item that is one of the choices after this one
        for num_later, choice in enumerate(reversed(choices)):
            after = self._rules.new_name()
            item = self._rules.new_name()
            ends = [f'"" %if ge(_, {least})']
            ways = [f"{choice} {after}::incr(_) %if ge(_, {max(least - 1 - num_later, 0)})"]
            if later:
                ends.append(f"{COMMA} {later}::_ %if lt(_, {most})")
                ways.append(f"{later}::_")
            self._rules.define(f"{after}::_", "\n | ".join(ends))
            self._rules.define(f"{item}::_", "\n | ".join(ways))
            later = item
        return later

    def _object(self, shape: Shape) -> Iterator[str]:
        """The listed keys come in their order, and any others after them."""
        if len(shape.keys) > MAX_KEYS:
            yield "any_object"
            return
        members: list[Member] = []
        for key in shape.keys:
            if value := self.rule(self._shapes.member(shape, key)):
                if key in self._bare_number_keys:
                    value = self._rules.rule(f"{value} | {BARE_NUMBER}")
                members.append(Member(key, value, key in shape.required))
            elif key in shape.required:
                return
        least, most = counts(shape, "Properties")
        num_required = len(shape.required)
        if most is not None and most <= num_required:
            members = [member for member in members if member.required]
        ending = "CLOSE_OBJECT"
        room = None if most is None else most - num_required
        if (room is None or room > 0) and (other := self.other_member(shape)):
            needed = max(least - len(members), 0)
            ending = self._rules.rule(f"({COMMA} {other}){repeat(needed, room and max(room, needed))} CLOSE_OBJECT")
            if not any(member.required for member in members):
                more = repeat(max(needed - 1, 0), room and max(room, needed) - 1)
                others = other if room == 1 else f"{other} ({COMMA} {other}){more}"
                yield f"OPEN_OBJECT {others} CLOSE_OBJECT"
        if members:
            yield self.object_of(members, ending)
        if not num_required and not least:
            yield "OPEN_OBJECT CLOSE_OBJECT"

    def object_of(self, members: list[Member], ending: str = "CLOSE_OBJECT") -> str:
        """The rule for an object with at least one of these members, in their order and in one style."""
        later = ""  # the rule for all from a later member on
        may_end = True
        for key, value, required in reversed(members):
            rest = f"{STYLED_COMMA} {later}::_" if later else ending
            if later and may_end:
                rest = self._rules.styled_rule(f"{rest} | {ending}") + "::_"
            skipped = f" | {later}::_" if later and not required else ""
            later = self._rules.styled_rule(f"{self.member(key, value, rest)}::_{skipped}")
            may_end = may_end and not required
        return self._rules.rule(in_any_style(later))

    def member(self, key: str, value: str, rest: str) -> str:
        """The rule for a listed key, its value and the rest of the object. It ends in a name that needs the style."""
        return f"{self.constant(key)} {self._rules.styled_rule(after_colon(f'{value} {rest}'))}"

    def other_member(self, shape: Shape) -> str | None:
        """The rule for a key that is not listed, with its value."""
        ways = []
        regexes = {pattern: self._regex(pattern) for pattern in shape.key_patterns}
        for pattern, regex in regexes.items():
            if value := self.rule(shape.other_member(pattern)):
                ways += [f"{key} {COLON} {value}" for key in self._other_key(shape, [regex] if regex else [])]
        if shape.wants_other_keys and (value := self.rule(shape.other_member())):
            unmatched = [f"~{regex}" for regex in regexes.values() if regex]
            ways += [f"{key} {COLON} {value}" for key in self._other_key(shape, unmatched)]
        return self._rules.rule(" | ".join(ways)) if ways else None

    def _other_key(self, shape: Shape, limits: list[str]) -> Iterator[str]:
        """The terminals for an unlisted key that fits `propertyNames` and these limits."""
        if shape.keys:
            limits = [*limits, f"~({' | '.join(map(self._rules.literal, shape.keys))})"]
        for names in self._shapes.of(tuple(shape.every("propertyNames"))):
            if names.values is not None:
                unlisted = [name for name in names.values if isinstance(name, str) and name not in shape.keys]
                yield from map(self.constant, unlisted)
                continue
            wanted = [*limits, *filter(None, map(self._regex, names.every("pattern")))]
            if counts(names, "Length") != (0, None):
                wanted.append(f"/(?s:.{repeat(*counts(names, 'Length'))})/")
            body = rf'"\"" (PLAIN_KEY & {" & ".join(wanted)}) "\""'
            yield self._rules.terminal(body) if wanted and self._rules.compiles(body, terminal=True) else "STRING"

    def _regex(self, source: str) -> str | None:
        pattern = self._rules.pattern(source)
        return f"/{pattern.loose}/" if pattern else None
