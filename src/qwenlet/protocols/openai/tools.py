"""Tools and `tool_choice` as OpenAI declares them.

Chat completions nest a declaration under its type, as in `{"type": "custom", "custom": {...}}`, and Responses do not.
Both spellings are read in both APIs.
"""

from typing import Annotated, Any, Literal

from pydantic import ValidationError, model_validator

from qwenlet.chat.functions import FREE_TEXT, free_text_tool
from qwenlet.chat.reply import ToolCall
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import explain
from qwenlet.protocols.bodies import Body, Many, at_most
from qwenlet.protocols.builtin.openai_computer import OpenAiComputer
from qwenlet.protocols.builtin.openai_tools import FUNCTION_NAMES, built_in_tool
from qwenlet.protocols.limits import MAX_TOOLS
from qwenlet.protocols.tools import BUILT_IN, ClientTool, Toolset

SEARCH_TOOL = "tool_search"
NOT_FOR_THE_PROMPT = frozenset({"type", "defer_loading", "allowed_callers"})


class FlattenedBody(Body):
    """An object whose fields may be nested under its type."""

    type: str = "function"

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kind = data.get("type") or cls.model_fields["type"].default
        nested = data.get(kind) if isinstance(kind, str) else None
        if not isinstance(nested, dict):
            return data
        return data | nested | {"type": kind}


class CustomToolFormat(FlattenedBody):
    """What the text of a custom tool must look like."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str | None = None


class ToolDeclaration(FlattenedBody):
    """One entry of `tools`."""

    name: str = ""
    description: str = ""
    defer_loading: bool = False
    format: CustomToolFormat = CustomToolFormat()  # of a custom tool
    execution: str = "server"  # of a tool search
    tools: Annotated[Many[Json], at_most(MAX_TOOLS)] = []  # of a namespace


class OpenAiToolset(Toolset):
    """Reads OpenAI's declarations."""

    def __init__(self, computer: OpenAiComputer | None = None) -> None:
        """Built-in tools are offered only with a `computer`, by Responses: chat completions have no form for a call."""
        super().__init__()
        self._computer = computer
        self._namespaces: dict[str, str] = {}  # the description of each

    def declare(self, given: Json, namespace: str | None = None, deferred: bool = False) -> list[str]:
        """Adds one entry of `tools`, and returns the model's names for the tools in it."""
        try:
            declared = ToolDeclaration.model_validate(given)
        except ValidationError as error:
            raise RequestError(f"A tool is not valid. {explain(error)}") from None
        deferred = deferred or declared.defer_loading
        if declared.type == "tool_search" and declared.execution == "client":
            function = {"name": SEARCH_TOOL, "description": declared.description, "parameters": given.get("parameters")}
            return [self.add(ClientTool(SEARCH_TOOL, function, "search"))]
        if self._computer and (built_in := built_in_tool(declared.type, given, self._computer)):
            return [self.add(built_in)]
        if declared.type not in ("function", "custom", "namespace"):
            self.leave_out(declared.type)
            return []
        if not 0 < len(declared.name) <= 256:
            raise RequestError(f"A {declared.type} tool needs a name of 1 to 256 characters. Give it one.")
        if declared.type == "namespace":
            self._namespaces[declared.name] = declared.description
            return [name for inner in declared.tools for name in self.declare(inner, declared.name, deferred)]
        if declared.type == "custom":
            return [self.add(ClientTool(declared.name, _custom_function(declared), "custom", namespace, deferred))]
        return [self.add(ClientTool(declared.name, _plain_function(given), "function", namespace, deferred))]

    def offer_unsearchable(self) -> None:
        """Offers the deferred tools at once, unless the model has a tool to search for them."""
        if not any(tool.kind == "search" for tool in self):
            self.offer_all()

    def about_namespaces(self) -> str:
        """Text for the system message that says what the namespaces of the offered tools are for."""
        members: dict[str, list[str]] = {}
        for tool in self:
            if tool.namespace and not tool.deferred and self._namespaces.get(tool.namespace):
                members.setdefault(tool.namespace, []).append(tool.function["name"])
        return "\n".join(f"{name} ({', '.join(tools)}): {self._namespaces[name]}" for name, tools in members.items())


def _plain_function(given: Json) -> Json:
    """A function's declaration with its keys in the client's order, which the prompt keeps."""
    nested = given.get("function")
    function = nested if isinstance(nested, dict) else given
    return {key: value for key, value in function.items() if key not in NOT_FOR_THE_PROMPT}


def _custom_function(declared: ToolDeclaration) -> Json:
    grammar = declared.format
    regex = grammar.definition if grammar.syntax == "regex" else None
    lark = grammar.definition if grammar.syntax == "lark" else None
    function: Json = free_text_tool(declared.name, declared.description, regex, lark)["function"]
    return function


def free_text(call: ToolCall) -> str:
    """The input of a call to a custom tool."""
    return str(call.arguments.get(FREE_TEXT, ""))


class ChosenTool(FlattenedBody):
    """Names a tool in `tool_choice`."""

    name: str | None = None
    namespace: str | None = None

    def model_names(self, tools: Toolset) -> list[str]:
        """The model's names for the tools that this stands for. A hosted tool has none."""
        if self.type == "namespace":
            return [tool.function["name"] for tool in tools if tool.namespace == self.name]
        if self.type == "tool_search":
            return [tool.function["name"] for tool in tools if tool.kind == "search"]
        if self.type in FUNCTION_NAMES:
            wanted = (BUILT_IN, FUNCTION_NAMES[self.type])
            return [tool.function["name"] for tool in tools if (tool.namespace, tool.name) == wanted]
        if self.type in ("function", "custom") and self.name:
            return [tools.model_name(self.name, self.namespace)]
        return []


class OpenAiToolChoice(ChosenTool):
    """A mode, one tool, or `allowed_tools` with a mode."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Many[ChosenTool], at_most(MAX_TOOLS)] = []

    @model_validator(mode="before")
    @classmethod
    def _read_word(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") in ("any", "tool"):  # some clients use Anthropic's words
            return data | {"type": "required" if data["type"] == "any" else "function"}
        if not isinstance(data, str):
            return data
        if data in ("", "auto", "none", "required"):
            return {"type": data or "auto"}
        return {"type": "function", "name": data}

    def chosen(self, tools: Toolset) -> list[str]:
        """The model's names for the tools that this choice names."""
        entries = self.tools if self.type == "allowed_tools" else [self]
        return list(dict.fromkeys(name for entry in entries for name in entry.model_names(tools)))

    def options(self, tools: Toolset) -> Json:
        """This choice as keywords for `ServedModel.options`."""
        if self.type in ("auto", "none", "required"):
            return {"tool_choice": self.type}
        chosen = self.chosen(tools)
        mode = self.mode if self.type == "allowed_tools" else "required"
        if not chosen and mode == "auto":
            return {"tool_choice": "none"}
        if not chosen:
            raise RequestError(
                f"tool_choice of the type {self.type!r:.40} names no tool that this server can call. Name a function."
            )
        if self.type in ("function", "custom"):
            return {"tool_choice": chosen[0]}
        return {"tool_choice": mode, "allowed_tools": chosen}
