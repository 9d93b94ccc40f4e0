"""Reads from a tool's schema how to type each of its parameters."""

from qwenlet.chat.values import Parameter, Signature
from qwenlet.core.json import TYPES, Json
from qwenlet.schema.normal import NormalizedSchema, normalize
from qwenlet.schema.reading import plain_json
from qwenlet.schema.shapes import Nodes, Shape, Shapes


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
        others += _others(shape)
        for key in shape.keys:
            members.setdefault(key, []).append(shapes.member(shape, key))
    required = {key for key in members if all(key in shape.required for shape in alternatives)}
    listed = {key: _parameter(shapes, ways, key in required) for key, ways in members.items()}
    return Signature(listed, _parameter(shapes, others, required=False))


def _others(shape: Shape) -> list[Nodes]:
    patterns = [pattern for patterns in shape.every("patternProperties") for pattern in patterns]
    ways = [shape.other_member(pattern) for pattern in patterns]
    return [*ways, shape.other_member()] if shape.wants_other_keys else ways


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
