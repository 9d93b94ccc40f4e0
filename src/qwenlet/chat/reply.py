"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class ToolCall:
    """The model's request to run a tool."""

    id: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class Usage:
    """The tokens and the time that a reply took."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's: those that needed no prefill
    reasoning_tokens: int = 0  # of the completion's
    prompt_seconds: float = 0.0  # until the first token
    completion_seconds: float = 0.0  # from the first token to the last


@dataclass
class TokenChance:
    """A token's log probability."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its place
    kept_bytes: int | None = None  # how much of it is in the answer, if a stop string cut it


@dataclass
class Reply:
    """One turn of the model.

    Besides the fields there is `parsed`: the answer as the schema's object, or None if it does not fit or there is no
    schema. It may be of the caller's own class, so it is no field, and `dataclasses.asdict` always gives JSON data.
    """

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str = "stop"  # stop, length, tool_calls, invalid or cancelled
    usage: Usage = field(default_factory=Usage)
    stop: str | None = None  # the stop string that ended it
    thinking_cut: str | None = None  # why the reasoning was closed for the model: budget or repetition
    logprobs: list[TokenChance] = field(default_factory=list)
    answer_cut: str | None = None  # repetition, if the loop guard ended the answer; the finish reason is then length
    schema_error: str | None = None  # why the answer or a call fails its schema, if the finish reason is invalid
    notices: list[str] = field(default_factory=list)  # of what was left out of the attachments, or guessed
    messages: list[dict[str, Any]] = field(default_factory=list)  # what `act` added to the conversation, this one last

    def __post_init__(self) -> None:
        self.parsed: Any = None

    def message(self) -> dict[str, Any]:
        """This reply as a message for the next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass
class Event:
    """A piece of a streamed reply. Its kind is one of:

    progress    `usage.prompt_tokens` are being prefilled, and `num_read` are done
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
