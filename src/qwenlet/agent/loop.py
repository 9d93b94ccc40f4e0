"""The tool loop: ask the model, run its calls, give it the results, and ask again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qwenlet.chat.reply import Reply, ToolCall
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json

DEFAULT_MAX_STEPS = 10

ToolResult = str | list[Json]  # a tool message's content: text, or parts that may be images
ChatFunction = Callable[..., Reply]  # takes the arguments of `Model.chat`


@dataclass(frozen=True)
class RunnableTool:
    """A tool that can be run."""

    description: Json  # in OpenAI's shape
    run: Callable[[Json], ToolResult]  # takes a call's arguments

    @property
    def name(self) -> str:
        name: str = self.description["function"]["name"]
        return name


def run_loop(
    ask: ChatFunction, messages: list[Any], tools: Sequence[RunnableTool], max_steps: int, options: Mapping[str, Any]
) -> Reply:
    """Asks for up to `max_steps` replies, and returns the first with no call to run, or else the last.

    The earlier replies and their results are appended to `messages`. The calls of the returned reply are not run.
    """
    if isinstance(max_steps, bool) or not isinstance(max_steps, int) or max_steps < 1:
        raise RequestError(f"max_steps must be a whole number from 1 up, not {max_steps!r:.40}.")
    by_name: dict[str, RunnableTool] = {}
    for tool in tools:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"Two tools are named {tool.name}. Rename one.")
    descriptions = [tool.description for tool in tools]
    reply = ask(messages, descriptions, **options)
    if options.get("tool_choice") != "none":
        options = {**options, "tool_choice": "auto"}  # or a model that must call a tool could never answer
    for _ in range(max_steps - 1):
        if not reply.tool_calls or reply.finish_reason not in ("tool_calls", "invalid"):
            break
        messages.append(reply.message())
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": _result(reply, call, by_name)})
        reply = ask(messages, descriptions, **options)
    return reply


def _result(reply: Reply, call: ToolCall, tools: Mapping[str, RunnableTool]) -> ToolResult:
    if reply.schema_error:
        return f"Error: Nothing was run. {reply.schema_error}"
    if call.name not in tools:
        return f"Error: There is no tool named {call.name}. These are the tools: {', '.join(tools)}."
    return tools[call.name].run(call.arguments)
