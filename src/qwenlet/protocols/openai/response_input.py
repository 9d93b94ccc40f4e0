"""The body of a request for a response, and the translation of its input items to messages, tools and options."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from qwenlet.chat.functions import FREE_TEXT
from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Between
from qwenlet.protocols.bodies import AccountedBody, Body, Many, Part, Unsupported, at_most, listed_names, shorthand
from qwenlet.protocols.builtin import openai_tools
from qwenlet.protocols.builtin.computer import COMPUTER_USE
from qwenlet.protocols.builtin.openai_computer import OpenAiAction, OpenAiComputer
from qwenlet.protocols.errors import BodyTooLarge
from qwenlet.protocols.exchange import ServedModel, TranslatedChat
from qwenlet.protocols.history import MAX_RESPONSE_BYTES, ResponseStore
from qwenlet.protocols.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, JsonLimiter
from qwenlet.protocols.openai.common import ConversationBody
from qwenlet.protocols.openai.tools import SEARCH_TOOL, OpenAiToolset
from qwenlet.protocols.options import ResponseFormat, first_given
from qwenlet.protocols.tools import BUILT_IN, Toolset

LOGPROBS = "message.output_text.logprobs"  # in `include`

# `chat.messages` validates each part.
Parts = Annotated[Many[Json], at_most(MAX_PARTS), shorthand(lambda text: [{"type": "text", "text": text}])]
Outputs = Annotated[Parts, BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)]


class InputItem(Body):
    """An input item of any type."""

    type: str = "message"
    role: str = "user"
    content: Parts = []
    summary: Parts = []  # of reasoning
    id: Any = None
    call_id: str = ""
    status: Any = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""  # JSON text, or the object itself in a tool search
    input: str = ""  # of a custom tool's call
    action: Json = {}  # of a shell's or a computer's call
    actions: Annotated[Many[Json], at_most(MAX_PARTS)] = []
    operation: Json = {}  # of a patch
    output: Outputs = []
    tools: Annotated[Many[Json], at_most(MAX_TOOLS)] = []


class InputItems(Body):
    """Input items, once references to stored ones have been replaced."""

    input: Annotated[Many[InputItem], at_most(MAX_MESSAGES)]


class TextConfig(AccountedBody):
    format: ResponseFormat = ResponseFormat()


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

    input: Annotated[Many[Json], at_most(MAX_MESSAGES), shorthand(lambda text: [{"role": "user", "content": text}])]
    instructions: str | None = None
    max_output_tokens: int | None = None
    n: Annotated[int, Between(1, 1)] = 1
    text: TextConfig = TextConfig()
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


def gather_input(history: ResponseStore, body: ResponsesBody) -> tuple[list[InputItem], list[str]]:
    """The items of the previous response, if one is named, and then the request's own; and the same as JSON texts.

    A short id can stand for a long item, so the total is bounded as a body's is.
    """
    earlier = _earlier_items(history, body.previous_response_id)
    own = [_resolved(history, item) for item in body.input]
    if sum(map(len, earlier + own)) > MAX_RESPONSE_BYTES:
        raise BodyTooLarge(f"{MAX_RESPONSE_BYTES >> 20} MiB with the stored items that it names")
    limiter = JsonLimiter()
    items: list[InputItem] = []
    for texts in (earlier, own):  # apart, so that a fault's index is the one in the request
        items += InputItems.read({"input": [limiter.parse(text.encode()) for text in texts]}).input
    return items, earlier + own


def _earlier_items(history: ResponseStore, response_id: str | None) -> list[str]:
    if not response_id:
        return []
    stored = history.response(response_id)
    if not stored:
        raise RequestError(
            f"The response {response_id!r:.80} is not held any more. Send the whole conversation in input."
        )
    return [*stored.context, *stored.output.values()]


def _resolved(history: ResponseStore, item: Json) -> str:
    """An input item as JSON text. A reference gives way to the item that it names."""
    has_only_id = [key for key, value in item.items() if value is not None] == ["id"]
    if item.get("type") != "item_reference" and not has_only_id:
        return json.dumps(item)
    item_id = item.get("id")
    if not isinstance(item_id, str):
        raise RequestError("An item_reference needs the id of an output item. Give it as a string.")
    stored = history.item(item_id)
    if stored is None:
        raise RequestError(
            f"The item_reference {item_id[:80]!r} is not held any more. Send the item itself, as clients do when "
            "store is false."
        )
    return stored


def translate(served: ServedModel, body: ResponsesBody, items: Sequence[InputItem]) -> TranslatedChat:
    """What the model is asked."""
    computer = openai_tools.declared_computer(body.tools)
    tools = OpenAiToolset(computer)
    for declaration in body.tools:
        tools.declare(declaration)
    translator = _ItemTranslator(tools, computer)
    for item in items:
        translator.add(item)
    tools.offer_unsearchable()
    if body.tool_choice:
        tools.offer(body.tool_choice.chosen(tools))
    system = [{"role": "system", "content": text} for text in (tools.about_namespaces(), body.instructions) if text]
    notices = tools.notices() + translator.notices() + computer.screen.drop_old_screenshots()
    return TranslatedChat(system + translator.messages, _options(served, body, tools), tools, notices)


def _options(served: ServedModel, body: ResponsesBody, tools: Toolset) -> Options:
    given = body.shared_options()
    given["schema"] = first_given(body.text.format.answer_schema(), given["schema"])
    if body.tool_choice:
        given |= body.tool_choice.options(tools)
    return served.options(
        **given, tools=tools.definitions(), max_tokens=body.max_output_tokens, logprobs=body.num_top_logprobs
    )


class _ItemTranslator:
    """Collects items into messages, and the tools that items declare into the toolset."""

    def __init__(self, tools: OpenAiToolset, computer: OpenAiComputer) -> None:
        self.messages: list[Json] = []
        self._tools = tools
        self._computer = computer
        self._has_screen = any(tool.name == COMPUTER_USE and tool.translate for tool in tools)
        self._left_out: list[str] = []

    def add(self, item: InputItem) -> None:
        match item.type:
            case "message" if item.role == "assistant":
                self._assistant_without("content", "tool_calls")["content"] = item.content
            case "message" if item.role == "user" and self._has_screen:
                self.messages.append({"role": "user", "content": self._computer.screen.with_user_images(item.content)})
            case "message":
                self.messages.append({"role": item.role, "content": item.content})
            case "reasoning":
                self._assistant_without("reasoning", "content", "tool_calls")["reasoning"] = _reasoning(item)
            case "function_call":
                self._add_call(item, item.name, item.arguments)
            case "custom_tool_call":
                self._add_call(item, item.name, {FREE_TEXT: item.input})
            case "tool_search_call":
                self._add_call(item, SEARCH_TOOL, item.arguments)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, item.output)
            case "tool_search_output":
                self._add_result(item, [self._load_found_tools(item)])
            case "additional_tools":
                for declaration in item.tools:
                    self._tools.declare(declaration)
            case _:
                self._add_built_in(item)

    def _add_built_in(self, item: InputItem) -> None:
        match item.type:
            case "shell_call" | "local_shell_call":
                self._add_call(
                    item, item.type.removesuffix("_call"), openai_tools.shell_arguments(item.action), BUILT_IN
                )
            case "apply_patch_call":
                self._add_call(item, "apply_patch", openai_tools.patch_arguments(item.operation), BUILT_IN)
            case "computer_call":
                self._add_computer_call(item)
            case "shell_call_output":
                self._add_result(item, openai_tools.shell_result(item.output))
            case "local_shell_call_output":
                self._add_result(item, item.output)
            case "apply_patch_call_output" if item.status == "failed":
                self._add_result(item, ["Error: the patch failed. ", *item.output])
            case "apply_patch_call_output":
                self._add_result(item, item.output or ["The patch was applied."])
            case "computer_call_output":
                parts = openai_tools.screenshot_result(item.output)
                self._add_result(item, self._computer.screen.with_screenshots(parts))
            case hosted if hosted.endswith("_call"):
                self._left_out.append(hosted)
            case _:
                raise RequestError(
                    f"An input item of the type {item.type[:40]!r} cannot be read. Send its content itself."
                )

    def notices(self) -> list[str]:
        if not self._left_out:
            return []
        return [f"The calls of hosted tools were left out of the input: {listed_names(self._left_out)}."]

    def _assistant_without(self, *keys: str) -> Json:
        """The assistant's turn that an item belongs to. A turn arrives as reasoning, then text, then calls."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(key in last for key in keys):
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _add_call(self, item: InputItem, name: str, arguments: object, namespace: str | None = None) -> None:
        model_name = self._tools.model_name(name, namespace or item.namespace)
        self._tools.offer([model_name])
        call = {"id": item.call_id, "function": {"name": model_name, "arguments": arguments}}
        self._assistant_without().setdefault("tool_calls", []).append(call)

    def _add_computer_call(self, item: InputItem) -> None:
        for action in item.actions or [item.action]:
            for step in OpenAiAction.read(action).steps():
                for arguments in self._computer.recall(step):
                    self._add_call(item, COMPUTER_USE, arguments, BUILT_IN)

    def _add_result(self, item: InputItem, content: Sequence[Part]) -> None:
        call_id = item.call_id or item.id  # the local shell's result has it there
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _load_found_tools(self, item: InputItem) -> str:
        names = [name for declaration in item.tools for name in self._tools.declare(declaration, deferred=True)]
        return "\n".join(self._tools.load(name) for name in names) or "No tool was found."


def _reasoning(item: InputItem) -> str:
    texts = [part.get("text") for part in item.content or item.summary]
    return "".join(text for text in texts if isinstance(text, str))
