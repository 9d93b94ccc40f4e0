"""OpenAI's Responses API."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, ToolCall
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import Body, Exchange, Served, extras, server_sent
from qwenlet.protocols.openai_chat import Format, ToolsAndThinking

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Part(Body):
    text: str = ""


class Item(Body):
    type: str = "message"
    role: str = "user"
    content: str | list[Json] = ""
    summary: list[Part] = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: str | list[Json] = ""


class Text(Body):
    format: Format = Format()


class ResponsesBody(ToolsAndThinking):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: Text = Text()
    previous_response_id: str | None = None
    conversation: Any = None
    store: bool = True


def _messages(body: ResponsesBody) -> list[Json]:
    messages: list[Json] = []

    def assistant(part: str) -> Json:
        """One turn arrives as several items: reasoning, then text, then calls."""
        order = ["reasoning", "content", "tool_calls"]
        later = order[order.index(part) :] if part != "tool_calls" else []
        if not (messages and messages[-1]["role"] == "assistant") or any(key in messages[-1] for key in later):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in [Item(content=body.input)] if isinstance(body.input, str) else body.input:
        if item.type == "reasoning":
            parts = [Part.model_validate(part) for part in item.content if isinstance(part, dict)] or item.summary
            assistant("reasoning")["reasoning"] = "".join(part.text for part in parts)
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": arguments}}
            assistant("tool_calls").setdefault("tool_calls", []).append(call)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
        elif item.type == "message" and item.role == "assistant":
            assistant("content")["content"] = item.content
        elif item.type == "message":
            messages.append({"role": item.role, "content": item.content})
        elif not item.type.endswith("_call"):  # a hosted tool's call has nothing for the model to see
            raise RequestError(f"An input item of the type {item.type!r:.40} cannot be read. Send its content itself.")
    return messages


class Responses(Exchange):
    def __init__(self, served: Served, body: Json) -> None:
        super().__init__(served, body)
        self.body, self._given = ResponsesBody.model_validate(body), body
        if self.body.conversation:
            raise RequestError(
                "This server has no conversation objects. Use previous_response_id, or send it all in input."
            )
        earlier = served.history.load(self.body.previous_response_id) if self.body.previous_response_id else []
        self._messages = earlier + _messages(self.body)
        self.stream, self._numbers = self.body.stream, itertools.count()
        self._id, self._created = uuid.uuid4().hex, int(time.time())
        self._tools = [tool for tool in self.body.tools or [] if tool.get("type") in ("function", "custom")]
        self._custom = [tool.get("name") for tool in self._tools if tool["type"] == "custom"]
        self._output: list[Json] = []  # the items that are finished
        self._open: Event | None = None  # the one that is not: its first event, with its text so far

    def prepare(self) -> list[PreparedRequest]:
        body = self.body
        tools = [
            {key: value for key, value in tool.items() if key != "format"}
            | ({"parameters": FREE_TEXT} if tool["type"] == "custom" else {})
            for tool in self._tools
        ]
        given = body.shared() | {
            "schema": body.text.format.wanted(),
            "tools": tools,
            "max_tokens": body.max_output_tokens,
        }
        messages = [{"role": "system", "content": body.instructions}] * bool(body.instructions) + self._messages
        return [self.served.model.prepare_chat(messages, self.served.options(**given))]

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        texts = [
            event for event in (Event("reasoning", reply.reasoning), Event("content", reply.content)) if event.text
        ]
        for event in texts + [
            Event("tool_call", json.dumps(c.arguments, ensure_ascii=False), c) for c in reply.tool_calls
        ]:
            self._output.append(self._item(event, "completed"))
        return self._response(reply)

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterator[str]:
        return (self._event(kind, response=self._response(None)) for kind in ("created", "in_progress"))

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if self._open and event.kind != "arguments" and (event.call or event.kind != self._open.kind):
            yield from self._close(self._open, event.reply)
        if event.reply:
            response = self._response(event.reply)
            yield self._event(response["status"], response=response)
            return
        if not self._open:
            self._open = Event(event.kind, call=event.call)
            yield self._event(
                "output_item.added", output_index=len(self._output), item=self._item(self._open, "in_progress")
            )
            if not event.call:
                yield self._about(f"{self._names()[0]}.added", part=self._part(self._open))
        self._open.text += event.text
        if event.text and not self._is_custom(event.call):
            yield self._about(f"{self._names()[1]}.delta", delta=event.text)

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response(None))  # Codex does not count comments

    def broken(self, error: Json) -> str:
        failure = {"code": "server_error", "message": error["error"]["message"]}
        return self._event("failed", response=self._response(None) | {"status": "failed", "error": failure})

    def _close(self, event: Event, reply: Reply | None) -> Iterator[str]:
        cut = bool(event.call and reply and event.call not in reply.tool_calls)
        if not event.call:
            yield self._about(f"{self._names()[1]}.done", text=event.text)
            yield self._about(f"{self._names()[0]}.done", part=self._part(event))
        elif not (cut or self._is_custom(event.call)):
            yield self._about("function_call_arguments.done", arguments=event.text, name=event.call.name)
        item = self._item(event, "incomplete" if cut else "completed")
        if not cut:  # clients run a call as soon as it is done
            yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._open = None

    def _is_custom(self, call: ToolCall | None) -> bool:
        return bool(call and call.name in self._custom)

    def _names(self) -> tuple[str, str]:
        """Of the open item's events: those for its part, and those for its text."""
        names = {
            "reasoning": ("reasoning_summary_part", "reasoning_summary_text"),
            "content": ("content_part", "output_text"),
        }
        return names.get(self._open.kind if self._open else "", ("", "function_call_arguments"))

    def _part(self, event: Event) -> Json:
        if event.kind == "reasoning":
            return {"type": "summary_text", "text": event.text}
        return {"type": "output_text", "text": event.text, "annotations": [], "logprobs": []}

    def _item(self, event: Event, status: str) -> Json:
        prefix = "fc" if event.call else "rs" if event.kind == "reasoning" else "msg"
        item, parts = (
            {"id": f"{prefix}_{self._id}{len(self._output)}", "status": status},
            [self._part(event)] * bool(event.text),
        )
        if not event.call:
            reasoning = event.kind == "reasoning"
            return item | (
                {"type": "reasoning", "summary": parts}
                if reasoning
                else {"type": "message", "role": "assistant", "content": parts}
            )
        item |= {"call_id": event.call.id, "name": event.call.name}
        if self._is_custom(event.call):
            return item | {
                "type": "custom_tool_call",
                "input": str(event.call.arguments.get("input", "")) if event.text else "",
            }
        return item | {"type": "function_call", "arguments": event.text}

    def _about(self, kind: str, **fields: Any) -> str:
        assert self._open
        place: Json = (
            {"summary_index": 0} if self._open.kind == "reasoning" else {} if self._open.call else {"content_index": 0}
        )
        place |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(
            kind, item_id=self._item(self._open, "")["id"], output_index=len(self._output), **place, **fields
        )

    def _event(self, kind: str, **fields: Any) -> str:
        return server_sent({"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields, named=True)

    def _response(self, reply: Reply | None) -> Json:
        response = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "status": "in_progress",
            "model": self.body.model or self.served.name,
            "output": self._output,
            "error": None,
            "store": self.body.store,
            "incomplete_details": None,
            "tools": self._tools,
            "tool_choice": self._given.get("tool_choice") or "auto",
            "parallel_tool_calls": self.body.parallel_tool_calls is not False,
        } | {
            key: self._given.get(key)
            for key in ("instructions", "previous_response_id", "metadata", "temperature", "top_p", "text")
        }
        if not reply:
            return response
        if self.body.store:
            self.served.history.save(f"resp_{self._id}", [*self._messages, reply.message()])
        usage, whole = reply.usage, reply.finish_reason in ("stop", "tool_calls")
        return (
            response
            | extras(reply)
            | {
                "status": "completed" if whole else "incomplete",
                "incomplete_details": None if whole else {"reason": "max_output_tokens"},
                "usage": {
                    "input_tokens": usage.prompt_tokens,
                    "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                    "output_tokens": usage.completion_tokens,
                    "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                    "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                },
            }
        )
