"""Anthropic's Messages API."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, Usage
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import Body, Exchange, SamplingFields, Served, extras, inline, server_sent
from qwenlet.protocols.openai_chat import Format

SIGNATURE = "unsigned"  # clients drop a thinking block that has none
STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use"}


class Source(Body):
    type: str = ""
    data: str = ""
    url: str = ""
    content: "str | list[Block]" = ""


class Block(Body):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: "str | list[Block] | Json" = ""
    source: Source | str = ""


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class Tool(Body):
    name: str
    description: str = ""
    input_schema: Json | None = None  # Anthropic's own hosted tools have none
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = "required"
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str = "disabled"
    budget_tokens: int | None = None


class OutputConfig(Body):
    format: Format | None = None


class MessagesBody(SamplingFields):
    model: str | None = None
    messages: list[Turn]
    system: str | list[Block] = ""
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: list[str] | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()

    def options(self, served: Served) -> Options:
        choice = self.tool_choice
        tools = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
            | ({"strict": True} if tool.strict else {})
            for tool in self.tools
            if tool.input_schema is not None
        ]
        return served.options(
            **self.sampling() | {"stop": self.stop_sequences},
            tools=tools,
            tool_choice={"any": "required", "tool": choice.name}.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            max_tokens=self.max_tokens,
            think=self.thinking.type != "disabled",
            think_budget=self.thinking.budget_tokens,
            schema=(self.output_config.format or self.output_format).wanted(),
            continue_reply=True,
        )

    def conversation(self) -> list[Json]:
        # Claude Code opens with a billing line that changes with every request, and would defeat the cache.
        system = [block for block in _blocks(self.system) if not block.text.startswith("x-anthropic-billing-header:")]
        messages: list[Json] = [{"role": "system", "content": text}] if (text := _parts(system)) else []
        for turn in self.messages:
            blocks = _blocks(turn.content)
            results = [block for block in blocks if block.type == "tool_result"]
            messages += [
                {"role": "tool", "tool_call_id": r.tool_use_id, "content": _parts(_blocks(r.content))} for r in results
            ]
            rest = [b for b in blocks if b.type not in ("tool_result", "tool_use", "thinking", "redacted_thinking")]
            calls = [
                {"id": b.id, "function": {"name": b.name, "arguments": b.input}} for b in blocks if b.type == "tool_use"
            ]
            if rest or not results:
                reasoning = "".join(block.thinking for block in blocks)
                messages.append(
                    {"role": turn.role, "content": _parts(rest), "reasoning": reasoning, "tool_calls": calls}
                )
        return messages


def _blocks(content: str | list[Block] | Json) -> list[Block]:
    if isinstance(content, str):
        return [Block(type="text", text=content)]
    return content if isinstance(content, list) else [Block.model_validate(content)]


def _parts(blocks: Sequence[Block]) -> list[str | Json]:
    parts: list[str | Json] = []
    for block in blocks:
        source, kind = (
            block.source if isinstance(block.source, Source) else Source(),
            block.type.replace("document", "file"),
        )
        if kind in ("image", "video", "file") and source.type in ("base64", "url"):
            parts.append(inline(kind, source.data) if source.type == "base64" else {"type": kind, kind: source.url})
        elif kind in ("text", "search_result") or source.type in ("text", "content"):
            inner = block.content or source.content
            parts += ["\n\n"] * (bool(parts) and isinstance(parts[-1], str))
            parts += _parts(_blocks(inner)) if inner else [block.text or source.data] * bool(block.text or source.data)
        else:
            raise RequestError(f"A block of the type {block.type!r:.40} cannot be read. Send its content itself.")
    return parts


def count_tokens(served: Served, body: Json) -> Json:
    fields = MessagesBody.model_validate(body)
    return {"input_tokens": len(served.model.prompt(fields.conversation(), fields.options(served)).ids)}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _ending(reply: Reply) -> Json:
    reason = STOP_REASONS.get(reply.finish_reason, "max_tokens")
    return {
        "stop_reason": "stop_sequence" if reply.stop and reason == "end_turn" else reason,
        "stop_sequence": reply.stop,
    } | extras(reply)


def _event(kind: str, **fields: Any) -> str:
    return server_sent({"type": kind} | fields, named=True)


class Messages(Exchange):
    def __init__(self, served: Served, body: Json) -> None:
        super().__init__(served, body)
        self.body = MessagesBody.model_validate(body)
        self.stream = self.body.stream
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.body.model or served.name,
        }
        self._index, self._open = -1, ""  # the block being streamed, and the kind of event that began it

    def prepare(self) -> list[PreparedRequest]:
        return [self.served.model.prepare_chat(self.body.conversation(), self.body.options(self.served))]

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        content: list[Json] = [{"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE}] * bool(
            reply.reasoning
        )
        content += [{"type": "text", "text": reply.content}] * bool(reply.content)
        content += [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in reply.tool_calls]
        return self._header | {"content": content, "usage": _usage(reply.usage)} | _ending(reply)

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterator[str]:
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(len(requests[0].prompt.ids))),
        }
        yield _event("message_start", message=self._header | empty)

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.kind != "arguments" and (event.call or event.kind != self._open):
            if self._open == "reasoning":
                yield _event(
                    "content_block_delta", index=self._index, delta={"type": "signature_delta", "signature": SIGNATURE}
                )
            if self._open:
                yield _event("content_block_stop", index=self._index)
            if event.reply:
                yield _event("message_delta", delta=_ending(event.reply), usage=_usage(event.reply.usage))
                yield _event("message_stop")
                return
            self._index, self._open = self._index + 1, event.kind
            block: Json = (
                {"type": "thinking", "thinking": "", "signature": ""}
                if event.kind == "reasoning"
                else {"type": "text", "text": ""}
            )
            if event.call:
                block = {"type": "tool_use", "id": event.call.id, "name": event.call.name, "input": {}}
            yield _event("content_block_start", index=self._index, content_block=block)
        if event.text:
            deltas = {"reasoning": ("thinking_delta", "thinking"), "content": ("text_delta", "text")}
            kind, key = deltas.get(event.kind, ("input_json_delta", "partial_json"))
            yield _event("content_block_delta", index=self._index, delta={"type": kind, key: event.text})

    def keep_alive(self) -> str:
        return _event("ping")

    def broken(self, error: Json) -> str:
        return server_sent(error, named=True)
