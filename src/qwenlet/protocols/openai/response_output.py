"""Builds a response's output items from the engine's events, and the stream events that tell of each change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from qwenlet.chat.reply import Event, Reply, TokenChance, ToolCall
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.json import Json
from qwenlet.protocols.openai.tools import free_text
from qwenlet.protocols.tools import ClientTool, Toolset
from qwenlet.protocols.wire import arguments_text, logprob_entries


@dataclass
class OutputItem:
    """An item that grows while it is generated."""

    id: str
    index: int  # its place in the response's output
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    status: str = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def as_json(self) -> Json:
        """The item as far as it has come."""
        raise NotImplementedError


@dataclass
class ReasoningItem(OutputItem):
    """The reasoning goes in the summary, which is the part that clients show."""

    def part(self) -> Json:
        return {"type": "summary_text", "text": self.text}

    def as_json(self) -> Json:
        summary = [self.part()] if self.pieces else []
        return {"id": self.id, "status": self.status, "type": "reasoning", "summary": summary}


@dataclass
class MessageItem(OutputItem):
    logprobs: list[Json] = field(default_factory=list)

    def part(self) -> Json:
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs}

    def as_json(self) -> Json:
        content = [self.part()] if self.pieces else []
        return {"id": self.id, "status": self.status, "type": "message", "role": "assistant", "content": content}


@dataclass(kw_only=True)
class CallItem(OutputItem):
    call: ToolCall
    tool: ClientTool

    @property
    def is_function(self) -> bool:
        return self.tool.kind == "function" and not self.tool.translate

    def as_json(self) -> Json:
        item: Json = {"id": self.id, "status": self.status, "call_id": self.call.id}
        if self.tool.translate:
            return item | self.call.arguments
        ended = self.status != "in_progress"  # until then the engine's thread is filling in the call's arguments
        if self.tool.kind == "search":
            arguments = self.call.arguments if ended else {}
            return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        item["name"] = self.tool.name
        if self.tool.namespace:
            item["namespace"] = self.tool.namespace
        if self.tool.kind == "custom":
            return item | {"type": "custom_tool_call", "input": free_text(self.call) if ended else ""}
        return item | {"type": "function_call", "arguments": self.text}


class ResponseOutput:
    """The items of one response.

    Clients run a call as soon as its item is done. So a call that was cut or fails its schema is never done, and with
    `checks_calls` no call is until the reply has been checked.
    """

    def __init__(self, id_stem: str, tools: Toolset, tokenizer: Tokenizer, checks_calls: bool) -> None:
        self.items: list[OutputItem] = []
        self._id_stem = id_stem
        self._tools = tools
        self._tokenizer = tokenizer
        self._checks_calls = checks_calls

    def fill(self, reply: Reply) -> None:
        """Builds all the items at once, for a response that is not streamed."""
        events = []
        if reply.reasoning:
            events.append(Event("reasoning", reply.reasoning))
        if reply.content:
            events.append(Event("content", reply.content, logprobs=reply.logprobs))
        events += [Event("tool_call", arguments_text(call), call) for call in reply.tool_calls]
        for event in [*events, Event("done", reply=reply)]:
            list(self.add(event))

    def add(self, event: Event) -> Iterator[Json]:
        """Applies an event, and gives the stream's events for it, without their sequence numbers."""
        if event.reply:
            yield from self._finish(event.reply, event.logprobs)
            return
        if not self._continues(event):
            if self.items and not (self._checks_calls and isinstance(self.items[-1], CallItem)):
                yield from _done(self.items[-1])
            self.items.append(self._begin(event))
            yield from _added(self.items[-1])
        if event.text:
            yield from self._grow(self.items[-1], event.text, event.logprobs)

    def _continues(self, event: Event) -> bool:
        if not self.items or event.kind == "tool_call":
            return False
        kinds = {"reasoning": ReasoningItem, "content": MessageItem, "arguments": CallItem}
        return isinstance(self.items[-1], kinds[event.kind])

    def _begin(self, event: Event) -> OutputItem:
        index = len(self.items)
        stem = f"{self._id_stem}{index}"
        if event.call:
            return CallItem(f"fc_{stem}", index, call=event.call, tool=self._tools.called(event.call.name))
        if event.kind == "reasoning":
            return ReasoningItem(f"rs_{stem}", index)
        return MessageItem(f"msg_{stem}", index)

    def _grow(self, item: OutputItem, text: str, chances: Sequence[TokenChance]) -> Iterator[Json]:
        item.pieces.append(text)
        if isinstance(item, ReasoningItem):
            yield _about(item, "reasoning_summary_text.delta", summary_index=0, delta=text)
        elif isinstance(item, MessageItem):
            logprobs = logprob_entries(self._tokenizer, chances)
            item.logprobs += logprobs
            yield _about(item, "output_text.delta", content_index=0, delta=text, logprobs=logprobs)
        elif isinstance(item, CallItem) and item.is_function:
            yield _about(item, "function_call_arguments.delta", delta=text)

    def _finish(self, reply: Reply, unsent: Sequence[TokenChance]) -> Iterator[Json]:
        messages = [item for item in self.items if isinstance(item, MessageItem)]
        if unsent and messages:
            last_delta = list(self._grow(messages[-1], "", unsent))
            if messages[-1].status == "in_progress":
                yield from last_delta
        runnable = [] if reply.finish_reason == "invalid" else [call.id for call in reply.tool_calls]
        for item in self.items:
            if item.status != "in_progress":
                continue
            if isinstance(item, CallItem) and item.call.id not in runnable:
                item.status = "incomplete"
            else:
                yield from _done(item)


def _about(item: OutputItem, kind: str, **fields: Any) -> Json:
    return {"type": f"response.{kind}", "item_id": item.id, "output_index": item.index} | fields


def _added(item: OutputItem) -> Iterator[Json]:
    yield {"type": "response.output_item.added", "output_index": item.index, "item": item.as_json()}
    if isinstance(item, ReasoningItem):
        yield _about(item, "reasoning_summary_part.added", summary_index=0, part=item.part())
    elif isinstance(item, MessageItem):
        yield _about(item, "content_part.added", content_index=0, part=item.part())


def _done(item: OutputItem) -> Iterator[Json]:
    item.status = "completed"
    if isinstance(item, ReasoningItem):
        yield _about(item, "reasoning_summary_text.done", summary_index=0, text=item.text)
        yield _about(item, "reasoning_summary_part.done", summary_index=0, part=item.part())
    elif isinstance(item, MessageItem):
        yield _about(item, "output_text.done", content_index=0, text=item.text, logprobs=item.logprobs)
        yield _about(item, "content_part.done", content_index=0, part=item.part())
    elif isinstance(item, CallItem) and item.is_function:
        yield _about(item, "function_call_arguments.done", arguments=item.text, name=item.tool.name)
    elif isinstance(item, CallItem) and item.tool.kind == "custom":
        yield _about(item, "custom_tool_call_input.delta", delta=free_text(item.call))
        yield _about(item, "custom_tool_call_input.done", input=free_text(item.call))
    yield {"type": "response.output_item.done", "output_index": item.index, "item": item.as_json()}
