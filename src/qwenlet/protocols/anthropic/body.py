"""The body of a request to Anthropic's Messages API."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from qwenlet.core.json import Json
from qwenlet.core.validation import Between
from qwenlet.protocols.bodies import Body, Fields, Many, ModelName, Unsupported, at_most, listed
from qwenlet.protocols.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from qwenlet.protocols.options import Format, SharedOptions, Strings


def _as_blocks(value: object) -> object:
    """Content may be text, one block or a list of them."""
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    if isinstance(value, dict):
        return [value]
    return value


def _as_source(value: object) -> object:
    """The source of a search result is its address."""
    return {"url": value} if isinstance(value, str) else value


Blocks = Annotated[Many["Block"], at_most(MAX_PARTS), BeforeValidator(_as_blocks)]


class Source(Body):
    """Where an image or a document is."""

    type: str = ""
    data: str = ""
    url: str = ""
    content: Blocks = []


class Block(Body):
    """A content block of any type."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    is_error: bool = False
    tool_name: str = ""  # of a tool reference
    content: Blocks = []
    source: Annotated[Source, BeforeValidator(_as_source)] | None = None
    title: str = ""
    context: str = ""  # what the client says about a document
    citations: object = None


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class DeclaredTool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None  # Anthropic's own tools have none
    input_examples: Many[Json] = []
    strict: bool = False
    defer_loading: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: int | None = None
    display: str = "summarized"


class OutputConfig(Fields):
    format: Format | None = None
    effort: str | None = None


class Edit(Body):
    type: str


class ContextManagement(Fields):
    edits: Many[Edit] = []


class MessagesBody(SharedOptions):
    NO_EFFECT = SharedOptions.NO_EFFECT | {
        "billing_policy",
        "cache_control",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",
        "inference_geo",
        "metadata",
        "server_timeout_minutes",
        "service_tier",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    UNSUPPORTED = {
        **SharedOptions.UNSUPPORTED,
        "compaction": Unsupported("Ask the model for a summary, and send that in place of the conversation."),
        "container": Unsupported("This server runs no code. Give the model a tool of your own."),
        "mcp_servers": Unsupported("Connect to them in the client, and send their tools in tools."),
        "resumption": Unsupported("Send the whole conversation in messages."),
        "thread": Unsupported("Send the whole conversation in messages."),
    }

    model: ModelName | None = None
    messages: Annotated[Many[Turn], at_most(MAX_MESSAGES)]
    system: Blocks = []
    max_tokens: Annotated[int, Between(0)] | None = None  # 0 only fills the cache
    stream: bool = False
    stop_sequences: Strings | None = None
    tools: Annotated[Many[DeclaredTool], at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()
    context_management: ContextManagement = ContextManagement()

    def notices(self) -> list[str]:
        notices = super().notices()
        # The chat format always clears the thinking of earlier turns.
        edits = [edit.type for edit in self.context_management.edits if not edit.type.startswith("clear_thinking")]
        if edits:
            notices.append(f"This server never shortens a conversation, so these edits were not made: {listed(edits)}.")
        return notices
