"""Answers a chat completion, whole or as a stream."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, TokenChance, ToolCall, Usage
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.openai_chat.body import ChatBody
from qwenlet.protocols.openai_chat.request import translate
from qwenlet.protocols.openai_common.envelope import ChoicesExchange
from qwenlet.protocols.openai_common.tools import free_text
from qwenlet.protocols.wire import arguments_text, logprob_entries, remarks, server_sent


class ChatCompletion(ChoicesExchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        self.body = ChatBody.read(body)
        super().__init__(served, body)
        self._request = translate(served, self.body)
        self.notices += self._request.tools.notices()
        self._calls: list[list[ToolCall]] = [[] for _ in range(self.body.n)]  # those begun so far, for each choice
        self._started = time.perf_counter()

    @property
    def events(self) -> frozenset[str]:
        if self.stream and self.body.return_progress:
            return super().events | {"progress"}
        return super().events

    def prepare(self) -> list[PreparedRequest]:
        prepared = self.served.model.prepare_chat(self._request.messages, self._request.options)
        return [prepared.for_choice(index) for index in range(self.body.n)]

    def _whole(self, replies: Sequence[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            choice = {"index": index, "message": self._message(reply), "logprobs": self._logprobs(reply.logprobs)}
            choices.append(choice | self._ending(reply))
        return self._answer(choices, replies)

    def _message(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message |= _reasoning(reply.reasoning)
        if not reply.tool_calls:
            return message
        message["content"] = reply.content or None
        calls = [self._call(call) for call in reply.tool_calls]
        if self.body.uses_functions:
            return message | {"function_call": calls[0]["function"]}
        return message | {"tool_calls": calls}

    def _call(self, call: ToolCall) -> Json:
        if self._is_custom(call):
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": free_text(call)}}
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}

    def _ending(self, reply: Reply) -> Json:
        if reply.finish_reason == "tool_calls" and self.body.uses_functions:
            return {"finish_reason": "function_call"} | remarks(reply)
        return {"finish_reason": reply.finish_reason} | remarks(reply)

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterator[str]:
        self._started = time.perf_counter()
        for index in range(len(requests)):
            yield server_sent(self._chunk(index, {"role": "assistant", "content": ""}))

    def _chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.reply:
            yield from self._last_chunks(index, event.reply, event.logprobs)
        elif event.call:
            yield from self._call_chunks(index, event, event.call)
        elif event.kind == "reasoning":
            yield server_sent(self._chunk(index, _reasoning(event.text)))
        elif event.kind == "content":
            yield server_sent(self._chunk(index, {"content": event.text}, logprobs=self._logprobs(event.logprobs)))
        elif event.usage:
            yield server_sent(self._chunk(index, {}) | {"prompt_progress": self._progress(event.num_read, event.usage)})

    def _call_chunks(self, index: int, event: Event, call: ToolCall) -> Iterator[str]:
        """A function's arguments stream. A custom tool's input is sent with the last chunks, once it is known."""
        begins = event.kind == "tool_call"
        if begins:
            self._calls[index].append(call)
        function = {"name": call.name, "arguments": ""} if begins else {"arguments": event.text}
        entry: Json = {"index": len(self._calls[index]) - 1}
        if self.body.uses_functions:
            yield server_sent(self._chunk(index, {"function_call": function}))
        elif not self._is_custom(call):
            if begins:
                entry |= {"id": call.id, "type": "function"}
            yield server_sent(self._chunk(index, {"tool_calls": [entry | {"function": function}]}))
        elif begins:
            entry |= {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": ""}}
            yield server_sent(self._chunk(index, {"tool_calls": [entry]}))

    def _last_chunks(self, index: int, reply: Reply, unsent: Sequence[TokenChance]) -> Iterator[str]:
        for place, call in enumerate(self._calls[index]):
            if self._is_custom(call):
                entry = {"index": place, "custom": {"input": free_text(call)}}
                yield server_sent(self._chunk(index, {"tool_calls": [entry]}))
        ending = self._ending(reply)
        if unsent:
            ending["logprobs"] = self._logprobs(unsent)
        yield server_sent(self._chunk(index, {}, **ending) | self._notices_field([reply]))

    def _chunk(self, index: int, delta: Json, **more: Any) -> Json:
        return self._envelope([{"index": index, "delta": delta, "finish_reason": None} | more])

    def _progress(self, num_prefilled: int, usage: Usage) -> Json:
        """How far the prefill is, under llama.cpp's names."""
        return {
            "total": usage.prompt_tokens,
            "cache": usage.cached_tokens,
            "processed": num_prefilled,
            "time_ms": round(1000 * (time.perf_counter() - self._started)),
        }

    def _is_custom(self, call: ToolCall) -> bool:
        return self._request.tools.called(call.name).kind == "custom" and not self.body.uses_functions

    def _logprobs(self, chances: Sequence[TokenChance]) -> Json | None:
        if self._request.options.logprobs is None:
            return None
        return {"content": logprob_entries(self.served.model.tokenizer, chances), "refusal": None}


def _reasoning(text: str) -> Json:
    """Clients look for the reasoning under either name."""
    return {"reasoning_content": text, "reasoning": text}
