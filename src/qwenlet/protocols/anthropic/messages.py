"""The answers of Anthropic's Messages API, whole or as a stream."""

import base64
import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, ToolCall, Usage
from qwenlet.core.json import Json
from qwenlet.protocols.anthropic.request import CARRIER, MessagesBody, translate
from qwenlet.protocols.builtin.calls import translated_events, translated_reply
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.wire import named_event, remarks

UNSIGNED = "unsigned"  # clients drop a thinking block that has no signature
STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "invalid": "schema_enforcement_failed",
}


def count_tokens(served: ServedModel, body: Json) -> Json:
    """POST /v1/messages/count_tokens."""
    chat = translate(served, MessagesBody.read(body))
    return {"input_tokens": len(served.model.prompt(chat.messages, chat.options).ids)}


class MessagesExchange(Exchange):
    """POST /v1/messages."""

    body_type = MessagesBody
    body: MessagesBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        self._chat = translate(served, self.body)
        self.notices += self._chat.notices
        self._header = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
        }
        self._hides_thinking = self.body.thinking.display == "omitted"
        self._index = -1  # of the block being streamed
        self._open_kind: str | None = None  # of the event that began it
        self._reasoning: list[str] = []  # of that block

    def prepare(self) -> list[PreparedRequest]:
        prepared = self.served.model.prepare_chat(self._chat.messages, self._chat.options)
        if self.body.max_tokens == 0:
            return [replace(prepared, max_tokens=0)]
        return [prepared]

    def whole(self, replies: Sequence[Reply]) -> Json:
        reply = translated_reply(self._chat.tools, replies[0])
        content: list[Json] = []
        if reply.reasoning:
            shown = "" if self._hides_thinking else reply.reasoning
            content.append({"type": "thinking", "thinking": shown, "signature": self._signature(reply.reasoning)})
        if reply.content:
            content.append({"type": "text", "text": reply.content})
        content += map(self._tool_use, reply.tool_calls)
        message = self._header | {"content": content, "usage": _usage(reply.usage)}
        return message | _ending(reply) | self._notices_field([reply])

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterator[str]:
        usage = _usage(Usage(prompt_tokens=len(requests[0].prompt.ids)))
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=self._header | empty)

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        for translated in translated_events(self._chat.tools, event):
            yield from self._chunks_of(translated)

    def _chunks_of(self, event: Event) -> Iterator[str]:
        if event.reply:
            yield from self._stop_block()
            notices = self._notices_field([event.reply])
            yield _event("message_delta", delta=_ending(event.reply), usage=_usage(event.reply.usage), **notices)
            yield _event("message_stop")
            return
        if event.kind == "tool_call" or event.kind not in ("arguments", self._open_kind):
            yield from self._stop_block()
            yield self._start_block(event)
        if event.text:
            yield from self._grow_block(event)

    def keep_alive(self) -> str:
        return _event("ping")

    def broken(self, error: Json) -> str:
        return named_event(error)

    def _tool_use(self, call: ToolCall) -> Json:
        tool = self._chat.tools.called(call.name)
        fields = call.arguments if tool.translate else {"name": tool.name, "input": call.arguments}
        return {"type": "tool_use", "id": call.id} | fields

    def _start_block(self, event: Event) -> str:
        self._index += 1
        self._open_kind = event.kind
        self._reasoning = []
        block: Json
        if event.call:
            block = self._tool_use(event.call) | {"input": {}}
        elif event.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            block = {"type": "text", "text": ""}
        return _event("content_block_start", index=self._index, content_block=block)

    def _grow_block(self, event: Event) -> Iterator[str]:
        if event.call and self._chat.tools.called(event.call.name).translate:
            yield self._delta(type="input_json_delta", partial_json=json.dumps(event.call.arguments["input"]))
        elif event.call:
            yield self._delta(type="input_json_delta", partial_json=event.text)
        elif event.kind == "content":
            yield self._delta(type="text_delta", text=event.text)
        elif self._hides_thinking:
            self._reasoning.append(event.text)
        else:
            yield self._delta(type="thinking_delta", thinking=event.text)

    def _stop_block(self) -> Iterator[str]:
        if self._open_kind == "reasoning":
            yield self._delta(type="signature_delta", signature=self._signature("".join(self._reasoning)))
        if self._open_kind:
            yield _event("content_block_stop", index=self._index)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _signature(self, reasoning: str) -> str:
        """A thinking block's signature, which holds the reasoning if that is hidden. Nothing is signed.

        Clients send signatures back unchanged. So the next step of a tool loop still has the same prompt, and finds it
        in the cache.
        """
        return CARRIER + base64.b64encode(reasoning.encode()).decode() if self._hides_thinking else UNSIGNED


def _event(kind: str, **fields: Any) -> str:
    return named_event({"type": kind} | fields)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _ending(reply: Reply) -> Json:
    reason = STOP_REASONS[reply.finish_reason]
    if reason == "end_turn" and reply.stop:
        reason = "stop_sequence"
    return {"stop_reason": reason, "stop_sequence": reply.stop} | remarks(reply)
