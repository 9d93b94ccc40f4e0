"""The body of a response's request, and its input items."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from qwenlet.core.json import Json
from qwenlet.core.validation import Between
from qwenlet.protocols.bodies import Body, Fields, Many, Unsupported, at_most
from qwenlet.protocols.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from qwenlet.protocols.openai_common.bodies import ConversationBody
from qwenlet.protocols.options import Format

LOGPROBS = "message.output_text.logprobs"  # in `include`


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Parts = Annotated[Many[Json], at_most(MAX_PARTS), BeforeValidator(_as_parts)]  # `chat.messages` validates each


class Item(Body):
    """An input item of any type."""

    type: str = "message"
    role: str = "user"
    content: Parts = []
    summary: Parts = []  # of reasoning
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""  # JSON text, or the object itself in a tool search
    input: str = ""  # of a custom tool's call
    output: Parts = []
    tools: Annotated[Many[Json], at_most(MAX_TOOLS)] = []


class Input(Body):
    """Input items, once references to stored ones have been replaced."""

    input: Annotated[Many[Item], at_most(MAX_MESSAGES)]


class Text(Fields):
    format: Format = Format()


class ResponsesBody(ConversationBody):
    NO_EFFECT = ConversationBody.NO_EFFECT | {
        "access_programs",
        "background_options",
        "client_metadata",
        "max_tool_calls",  # it counts only the calls of hosted tools
        "storage_routing",
    }
    UNSUPPORTED = {
        **ConversationBody.UNSUPPORTED,
        "background": Unsupported("Wait for the response, or stream it."),
        "conversation": Unsupported("Use previous_response_id, or send the whole conversation in input."),
        "prompt": Unsupported("This server has no stored prompts. Send instructions and input."),
    }

    input: Annotated[Many[Json], at_most(MAX_MESSAGES), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    n: Annotated[int, Between(1, 1)] = 1
    text: Text = Text()
    include: Many[str] = []
    top_logprobs: int = 0
    previous_response_id: Annotated[str, Field(max_length=256)] | None = None
    store: bool = True
    truncation: str = "disabled"
    metadata: Any = None

    @model_validator(mode="before")
    @classmethod
    def _allow_no_new_input(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("previous_response_id") and data.get("input") is None:
            return data | {"input": []}
        return data

    @property
    def num_top_logprobs(self) -> int | None:
        """How many alternatives to report for each token, or None for no logprobs."""
        if self.top_logprobs or LOGPROBS in self.include:
            return self.top_logprobs
        return None

    def notices(self) -> list[str]:
        notices = super().notices()
        if self.truncation != "disabled":
            notices.append("truncation has no effect: input that does not fit the context is refused, never shortened.")
        return notices
