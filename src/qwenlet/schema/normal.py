"""Rewrites a JSON Schema of any draft in one dialect, so that nothing after this meets a draft or a URI.

The result is draft 2020-12 with only the keywords that limit values, each of them well formed. Every `$ref` in it is
`#/$defs/N`, and the root is `#/$defs/0`.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import referencing
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT202012

from qwenlet.core.errors import RequestError
from qwenlet.core.json import TYPES, Json, require_shallow
from qwenlet.core.parallel import raise_if_cancelled

Node = Json | bool

LARK_KEYWORD = "x-lark"  # in the schema of a string parameter: a grammar that the text follows
# At the root: keys whose string may come as a bare printed number, such as 1,234.50. It is put in quotes afterwards.
BARE_NUMBERS_KEYWORD = "x-bare-numbers"
MAX_NODES = 100_000
TYPE_NICKNAMES = {"int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
OLD_DRAFTS = {"draft-03": DRAFT4, "draft-04": DRAFT4, "draft-0": DRAFT7}  # which spell ids and anchors otherwise
DEFINITIONS = "#/$defs/"
MALFORMED = (Unresolvable, LookupError, AttributeError, TypeError, ValueError)  # what `referencing` raises for junk


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


COUNTS = {end + counted for end in ("min", "max") for counted in ("Length", "Items", "Properties", "Contains")}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
PLAIN: dict[str, tuple[Callable[[Any], bool], str]] = {  # keywords that hold no schema, and what each must be
    **dict.fromkeys(COUNTS, (_is_count, "a whole number from 0 up")),
    **dict.fromkeys(BOUNDS, (_is_number, "a number")),
    **dict.fromkeys(("pattern", "format", LARK_KEYWORD), (lambda value: isinstance(value, str), "a string")),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a number above 0"),
    "uniqueItems": (lambda value: isinstance(value, bool), "true or false"),
    "enum": (lambda value: isinstance(value, list), "a list"),
    **dict.fromkeys(("required", BARE_NUMBERS_KEYWORD), (_is_names, "a list of names")),
    "type": (lambda value: _is_names(value) and set(value) <= set(TYPES), f"among {', '.join(TYPES)}"),
    "dependentRequired": (
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
        "an object with lists of names",
    ),
}
WITH_ONE = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
WITH_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
WITH_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
WITH_OBJECT = {"properties", "patternProperties", "dependentSchemas"}
REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
KEYWORDS = {*PLAIN, *WITH_ONE, *WITH_LIST, *WITH_OBJECT, *REFERENCES, "const", "dependencies", "additionalItems"}


@dataclass(frozen=True)
class NormalizedSchema:
    """A schema in the one dialect."""

    document: Json
    size: int  # in subschemas, with ten listed values counting as one
    largest_min_items: int

    @property
    def root(self) -> Node:
        return self.target(self.document["$ref"])

    @property
    def bare_number_keys(self) -> frozenset[str]:
        return frozenset(self.root.get(BARE_NUMBERS_KEYWORD, ()) if isinstance(self.root, dict) else ())

    def target(self, reference: str) -> Node:
        """What a `$ref` names."""
        node: Node = self.document["$defs"][reference.removeprefix(DEFINITIONS)]
        return node


def normalize(schema: Node, name: str = "The schema", forgiving: bool = False) -> NormalizedSchema:
    """Raises RequestError for a malformed keyword or a reference to another file, or if `forgiving`, leaves it out.

    Tools are read forgivingly unless they are strict: their schemas are often written by hand, for the model's eyes.
    """
    require_shallow(schema, name)
    return _Normalizer(schema, name, forgiving).run()


class _Normalizer:
    def __init__(self, schema: Node, name: str, forgiving: bool) -> None:
        self._schema = schema
        self._name = name
        self._forgiving = forgiving
        declared = schema.get("$schema") if isinstance(schema, dict) else None
        self._dialect = next((draft for word, draft in OLD_DRAFTS.items() if word in str(declared)), DRAFT202012)
        self._references_stand_alone = "draft-0" in str(declared)  # drafts up to 7 ignore the keywords beside one
        self._takes_nullable = forgiving and declared is None
        self._root_scope = self._scope_of_root()
        self._done: dict[int, Json] = {}  # by the id of the original
        self._numbers: dict[int, int] = {}  # of the definitions, likewise
        self._targets: list[tuple[Any, Any, str]] = []  # each with its scope and its place

    def run(self) -> NormalizedSchema:
        root = self._define(self._schema, self._root_scope, "#")
        definitions: dict[str, Node] = {}
        for target, scope, place in self._targets:  # which grows meanwhile
            definitions[str(len(definitions))] = self._node(target, scope, place)
        size = sum(1 + len(node.get("enum", ())) // 10 for node in self._done.values())
        largest_min_items = max((node.get("minItems", 0) for node in self._done.values()), default=0)
        return NormalizedSchema({"$ref": root, "$defs": definitions}, size, largest_min_items)

    def _scope_of_root(self) -> Any:
        """What resolves references. Its registry has no way to retrieve anything."""
        resource = self._dialect.create_resource(self._schema)
        address = ""
        with suppress(*MALFORMED):
            address = (resource.id() or "").partition("#")[0]
        registry: Any = referencing.Registry().with_resource(address, resource)
        with suppress(*MALFORMED):
            registry = registry.crawl()
        return registry.resolver(address)

    def _fault(self, place: str, problem: str) -> None:
        if not self._forgiving:
            raise RequestError(f"{self._name} is not valid: {place[-200:]} {problem}.")

    def _define(self, target: Any, scope: Any, place: str) -> str:
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append((target, scope, place))
        return f"{DEFINITIONS}{self._numbers[id(target)]}"

    def _reference(self, reference: Any, scope: Any, place: str) -> Node:
        for resolver in (scope, self._root_scope):  # many schemas give their parts ids, and still refer from the root
            with suppress(*MALFORMED):
                found = _look_up(resolver, reference)
                return {"$ref": self._define(found.contents, found.resolver, reference)}
        self._fault(place, f"is {reference!r:.120}, which is not in the schema. Nothing is fetched, so copy it in")
        return True

    def _child(self, given: Any, scope: Any, place: str) -> Node:
        if isinstance(given, dict) and ("$id" in given or "id" in given):
            with suppress(*MALFORMED):
                scope = scope.in_subresource(self._dialect.create_resource(given))
        return self._node(given, scope, place)

    def _node(self, given: Any, scope: Any, place: str) -> Node:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            self._fault(place, "must be a schema, which is an object")
            return True
        if id(given) in self._done:
            return self._done[id(given)]
        raise_if_cancelled()
        if len(self._done) >= MAX_NODES:
            raise RequestError(f"{self._name} has over {MAX_NODES:,} parts. Shorten it.")
        node = self._keywords(given, scope, place)
        if given.get("nullable") is True and self._takes_nullable:  # OpenAPI's spelling
            node = {"anyOf": [node, {"type": ["null"]}]}
        self._done[id(given)] = node
        return node

    def _keywords(self, given: Json, scope: Any, place: str) -> Json:
        alone = "$ref" in given and self._references_stand_alone
        node: Json = {}
        references = []
        for keyword, value in ({"$ref": given["$ref"]} if alone else _modernized(given)).items():
            here = f"{place}/{keyword}"
            if keyword == "const":
                node[keyword] = value
            elif value is None:  # some clients write null for every keyword that is not set
                continue
            elif keyword in REFERENCES:
                references.append(self._reference(value, scope, here))
            elif keyword == "type" and self._forgiving and _is_names(value):
                node[keyword] = [meant for name in value for meant in _meant_types(name)]
            elif keyword in PLAIN:
                fits, wanted = PLAIN[keyword]
                if fits(value):
                    node[keyword] = int(value) if keyword in COUNTS else value
                else:
                    self._fault(here, f"must be {wanted}")
            elif keyword in WITH_ONE:
                node[keyword] = self._child(value, scope, here)
            elif keyword in WITH_LIST and isinstance(value, list):
                node[keyword] = [self._child(item, scope, f"{here}/{at}") for at, item in enumerate(value)]
            elif keyword in WITH_OBJECT and isinstance(value, dict):
                node[keyword] = {str(key): self._child(item, scope, f"{here}/{key}") for key, item in value.items()}
            elif keyword in WITH_LIST or keyword in WITH_OBJECT:
                self._fault(here, "must be a list" if keyword in WITH_LIST else "must be an object")
        if references:
            node["allOf"] = [*references, *node.get("allOf", [])]
        return node


def _meant_types(name: str) -> tuple[str, ...]:
    """Reads a type's name as a programmer may have meant it. Values of an unknown type stay text."""
    if name == "any":
        return TYPES
    return (name if name in TYPES else TYPE_NICKNAMES.get(name, "string"),)


