"""The tool loop: ask the model, run its calls, give it the results, and ask again."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qwenlet.chat.reply import Reply, ToolCall
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice

if TYPE_CHECKING:
    from qwenlet.agent.results import ResultFitter  # it brings the engine, which --help does without

DEFAULT_MAX_STEPS = 10

ToolResult = str | list[Json]  # a tool message's content: text, or parts that may be images and files


class ToolFailure(Exception):
    """A call went wrong. The model and the user are told, and the loop goes on."""


@dataclass(frozen=True)
class RunnableTool:
    """A tool that can be run."""

    description: Json  # in OpenAI's shape
    run: Callable[[Json], ToolResult]  # takes a call's arguments
    arun: Callable[[Json], Awaitable[ToolResult]] | None = None  # the same, on the running event loop

    @property
    def name(self) -> str:
        name: str = self.description["function"]["name"]
        return name


class ToolLoop:
    """One way from a conversation to an answer, in up to `max_steps` replies.

    It ends with the first reply that has no call to run, or else the last, whose calls are not run. The earlier
    replies and their results are appended to `messages`.
    """

    def __init__(
        self,
        messages: list[Any],
        tools: Sequence[RunnableTool],
        max_steps: int,
        options: Mapping[str, Any],
        fitter: "ResultFitter",
    ) -> None:
        if isinstance(max_steps, bool) or not isinstance(max_steps, int) or max_steps < 1:
            raise RequestError(f"max_steps must be a whole number from 1 up, not {max_steps!r:.40}.")
        self._tools: dict[str, RunnableTool] = {}
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise RequestError(f"Two tools are named {tool.name}. Rename one.")
        self._descriptions = [tool.description for tool in tools]
        self._messages = messages
        self._num_given = len(messages)
        self._steps_left = max_steps
        self._options = dict(options)
        self._all_options = {**options, "tools": self._descriptions}
        self._fitter = fitter
        self._notices: list[str] = []

    def run(self, ask: Callable[..., Reply]) -> Reply:
        """Returns the last reply. `ask` takes the arguments of `Model.chat`."""
        while True:
            self._make_room()
            reply = ask(self._messages, self._descriptions, **self._options)
            if not self._goes_on(reply):
                return self._finished(reply)
            for call in reply.tool_calls:
                try:
                    result = self._tool_for(reply, call).run(call.arguments)
                except ToolFailure as failure:
                    result = self._failed(call, failure)
                self._add_result(call, result)

    async def arun(self, ask: Callable[..., Awaitable[Reply]]) -> Reply:
        """The async form of `run`. Nothing but async tools holds up the event loop."""
        while True:
            await asyncio.to_thread(self._make_room)
            reply = await ask(self._messages, self._descriptions, **self._options)
            if not self._goes_on(reply):
                return self._finished(reply)
            for call in reply.tool_calls:
                try:
                    tool = self._tool_for(reply, call)
                    assert tool.arun
                    result = await tool.arun(call.arguments)
                except ToolFailure as failure:
                    result = self._failed(call, failure)
                await asyncio.to_thread(self._add_result, call, result)

    def _make_room(self) -> None:
        if text := self._fitter.make_room(self._messages, self._all_options):
            self._report(text)

    def _goes_on(self, reply: Reply) -> bool:
        """Counts a step, and adds its reply to the conversation if its calls are to be run."""
        self._steps_left -= 1
        if not (self._steps_left and reply.tool_calls and reply.finish_reason in ("tool_calls", "invalid")):
            return False
        if self._options.get("tool_choice") != "none":
            self._options["tool_choice"] = "auto"  # or a model that must call a tool could never answer
        self._messages.append(reply.message())
        return True

    def _tool_for(self, reply: Reply, call: ToolCall) -> RunnableTool:
        if reply.schema_error:
            raise ToolFailure(f"Nothing was run. {reply.schema_error}")
        if call.name not in self._tools:
            raise ToolFailure(f"There is no tool named {call.name}. These are the tools: {', '.join(self._tools)}.")
        return self._tools[call.name]

    def _failed(self, call: ToolCall, failure: ToolFailure) -> ToolResult:
        self._report(f"The call of {call.name:.80} failed, and the model was told: {failure!s:.500}")
        return f"Error: {failure}"

    def _add_result(self, call: ToolCall, result: ToolResult) -> None:
        result, reasons = self._fitter.readable(result, self._all_options)
        for reason in reasons:
            self._report(f"A part of the result of {call.name} is left out. {reason}")
        self._messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    def _report(self, text: str) -> None:
        self._notices.append(text)
        notice("%s", text)

    def _finished(self, reply: Reply) -> Reply:
        reply.notices = [*reply.notices, *self._notices]
        reply.messages = [*self._messages[self._num_given :], reply.message()]
        return reply


def run_loop(
    ask: Callable[..., Reply],
    messages: list[Any],
    tools: Sequence[RunnableTool],
    max_steps: int,
    options: Mapping[str, Any],
    fitter: "ResultFitter",
) -> Reply:
    """Runs a `ToolLoop`, and returns its last reply."""
    return ToolLoop(messages, tools, max_steps, options, fitter).run(ask)
