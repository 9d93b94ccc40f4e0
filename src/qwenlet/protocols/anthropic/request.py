"""Translates Anthropic's turns and blocks to messages, tools and options."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.anthropic.body import Block, DeclaredTool, MessagesBody, Source, Turn
from qwenlet.protocols.anthropic.signatures import carried_by
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.options import budget_for, first_given
from qwenlet.protocols.parts import Part, inline
from qwenlet.protocols.tools import Tool, Toolset

BILLING_LINE = "x-anthropic-billing-header:"  # Claude Code's changes with every request, and would defeat the cache
THINKING_SWITCHES = {"disabled": False, "enabled": True}  # the other types leave it to the server's default
NOT_CONTENT = ("tool_result", "tool_use", "thinking", "redacted_thinking")
NO_CITATIONS = "This server writes no citations. Ask the model to name its sources."


@dataclass(frozen=True)
class MessagesRequest:
    messages: list[Json]
    options: Options
    notices: list[str]


def translate(served: ServedModel, body: MessagesBody) -> MessagesRequest:
    """What the model is asked."""
    tools = _toolset(body.tools)
    conversation = _Conversation(tools)
    conversation.add_system(body.system)
    for turn in body.messages:
        conversation.add(turn)
    if body.tool_choice.name:
        tools.offer([body.tool_choice.name])
    notices = body.notices() + tools.notices()
    if conversation.wants_citations:
        notices.append(NO_CITATIONS)
    return MessagesRequest(conversation.messages, _options(served, body, tools), notices)


def _options(served: ServedModel, body: MessagesBody, tools: Toolset) -> Options:
    given = body.shared_options()
    given["stop"] = first_given(body.stop_sequences, body.stop)
    choice = body.tool_choice
    choices = {"auto": "auto", "none": "none", "any": "required", "tool": choice.name or "required"}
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


def _toolset(declared: Sequence[DeclaredTool]) -> Toolset:
    tools = Toolset()
    for tool in declared:
        if tool.input_schema is None:
            tools.leave_out(tool.name or tool.type)
        else:
            tools.add(Tool(tool.name, _function(tool), deferred=tool.defer_loading))
    if any(tool.type.startswith("tool_search_tool") for tool in declared):  # only Anthropic's servers can run it
        tools.offer_all()
    return tools


def _function(tool: DeclaredTool) -> Json:
    description = tool.description
    for example in tool.input_examples:
        description += f"\nExample arguments: {json.dumps(example, ensure_ascii=False)}"
    function: Json = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    if tool.strict:
        function["strict"] = True
    return function


class _Conversation:
    """Collects turns into messages, and loads the deferred tools that they refer to."""

    def __init__(self, tools: Toolset) -> None:
        self.messages: list[Json] = []
        self.wants_citations = False
        self._tools = tools

    def add_system(self, blocks: Sequence[Block]) -> None:
        parts = self._parts([block for block in blocks if not block.text.startswith(BILLING_LINE)])
        if parts:
            self.messages.append({"role": "system", "content": parts})

    def add(self, turn: Turn) -> None:
        """A turn's tool results come first, each as a message of its own."""
        results = [self._result(block) for block in turn.content if block.type == "tool_result"]
        self.messages += results
        content = [block for block in turn.content if block.type not in NOT_CONTENT]
        calls = [self._call(block) for block in turn.content if block.type == "tool_use"]
        if results and not content and not calls:
            return
        reasoning = "".join(block.thinking or carried_by(block.signature) for block in turn.content)
        message = {"role": turn.role, "content": self._parts(content), "reasoning": reasoning, "tool_calls": calls}
        self.messages.append(message)

    def _call(self, block: Block) -> Json:
        self._tools.offer([block.name])
        return {"id": block.id, "function": {"name": block.name, "arguments": block.input}}

    def _result(self, block: Block) -> Json:
        parts = self._parts(block.content)
        if block.is_error:
            parts.insert(0, "Error: ")
        return {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}

    def _parts(self, blocks: Sequence[Block]) -> list[Part]:
        """The parts of all these blocks, with an empty line between texts."""
        parts: list[Part] = []
        for block in blocks:
            more = self._block_parts(block)
            if parts and more and isinstance(parts[-1], str) and isinstance(more[0], str):
                parts.append("\n\n")
            parts += more
        return parts

    def _block_parts(self, block: Block) -> list[Part]:
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            self.wants_citations = True
        source = block.source or Source()
        match block.type:
            case "text":
                return [block.text] if block.text else []
            case "tool_reference":
                return [self._tools.load(block.tool_name)]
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


def _attachment(kind: str, source: Source) -> Json:
    if source.type == "base64":
        return inline(kind, source.data)
    if source.type == "url":
        return {"type": kind, kind: source.url}
    raise RequestError(f"A source of the type {source.type[:40]!r} cannot be read. Send the file itself, as base64.")