def _look_up(resolver: Any, reference: str) -> Any:
    if reference.startswith(("http://json-schema.org/", "https://json-schema.org/")):
        from jsonschema_specifications import REGISTRY  # the drafts' own schemas, which come with that package

        with suppress(Unresolvable):
            return REGISTRY.resolver().lookup(reference)
    return resolver.lookup(reference)


def _modernized(given: Json) -> Json:
    """One schema's own keywords, with those of earlier drafts in today's spelling."""
    schema = dict(given)
    if isinstance(schema.get("type"), str | list):
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = [str(name).lower() for name in names]  # Google's APIs write STRING
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool):
            schema[exclusive] = schema.get(bound) if schema[exclusive] else None
    if isinstance(schema.get("dependencies"), dict):
        needs = schema["dependencies"].items()
        schema.setdefault("dependentRequired", {key: need for key, need in needs if isinstance(need, list)})
        schema.setdefault("dependentSchemas", {key: need for key, need in needs if isinstance(need, dict | bool)})
    if isinstance(schema.get("required"), bool):  # draft 3 says so in the property itself
        del schema["required"]
    if isinstance(schema.get("properties"), dict) and "required" not in schema:
        parts = schema["properties"].items()
        if marked := [key for key, part in parts if isinstance(part, dict) and part.get("required") is True]:
            schema["required"] = marked
    return schema
