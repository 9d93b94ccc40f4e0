"""Answers Ollama's /api/chat and /api/generate, whole or as a stream of lines."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.fill import ending_with_the_middle, fill_prompt
from qwenlet.protocols.ollama.body import ChatBody, GenerateBody, OllamaBody
from qwenlet.protocols.ollama.context import Turn, has_context, write_context
from qwenlet.protocols.ollama.request import chat_message, generate_messages, generate_turns, options_of
from qwenlet.protocols.wire import json_line, logprob_entries, remarks


class OllamaExchange(Exchange):
    """What the two routes share. A subclass sets `body` before it calls this constructor.

    A request with nothing to answer prepares nothing: it asks only that the model be loaded.
    """

    media_type = "application/x-ndjson"
    body: OllamaBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        self.stream = self.body.stream
        self.notices += self.body.notices()
        self._unsent: Sequence[TokenChance] = ()  # logprobs for the last line

    def _whole(self, replies: Sequence[Reply]) -> Json:
        return self._object(replies[0] if replies else Reply()) | self._ending(replies)

    def _chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.kind == "reasoning":
            yield json_line(self._object(Reply(reasoning=event.text)))
        elif event.kind == "content":
            yield json_line(self._object(Reply(event.text, logprobs=event.logprobs)))
        elif event.reply:
            self._unsent = event.logprobs
            if event.reply.tool_calls:  # this API sends calls whole
                yield json_line(self._object(Reply(tool_calls=event.reply.tool_calls)))

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        yield json_line(self._object(Reply(logprobs=list(self._unsent))) | self._ending(replies))

    def keep_alive(self) -> str:
        return json_line(self._object(Reply()))

    def broken(self, error: Json) -> str:
        return json_line(error)

    def _object(self, piece: Reply) -> Json:
        """A reply or a piece of one."""
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        fields: Json = {"model": self.body.model or self.served.name, "created_at": now, "done": False}
        if piece.logprobs:
            fields["logprobs"] = logprob_entries(self.served.model.tokenizer, piece.logprobs)
        return fields | self._text(piece)

    def _text(self, piece: Reply) -> Json:
        """The fields that hold what the model wrote."""
        raise NotImplementedError

    def _ending(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            return {"done": True, "done_reason": "load"}
        reply = replies[0]
        prefill_nanoseconds = int(reply.usage.prompt_seconds * 1e9)
        decode_nanoseconds = int(reply.usage.completion_seconds * 1e9)
        ending = {
            "done": True,
            "done_reason": "stop" if reply.finish_reason == "tool_calls" else reply.finish_reason,
            "total_duration": prefill_nanoseconds + decode_nanoseconds,
            "load_duration": 0,
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": prefill_nanoseconds,
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": max(decode_nanoseconds, 1),  # clients divide by it
        }
        return ending | remarks(reply) | self._notices_field(replies)


class Chat(OllamaExchange):
    body: ChatBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        self.body = ChatBody.read(body)
        super().__init__(served, body)

    def prepare(self) -> list[PreparedRequest]:
        if not self.body.messages:
            return []
        messages = [chat_message(message) for message in self.body.messages]
        return [self.served.model.prepare_chat(messages, options_of(self.served, self.body, self.body.tools))]

    def _text(self, piece: Reply) -> Json:
        message: Json = {"role": "assistant", "content": piece.content}
        if piece.reasoning:
            message["thinking"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
                for index, call in enumerate(piece.tool_calls)
            ]
        return {"message": message}


class Generate(OllamaExchange):
    body: GenerateBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        self.body = GenerateBody.read(body)
        super().__init__(served, body)
        self._context: list[int] | None = None  # without the reply

    def prepare(self) -> list[PreparedRequest]:
        body = self.body
        if body.template and not body.is_raw:
            raise RequestError("template is not supported. Apply it in the client, and send the result with raw.")
        if not (body.prompt or body.images or body.suffix):
            return []
        if body.is_raw or body.suffix:
            return [self._prepare_completion()]
        model = self.served.model
        turns = generate_turns(model, body)
        prepared = model.prepare_chat(generate_messages(turns, body.images), options_of(self.served, body))
        if has_context(model):
            self._context = write_context(model, turns)
        return [prepared]

    def _prepare_completion(self) -> PreparedRequest:
        body = self.body
        model = self.served.model
        if body.images:
            raise RequestError("Images need the chat format. Leave out raw and suffix.")
        if body.system or body.context:
            self.notices.append("system and context need the chat format, so they were not used with raw or suffix.")
        options = options_of(self.served, body)
        if body.suffix:
            prompt = fill_prompt(model, body.prompt, body.suffix)
            return ending_with_the_middle(model, model.prepare_completion(prompt, options))
        return model.prepare_completion(Prompt(model.encode(body.prompt), raw=True), options)

    def _text(self, piece: Reply) -> Json:
        if piece.reasoning:
            return {"response": piece.content, "thinking": piece.reasoning}
        return {"response": piece.content}

    def _ending(self, replies: Sequence[Reply]) -> Json:
        ending = super()._ending(replies)
        if self._context is not None:
            answer = write_context(self.served.model, [Turn("assistant", replies[0].content)])
            ending["context"] = self._context + answer
        return ending
