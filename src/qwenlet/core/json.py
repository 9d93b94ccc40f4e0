"""JSON data whose shape is not ours to declare, such as a schema or the body of an API's answer."""

from typing import Any

from qwenlet.core.errors import RequestError

Json = dict[str, Any]

MAX_NESTING = 64
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
PYTHON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def type_of(value: object) -> str:
    """A value's JSON type."""
    return PYTHON_TYPES.get(type(value), "null")


def require_shallow(value: object, what: str, depth: int = MAX_NESTING) -> None:
    """Refuses a value that is nested so deeply that walking it could overflow the stack."""
    level = [value]
    for _ in range(depth):
        children: list[object] = []
        for item in level:
            if isinstance(item, dict):
                children += item.values()
            elif isinstance(item, list):
                children += item
        if not children:
            return
        level = children
    raise RequestError(f"{what} is nested more than {depth} levels deep. Flatten it.")
