"""Typed Python functions as tools."""

import inspect
from typing import Any

import pydantic

from qwenlet.core.errors import RequestError


def describe_function(function: Any) -> dict[str, Any]:
    name = getattr(function, "__name__", type(function).__name__)
    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise RequestError(f"The parameters of {name} have no JSON Schema. Give them plain types.") from error
    if parameters.get("type") != "object":
        raise RequestError(f"{name} must take its parameters by name to be a tool.")
    for key in ("additionalProperties", "title", "description"):
        parameters.pop(key, None)
    for schema in parameters.get("properties", {}).values():
        schema.pop("title", None)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}
