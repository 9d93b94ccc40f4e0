"""The tools of one request: what the model is offered, and how its calls map back to what the client declared."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.bodies import listed_names
from qwenlet.protocols.limits import MAX_TOOLS

ToolKind = Literal["function", "custom", "search"]
BUILT_IN = "built_in"  # the namespace of built-in tools that have no name, so that a function may be called the same


@dataclass(frozen=True)
class Translation:
    """What the model's call of a built-in tool becomes in an API."""

    calls: Sequence[Json] = ()  # the fields of each item or block
    text: str = ""  # for the answer, from a call that only ends the task
    notices: Sequence[str] = ()


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs."""

    name: str
    function: Json  # its name, description and parameters, as the prompt shows them
    kind: ToolKind = "function"  # a custom tool takes free text, and a search tool loads deferred tools
    namespace: str | None = None
    deferred: bool = False  # the model learns of it from a tool's result, if at all
    translate: Callable[[Json], Translation] | None = None  # takes a call's arguments, if the API has its own form


class Toolset:
    """Gives each tool the name that the model calls it by.

    That is the tool's own name, which the client's instructions use, unless an earlier tool has taken it.

    A deferred tool that is loaded is described in the result that loaded it, and not among the tools at the prompt's
    start. Loading a tool then leaves the cached prefix valid.
    """

    def __init__(self) -> None:
        self._tools: dict[str, ClientTool] = {}  # by the model's name for them
        self._model_names: dict[tuple[str | None, str], str] = {}  # by namespace and name
        self._loaded: set[str] = set()
        self._hosted: list[str] = []
        self.translates_calls = False  # whether any tool has `translate`

    def __iter__(self) -> Iterator[ClientTool]:
        return iter(self._tools.values())

    def add(self, tool: ClientTool) -> str:
        """Adds a tool in place of any with the same namespace and name, and returns the model's name for it."""
        model_name = self._model_names.get((tool.namespace, tool.name)) or self._free_name(tool)
        self._model_names[tool.namespace, tool.name] = model_name
        earlier = self._tools.get(model_name, tool)
        function = tool.function | {"name": model_name}
        self._tools[model_name] = replace(tool, function=function, deferred=tool.deferred and earlier.deferred)
        if tool.translate:
            self.translates_calls = True
        if len(self._tools) > MAX_TOOLS:
            raise RequestError(f"A request may have {MAX_TOOLS:,} tools. Send fewer.")
        return model_name

    def leave_out(self, name: str) -> None:
        """Notes a tool that only the API's own servers can run, such as a web search."""
        self._hosted.append(name)

    def model_name(self, name: str, namespace: str | None = None) -> str:
        """What the model calls this tool. A tool that the request no longer has keeps its name."""
        return self._model_names.get((namespace, name), name)

    def called(self, model_name: str) -> ClientTool:
        """The tool that a call is meant for. A name that the model made up counts as a function's."""
        return self._tools.get(model_name) or ClientTool(model_name, {})

    def load(self, model_name: str) -> str:
        """Lets the model call a deferred tool, and returns the text that tells it so."""
        if model_name not in self._tools:
            return f"The tool {model_name} is no longer available."
        if model_name in self._loaded or not self._tools[model_name].deferred:
            return f"You can call the function {model_name}."
        self._loaded.add(model_name)
        definition = {"type": "function", "function": self._tools[model_name].function}
        return f"You can now call this function too:\n<tools>\n{json.dumps(definition, ensure_ascii=False)}\n</tools>"

    def offer(self, model_names: Iterable[str]) -> None:
        """Moves those of these tools that are deferred and not yet loaded to the prompt's start."""
        for name in model_names:
            if name in self._tools and name not in self._loaded:
                self._tools[name] = replace(self._tools[name], deferred=False)

    def offer_all(self) -> None:
        """For a request that gives the model no way to load a deferred tool."""
        self.offer(list(self._tools))

    def definitions(self) -> list[Json]:
        """The tools that the model may call, for `Options.tools`."""
        nothing_listed = all(tool.deferred for tool in self)  # the prompt would then not explain how to call
        definitions: list[Json] = []
        for name, tool in self._tools.items():
            definition = {"type": "function", "function": tool.function}
            if nothing_listed or not tool.deferred:
                definitions.append(definition)
            elif name in self._loaded:
                definitions.append(definition | {"defer_loading": True})
        return definitions

    def notices(self) -> list[str]:
        """Tells the client which of its tools the model was not offered, if any."""
        if not self._hosted:
            return []
        return [f"This server cannot offer these built-in tools, so they were left out: {listed_names(self._hosted)}."]

    def _free_name(self, tool: ClientTool) -> str:
        wanted: str = tool.function["name"] if tool.translate else tool.name
        if wanted not in self._tools:
            return wanted
        name = f"{tool.namespace or 'functions'}__{wanted}"
        if name in self._tools:
            raise RequestError(f"Two tools would both be called {name!r:.80}. Rename one of them.")
        return name
