"""Answers a request for a response, whole or as a stream, and stores it."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Sequence

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, Usage
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.builtin.calls import translated_events, translated_reply
from qwenlet.protocols.builtin.openai_tools import FUNCTION_NAMES
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.history import ResponseStore, StoredResponse
from qwenlet.protocols.limits import MAX_ECHO_BYTES
from qwenlet.protocols.openai.response_input import ResponsesBody, gather_input, translate
from qwenlet.protocols.openai.response_output import ResponseOutput
from qwenlet.protocols.wire import named_event, remarks

ECHOED_TOOLS = ("function", "custom", "namespace", *FUNCTION_NAMES)


def count_input_tokens(served: ServedModel, body: Json) -> Json:
    """POST /v1/responses/input_tokens."""
    fields = ResponsesBody.read(body | {"input": ""} if _has_no_input(body) else body)
    items, _ = gather_input(served.history or ResponseStore(), fields)
    chat = translate(served, fields, items)
    return {
        "object": "response.input_tokens",
        "input_tokens": len(served.model.prompt(chat.messages, chat.options).ids),
    }


def _has_no_input(body: Json) -> bool:
    """Clients count their tools or instructions alone in this way."""
    return body.get("input") in (None, []) and not body.get("previous_response_id")


def refuse_compaction(served: ServedModel, body: Json) -> Json:
    """POST /v1/responses/compact."""
    raise HttpError(404, "This server does not compact. Ask the model for a summary, and send that as the input.")


class ResponsesExchange(Exchange):
    """POST /v1/responses."""

    _output: ResponseOutput  # made by `prepare`
    body_type = ResponsesBody
    body: ResponsesBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        items, self._input_texts = gather_input(served.history or ResponseStore(), self.body)
        self._chat = translate(served, self.body, items)
        self.notices += self._chat.notices
        self._id_stem = uuid.uuid4().hex
        self._id = f"resp_{self._id_stem}"
        self._numbers = itertools.count()
        self._header = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
        }
        self._settings = _echoed(self.body, body)

    def prepare(self) -> list[PreparedRequest]:
        model = self.served.model
        prepared = model.prepare_chat(self._chat.messages, self._chat.options)
        if len(json.dumps(self._settings, ensure_ascii=False)) > MAX_ECHO_BYTES + len(self.body.instructions or ""):
            raise RequestError(
                f"tools, text and metadata take more than {MAX_ECHO_BYTES >> 20} MiB together. Shorten them."
            )
        checks_calls = prepared.format.check is not None
        self._output = ResponseOutput(self._id_stem, self._chat.tools, model.tokenizer, checks_calls)
        return [prepared]

    def whole(self, replies: Sequence[Reply]) -> Json:
        reply = translated_reply(self._chat.tools, replies[0])
        self._output.fill(reply)
        return self._finished(reply)

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterator[str]:
        yield self._event({"type": "response.created", "response": self._response()})
        yield self._event({"type": "response.in_progress", "response": self._response()})

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        for translated in translated_events(self._chat.tools, event):
            yield from self._chunks_of(translated)

    def _chunks_of(self, event: Event) -> Iterator[str]:
        for change in self._output.add(event):
            yield self._event(change)
        if event.reply:
            response = self._finished(event.reply)
            yield self._event({"type": f"response.{response['status']}", "response": response})

    def keep_alive(self) -> str:
        return self._event({"type": "response.in_progress", "response": self._response()})  # Codex ignores comments

    def broken(self, error: Json) -> str:
        response = self._response() | _failed(error["error"]["message"], error["error"].get("code"))
        return self._event({"type": "response.failed", "response": response})

    def _event(self, data: Json) -> str:
        return named_event(data | {"sequence_number": next(self._numbers)})

    def _response(self) -> Json:
        """The response with the items that have ended so far."""
        output = [item.as_json() for item in self._output.items if item.status != "in_progress"]
        state = {"status": "in_progress", "output": output, "error": None, "incomplete_details": None}
        return self._header | state | self._settings

    def _finished(self, reply: Reply) -> Json:
        """The whole response, which is stored unless the client said not to."""
        response = self._response() | _ending(reply) | {"usage": _usage(reply.usage)}
        response |= remarks(reply) | self._notices_field([reply])
        if self.body.store and self.served.history:
            output = {item.id: json.dumps(item.as_json()) for item in self._output.items if item.status == "completed"}
            self.served.history.save(self._id, StoredResponse(json.dumps(response), self._input_texts, output))
        return response


def _echoed(body: ResponsesBody, given: Json) -> Json:
    """The settings that a response repeats, as the client spelled them."""
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "temperature": given.get("temperature"),
        "text": given.get("text"),
        "tool_choice": given.get("tool_choice") or "auto",
        "tools": [tool for tool in body.tools if tool.get("type") in ECHOED_TOOLS],
        "top_p": given.get("top_p"),
    }


def _failed(message: str, code: str | None = None) -> Json:
    return {"status": "failed", "error": {"code": code or "server_error", "message": message}}


def _ending(reply: Reply) -> Json:
    if reply.finish_reason == "invalid":
        return _failed(reply.schema_error or "The output fails its schema.")
    if reply.finish_reason == "length":
        return {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    return {"status": "completed"}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
