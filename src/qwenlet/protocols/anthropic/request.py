"""The body of Anthropic's Messages API, and the translation of its blocks."""

import base64
import binascii
import json
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Between
from qwenlet.protocols.bodies import (
    AccountedBody,
    Body,
    ExchangeBody,
    Many,
    Part,
    Unsupported,
    at_most,
    inline,
    listed_names,
    shorthand,
)
from qwenlet.protocols.builtin import anthropic_computer
from qwenlet.protocols.builtin.anthropic_computer import COMPUTER, AnthropicAction, AnthropicComputer
from qwenlet.protocols.builtin.calls import numbered_id
from qwenlet.protocols.builtin.functions import anthropic_function
from qwenlet.protocols.builtin.screen import Screen, Side
from qwenlet.protocols.errors import ThreadsUnsupported
from qwenlet.protocols.exchange import ServedModel, TranslatedChat
from qwenlet.protocols.limits import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from qwenlet.protocols.options import ResponseFormat, SharedOptions, Strings, budget_for, first_given
from qwenlet.protocols.tools import BUILT_IN, ClientTool, Toolset

CARRIER = "thinking:"
BILLING_LINE = "x-anthropic-billing-header:"  # Claude Code's changes with every request, and would defeat the cache
THINKING_SWITCHES = {"disabled": False, "enabled": True}  # the other types leave it to the server's default
NOT_CONTENT = ("tool_result", "tool_use", "thinking", "redacted_thinking")
NO_CITATIONS = "This server writes no citations. Ask the model to name its sources."


def _as_blocks(value: object) -> object:
    """Content may be text, one block or a list of them."""
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    if isinstance(value, dict):
        return [value]
    return value


Blocks = Annotated[Many["ContentBlock"], at_most(MAX_PARTS), BeforeValidator(_as_blocks)]


class BlockSource(Body):
    """Where an image or a document is."""

    type: str = ""
    data: str = ""
    url: str = ""
    content: Blocks = []


