"""Tools made from other things: typed Python functions, and descriptions of free text."""

import inspect
from typing import Any

import pydantic

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.schema.normal import LARK_KEYWORD

FREE_TEXT = "input"  # the one parameter of a free-text tool


def free_text_tool(name: str, description: str = "", regex: str | None = None, lark: str | None = None) -> Json:
    """A tool that takes one text, as OpenAI's custom tools do. A call has it in `arguments[FREE_TEXT]`.

    The whole text is held to the regex or the Lark grammar, if one is given.
    """
    text: Json = {"type": "string"}
    if regex is not None:
        text["pattern"] = f"^(?:{regex})$"
    if lark is not None:
        text[LARK_KEYWORD] = lark
    parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
    function: Json = {"name": name, "description": description, "parameters": parameters}
    if regex is not None or lark is not None:
        function["strict"] = True
    return {"type": "function", "function": function}


def has_lark(function: Json) -> bool:
    """Whether a tool's text is held to a Lark grammar."""
    match function:
        case {"parameters": {"properties": {"input": dict(text)}}}:
            return LARK_KEYWORD in text
    return False


def drop_titles(parameters: Json) -> None:
    """Takes out the titles that pydantic gives a function and its parameters, which only repeat their names."""
    parameters.pop("title", None)
    properties = parameters.get("properties")
    for name, schema in properties.items() if isinstance(properties, dict) else ():
        if isinstance(schema, dict) and schema.get("title") == name.title().replace("_", " ").strip():
            del schema["title"]


def describe_function(function: Any) -> Json:
    """A function as a tool: its name, its docstring, and a schema made from its parameters' types."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise RequestError(f"The parameters of {name} have no JSON Schema. Give them plain types.") from error
    if parameters.get("type") != "object":
        raise RequestError(f"{name} must take its parameters by name to be a tool.")
    parameters.pop("additionalProperties", None)
    parameters.pop("description", None)
    drop_titles(parameters)
    described = {"name": name, "description": inspect.getdoc(function) or "", "parameters": parameters}
    return {"type": "function", "function": described}
