"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's: those that were not read again
    reasoning_tokens: int = 0  # of the completion's
    prompt_seconds: float = 0.0  # until the first token
    completion_seconds: float = 0.0  # from the first token to the last


@dataclass
class TokenChance:
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its place


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "stop"  # stop, length, tool_calls or cancelled
    usage: Usage = field(default_factory=Usage)
    stop: str | None = None  # the stop string that ended it
    thinking_cut: str | None = None  # why the reasoning was closed for the model: budget or repetition
    logprobs: list[TokenChance] = field(default_factory=list)

    def message(self) -> dict[str, Any]:
        """This reply as a message for the next turn."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in extras.items() if value}


@dataclass
class Event:
    """One of:

    progress    `usage.prompt_tokens` are being read, and `num_read` are done
    reasoning   `text` is more of the reasoning
    content     `text` is more of the answer
    tool_call   `call` has begun; its arguments are filled in as they come
    arguments   `text` is more of the arguments of `call`, as JSON
    done        the last event, with the whole `reply`
    """

    kind: Literal["progress", "reasoning", "content", "tool_call", "arguments", "done"]
    text: str = ""
    call: ToolCall | None = None
    num_read: int = 0
    usage: Usage | None = None
    reply: Reply | None = None
    logprobs: list[TokenChance] = field(default_factory=list)  # if asked for: of the tokens since the last content
