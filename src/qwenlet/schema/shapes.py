"""Multiplies out a schema's alternatives into shapes, each of which can be read with no look at any other schema.

The work is bounded. Past the bounds a shape allows more than its schema does, which the final check makes up for.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from propcache import cached_property

from qwenlet.core.json import TYPES, Json, type_of
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.schema.normal import Node, NormalizedSchema

MAX_COMBINATIONS = 128  # of several choices that apply to one value
MAX_DEPTH = 100  # of references and alternatives that apply to one value
LEAST_STEPS = 5_000
STEPS_PER_NODE = 100
MOST_STEPS = 500_000
MAX_CPU_SECONDS = 5.0  # for steps that are slow in themselves, such as matching a pattern

JOINING = {"$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "dependentRequired", "dependentSchemas"}
UNEXPANDED: Json = {"additionalProperties": True}  # stands for alternatives that may name further properties

Nodes = tuple[Node, ...]  # schemas that all apply to one value
Parts = tuple[Json, ...]


def comparable(value: Any) -> Any:
    """A hashable form in which values are equal as JSON's are: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(comparable, value))
    return (bool, value) if isinstance(value, bool) else value


@dataclass(frozen=True)
class Shape:
    """One way to fit a schema: the value must fit all the parts, whose joining keywords are already applied."""

    parts: Parts

    def every(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def at_least(self, keyword: str) -> int:
        return max(self.every(keyword), default=0)

    def at_most(self, keyword: str) -> int | None:
        return min(self.every(keyword), default=None)

    @cached_property
    def declared_types(self) -> frozenset[str]:
        """The types that `type` allows. Integers are among the numbers."""
        types = frozenset(TYPES)
        for names in self.every("type"):
            types &= {*names, "integer"} if "number" in names else set(names)
        return types

    @cached_property
    def types(self) -> frozenset[str]:
        """The types that are meant. A schema with properties or items and no type means an object or a list."""
        if self.values is not None:
            return frozenset(map(type_of, self.values))
        if self.every("type"):
            return self.declared_types
        if self.every("properties"):
            return frozenset({"object"})
        if self.every("items") or self.every("prefixItems"):
            return frozenset({"array"})
        return self.declared_types

    @cached_property
    def values(self) -> list[Any] | None:
        """The values that `enum` and `const` allow, each once, or None if there is neither."""
        lists = [*([value] for value in self.every("const")), *self.every("enum")]
        if not lists:
            return None
        common = {comparable(value): value for value in lists[0] if self._has_declared_type(value)}
        for other in lists[1:]:
            allowed = set(map(comparable, other))
            common = {key: value for key, value in common.items() if key in allowed}
        return list(common.values())

    def _has_declared_type(self, value: Any) -> bool:
        is_whole = isinstance(value, float) and value.is_integer()
        return ("integer" if is_whole else type_of(value)) in self.declared_types

    @cached_property
    def required(self) -> dict[str, None]:
        """The required keys, as an ordered set."""
        return {key: None for keys in self.every("required") for key in keys}

    @cached_property
    def keys(self) -> list[str]:
        """The keys that are listed or required, in order."""
        listed = {key: None for properties in self.every("properties") for key in properties}
        return list(listed | self.required)

    @property
    def key_patterns(self) -> list[str]:
        return [pattern for patterns in self.every("patternProperties") for pattern in patterns]

    @cached_property
    def cost(self) -> int:
        """About how many steps it takes to go through the shape."""
        num_places = len(self.keys) + sum(map(len, self.every("prefixItems") + self.every("patternProperties")))
        return 1 + num_places * len(self.parts) // 4 + sum(map(len, self.every("enum"))) // 10

    @property
    def wants_other_keys(self) -> bool:
        """An object that lists properties gets no others unless it asks: a small model would invent them for ever."""
        if False in self.every("additionalProperties"):
            return False
        asks = self.every("additionalProperties") or self.at_least("minProperties") > len(self.keys)
        lists = any(node is not False for properties in self.every("properties") for node in properties.values())
        return bool(asks) or not (lists or self.every("patternProperties"))

    def other_member(self, pattern: str | None = None) -> Nodes:
        """What the value under an unlisted key must fit, if the key matches this one of `patternProperties` or none."""
        return tuple(
            part.get("patternProperties", {}).get(pattern, part.get("additionalProperties", True))
            for part in self.parts
        )

    def item(self, index: int) -> Nodes:
        """What the item at an index must fit."""
        return tuple(
            part["prefixItems"][index] if index < len(part.get("prefixItems", ())) else part.get("items", True)
            for part in self.parts
        )


@dataclass(frozen=True)
class Field:
    """What a schema says of one value, over all its alternatives."""

    types: frozenset[str] = frozenset(TYPES)
    values: tuple[Any, ...] = ()  # that an enum lists
    is_date: bool = False
    is_scale: bool = False  # a number between two bounds
    description: str = ""
    item: "Field | None" = None
    members: dict[str, "Field"] = field(default_factory=dict)
    required: frozenset[str] = frozenset()

    @property
    def is_bool(self) -> bool:
        """Whether it is true or false, or perhaps null."""
        return self.types - {"null"} == {"boolean"}


def identity(nodes: Sequence[Node]) -> tuple[int, ...]:
    """What tells one set of schemas from another."""
    return tuple(dict.fromkeys(id(node) for node in nodes if node is not True and node != {}))


class Shapes:
    """The shapes within one schema."""

    def __init__(self, normal: NormalizedSchema) -> None:
        self.root: Nodes = (normal.root,)
        self._normal = normal
        self._steps_left = min(LEAST_STEPS + STEPS_PER_NODE * normal.size, MOST_STEPS)
        self._deadline = time.thread_time() + MAX_CPU_SECONDS
        self._shapes: dict[tuple[int, ...], list[Shape]] = {}
        self._expanded: dict[int, list[Parts]] = {}
        self._made: list[Json] = []  # schemas made here, which must live on since their ids are keys

    def spend(self, steps: int) -> bool:
        """Counts work that is done on this schema, and says whether more may be."""
        raise_if_cancelled()
        self._steps_left -= steps
        return self._steps_left > 0 and time.thread_time() < self._deadline

    def of(self, nodes: Nodes) -> list[Shape]:
        """The ways to fit all these schemas. Empty if it is plain that nothing does."""
        key = identity(nodes)
        if key not in self._shapes:
            ways = self._combined([self._ways(node, 0) for node in nodes])
            shapes = []
            for shape in map(Shape, ways):
                if not self.spend(shape.cost):
                    shapes = [Shape((UNEXPANDED,))]
                    break
                if shape.types:
                    shapes.append(shape)
            self._shapes[key] = shapes
        return self._shapes[key]

    def outline(self, nodes: Nodes, depth: int = 1) -> Field:
        """Sums up the ways to fit these schemas, and their members down to a depth."""
        shapes = self.of(nodes)
        depth = depth if self.spend(1) else 0
        lists = [shape for shape in shapes if depth and shape.every("items")]
        members = {key: self.member(shape, key) for shape in shapes if depth for key in shape.keys}
        return Field(
            types=frozenset(name for shape in shapes for name in shape.types),
            values=tuple(value for shape in shapes for value in shape.values or ()),
            is_date=any("date" in shape.every("format") for shape in shapes),
            is_scale=any(shape.every("minimum") and shape.every("maximum") for shape in shapes),
            description=next((text for shape in shapes for text in shape.every("description")), ""),
            item=self.outline(lists[0].item(0), depth - 1) if lists else None,
            members={key: self.outline(member, depth - 1) for key, member in members.items()},
            required=frozenset(key for shape in shapes for key in shape.required),
        )

    def member(self, shape: Shape, key: str) -> Nodes:
        """What the value under a key must fit."""
        nodes: list[Node] = []
        for part in shape.parts:
            own = [part["properties"][key]] if key in part.get("properties", ()) else []
            own += self._matching(part.get("patternProperties", {}), key)
            nodes += own or [part.get("additionalProperties", True)]
        return tuple(nodes)

    def _matching(self, by_pattern: Json, key: str) -> Iterator[Node]:
        for pattern, node in by_pattern.items():
            from qwenlet.schema.validation import surely_matches

            if not self.spend(1):
                yield True
                return
            if surely_matches(pattern, key):
                yield node

    def _ways(self, node: Node, depth: int) -> list[Parts]:
        if isinstance(node, bool):
            return [()] if node else []
        if id(node) not in self._expanded:
            if depth > MAX_DEPTH or not self.spend(1):
                return [(UNEXPANDED,)]
            self._expanded[id(node)] = []  # nothing fits a schema by way of that same schema
            factors: list[list[Parts]] = [[(node,)]] if node.keys() - JOINING else []
            for choice in self._choices(node):
                factors.append(self._either([self._ways(branch, depth + 1) for branch in choice]))
            self._expanded[id(node)] = self._combined(factors)
        return self._expanded[id(node)]

    def _choices(self, node: Json) -> Iterator[Sequence[Node]]:
        """Lists of schemas, of each of which one must fit."""
        if "$ref" in node:
            yield [self._normal.target(node["$ref"])]
        for part in node.get("allOf", ()):
            yield [part]
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                yield node[keyword]
        if "if" in node and ("then" in node or "else" in node):
            yield [self._make(allOf=[node["if"], node.get("then", True)]), node.get("else", True)]
        for key, needed in node.get("dependentRequired", {}).items():
            yield [self._make(properties={key: False}), self._make(required=[key, *needed])]
        for key, needed in node.get("dependentSchemas", {}).items():
            yield [self._make(properties={key: False}), self._make(required=[key], allOf=[needed])]

    def _make(self, **keywords: Any) -> Json:
        self._made.append(keywords)
        return keywords

    def _either(self, branches: list[list[Parts]]) -> list[Parts]:
        if not self.spend(sum(map(len, branches))):
            return [(UNEXPANDED,)]
        return list({identity(parts): parts for ways in branches for parts in ways}.values())

    def _combined(self, factors: list[list[Parts]]) -> list[Parts]:
        """Every way to take one entry from each factor."""
        ways: list[Parts] = [()]
        for factor in factors:
            count = len(ways) * len(factor)
            too_many = count > max(MAX_COMBINATIONS, len(ways), len(factor))
            if too_many or not self.spend(count):
                factor = [(UNEXPANDED,)]
            if not self.spend(sum(map(len, ways)) // 20):
                return [(UNEXPANDED,)]
            ways = [tuple({id(part): part for part in left + right}.values()) for left in ways for right in factor]
        return ways