class ContentBlock(Body):
    """A content block of any type."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    toolset_name: str = ""
    tool_use_id: str = ""
    is_error: bool = False
    tool_name: str = ""  # of a tool reference
    content: Blocks = []
    source: Annotated[BlockSource, shorthand(lambda url: {"url": url})] | None = None  # a search result has only a URL
    title: str = ""
    context: str = ""  # what the client says about a document
    citations: object = None


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class MemberConfig(Body):
    """The settings of one tool of a toolset."""

    enabled: bool = True


class AnthropicTool(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None  # Anthropic's own tools have none
    input_examples: Many[Json] = []
    strict: bool = False
    defer_loading: bool = False
    display_width_px: Side | None = None
    display_height_px: Side | None = None
    configs: dict[str, MemberConfig | None] = {}


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(AccountedBody):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"
    budget_tokens: int | None = None
    display: str = "summarized"


class OutputConfig(AccountedBody):
    format: ResponseFormat | None = None
    effort: str | None = None


class ContextEdit(Body):
    type: str


class ContextManagement(AccountedBody):
    edits: Many[ContextEdit] = []


class MessagesBody(SharedOptions, ExchangeBody):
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
    }

    messages: Annotated[Many[AnthropicMessage], at_most(MAX_MESSAGES)]
    system: Blocks = []
    max_tokens: Annotated[int, Between(0)] | None = None  # 0 only fills the cache
    stop_sequences: Strings | None = None
    tools: Annotated[Many[AnthropicTool], at_most(MAX_TOOLS)] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig = ThinkingConfig()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat = ResponseFormat()
    context_management: ContextManagement = ContextManagement()
    thread: object = None

    def notices(self) -> list[str]:
        notices = super().notices()
        # The chat format always clears the thinking of earlier turns.
        edits = [edit.type for edit in self.context_management.edits if not edit.type.startswith("clear_thinking")]
        if edits:
            notices.append(
                f"This server never shortens a conversation, so these edits were not made: {listed_names(edits)}."
            )
        return notices


def reasoning_in(signature: str) -> str:
    """The reasoning in a signature. Those of other servers hold none that can be read."""
    if not signature.startswith(CARRIER) or not signature.isascii():
        return ""
    try:
        return base64.b64decode(signature.removeprefix(CARRIER)).decode(errors="replace")
    except binascii.Error:
        return ""


def translate(served: ServedModel, body: MessagesBody) -> TranslatedChat:
    """What the model is asked."""
    if body.thread:
        raise ThreadsUnsupported
    computer = _computer(body)
    tools = _toolset(body.tools, computer)
    translator = _BlockTranslator(tools, computer)
    translator.add_system(body.system)
    for turn in body.messages:
        translator.add(turn)
    if body.tool_choice.name:
        tools.offer([_model_name(tools, body.tool_choice.name)])
    notices = tools.notices()
    if computer:
        notices += computer.screen.drop_old_screenshots()
    if translator.wants_citations:
        notices.append(NO_CITATIONS)
    return TranslatedChat(translator.messages, _options(served, body, tools), tools, notices)


def _options(served: ServedModel, body: MessagesBody, tools: Toolset) -> Options:
    given = body.shared_options()
    given["stop"] = first_given(body.stop_sequences, body.stop)
    choice = body.tool_choice
    named = _model_name(tools, choice.name) if choice.name else "required"
    choices = {"auto": "auto", "none": "none", "any": "required", "tool": named}
    return served.options(
        **given,
        tools=tools.definitions(),
        tool_choice=choices[choice.type],
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,
        think=THINKING_SWITCHES.get(body.thinking.type),
        think_budget=first_given(body.thinking.budget_tokens, budget_for(body.output_config.effort)),
        schema=(body.output_config.format or body.output_format).answer_schema(),
        continue_reply=True,
    )


def _model_name(tools: Toolset, name: str) -> str:
    """What the model calls a tool. The computer has the same name whether it is one tool or a toolset."""
    if name == COMPUTER and not tools.called(name).function:  # no function of the client's has that name
        return tools.model_name(COMPUTER, BUILT_IN)
    return tools.model_name(name)


def _computer(body: MessagesBody) -> AnthropicComputer | None:
    tool = next((tool for tool in body.tools if tool.type in anthropic_computer.VERSIONS), None)
    if not tool:
        return None
    width, height = tool.display_width_px, tool.display_height_px
    screen = Screen((width, height) if width and height else None)
    disabled = [name for name, config in tool.configs.items() if config and not config.enabled]
    return AnthropicComputer(screen, tool.type, disabled, not body.tool_choice.disable_parallel_tool_use)


def _toolset(declared: Sequence[AnthropicTool], computer: AnthropicComputer | None) -> Toolset:
    tools = Toolset()
    for tool in declared:
        if computer and tool.type in anthropic_computer.VERSIONS:
            tools.add(ClientTool(COMPUTER, computer.function(), namespace=BUILT_IN, translate=computer.translate))
        elif function := _function(tool):
            tools.add(ClientTool(tool.name, function, deferred=tool.defer_loading))
        else:
            tools.leave_out(tool.name or tool.type)
    if any(tool.type.startswith("tool_search_tool") for tool in declared):  # only Anthropic's servers can run it
        tools.offer_all()
    return tools


def _function(tool: AnthropicTool) -> Json | None:
    """A tool as the prompt shows it, or None if it cannot be offered."""
    function = anthropic_function(tool.type, tool.name)
    if tool.input_schema is not None:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    if not function:
        return None
    for example in tool.input_examples:
        function["description"] += f"\nExample arguments: {json.dumps(example, ensure_ascii=False)}"
    if tool.strict:
        function["strict"] = True
    return function


class _BlockTranslator:
    """Collects turns into messages, and loads the deferred tools that they refer to."""

    def __init__(self, tools: Toolset, computer: AnthropicComputer | None) -> None:
        self.messages: list[Json] = []
        self.wants_citations = False
        self._tools = tools
        self._computer = computer
        self._computer_name = tools.model_name(COMPUTER, BUILT_IN)
        self._screen_calls: set[str] = set()  # the ids of the calls whose results show the whole screen
        self._added_screenshots: dict[str, str] = {}  # by id, with that of the model's call that each was added to

    def add_system(self, blocks: Sequence[ContentBlock]) -> None:
        parts = self._parts([block for block in blocks if not block.text.startswith(BILLING_LINE)])
        if parts:
            self.messages.append({"role": "system", "content": parts})

    def add(self, turn: AnthropicMessage) -> None:
        """A turn's tool results come first, each as a message of its own."""
        results = self._results([block for block in turn.content if block.type == "tool_result"])
        self.messages += results
        content = [block for block in turn.content if block.type not in NOT_CONTENT]
        calls = [call for block in turn.content if block.type == "tool_use" for call in self._calls(block)]
        if results and not content and not calls:
            return
        reasoning = "".join(block.thinking or reasoning_in(block.signature) for block in turn.content)
        parts = self._parts(content)
        if self._computer and turn.role == "user":
            parts = self._computer.screen.with_user_images(parts)
        self.messages.append({"role": turn.role, "content": parts, "reasoning": reasoning, "tool_calls": calls})

    def _calls(self, block: ContentBlock) -> list[Json]:
        """The model's calls that a block stands for."""
        name = _model_name(self._tools, block.name)
        all_arguments = [block.input]
        if self._computer and (block.toolset_name == COMPUTER or name == self._computer_name):
            name = self._computer_name
            all_arguments = self._recall(self._computer, block)
        self._tools.offer([name])
        return [{"id": block.id, "function": {"name": name, "arguments": arguments}} for arguments in all_arguments]

    def _recall(self, computer: AnthropicComputer, block: ContentBlock) -> list[Json]:
        try:
            action = AnthropicAction.read(block.input | {"action": block.name} if block.toolset_name else block.input)
        except RequestError:  # another model's faulty call must not break every later turn
            return [block.input]
        if action.action != "zoom":
            self._screen_calls.add(block.id)
        first_id = block.id.rpartition("_")[0]
        if action.action == "screenshot" and first_id in self._screen_calls and block.id == numbered_id(first_id, 1):
            self._added_screenshots[block.id] = first_id
            return []
        return computer.recall(action.step())

    def _results(self, blocks: Sequence[ContentBlock]) -> list[Json]:
        """A screenshot that the model did not ask for joins the result of the action that it was added to."""
        results: list[Json] = []
        for block in blocks:
            result = self._result(block)
            if results and results[-1]["tool_call_id"] == self._added_screenshots.get(block.tool_use_id):
                results[-1]["content"] += ["\n", *result["content"]]
            else:
                results.append(result)
        return results

    def _result(self, block: ContentBlock) -> Json:
        parts = self._parts(block.content)
        if self._computer and block.tool_use_id in self._screen_calls:
            parts = self._computer.screen.with_screenshots(parts)
        if block.is_error:
            parts.insert(0, "Error: ")
        return {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}

    def _parts(self, blocks: Sequence[ContentBlock]) -> list[Part]:
        """The parts of all these blocks, with an empty line between texts."""
        parts: list[Part] = []
        for block in blocks:
            more = self._block_parts(block)
            if parts and more and isinstance(parts[-1], str) and isinstance(more[0], str):
                parts.append("\n\n")
            parts += more
        return parts

    def _block_parts(self, block: ContentBlock) -> list[Part]:
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            self.wants_citations = True
        source = block.source or BlockSource()
        match block.type:
            case "text":
                return [block.text] if block.text else []
            case "tool_reference":
                return [self._tools.load(_model_name(self._tools, block.tool_name))]
            case "search_result":
                return _heading(block.title, source.url) + self._parts(block.content)
            case "document" if source.type == "text":
                return [*_heading(block.title, block.context), source.data]
            case "document" if source.type == "content":
                return _heading(block.title, block.context) + self._parts(source.content)
            case "document" | "file":
                return [*_heading(block.context), _attachment("file", source) | {"filename": block.title or None}]
            case "image" | "video":
                return [_attachment(block.type, source)]
        raise RequestError(f"A block of the type {block.type[:40]!r} cannot be read. Send its content itself.")


def _heading(*lines: str) -> list[Part]:
    return [f"{line}\n" for line in lines if line]


def _attachment(kind: str, source: BlockSource) -> Json:
    if source.type == "base64":
        return inline(kind, source.data)
    if source.type == "url":
        return {"type": kind, kind: source.url}
    raise RequestError(f"A source of the type {source.type[:40]!r} cannot be read. Send the file itself, as base64.")
