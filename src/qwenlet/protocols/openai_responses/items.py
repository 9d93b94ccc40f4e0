"""The output items of a response."""

from dataclasses import dataclass, field

from qwenlet.chat.reply import ToolCall
from qwenlet.core.json import Json
from qwenlet.protocols.openai_common.tools import free_text
from qwenlet.protocols.tools import Tool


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
    tool: Tool

    def as_json(self) -> Json:
        item: Json = {"id": self.id, "status": self.status, "call_id": self.call.id}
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
