"""What an API's adapter provides. Adapters only translate: they know nothing of sockets or of the engine's thread."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply
from qwenlet.core.json import Json
from qwenlet.protocols.bodies import ExchangeBody
from qwenlet.protocols.errors import SchemaFailure
from qwenlet.protocols.history import ResponseStore
from qwenlet.protocols.tools import Toolset
from qwenlet.protocols.wire import notices_field, server_sent
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.submission import NO_EVENTS, OUTPUT_EVENTS


@dataclass(frozen=True)
class ServedModel:
    """A loaded model under the name that clients know it by."""

    name: str
    model: LoadedModel
    defaults: Options  # for requests that leave them out
    history: ResponseStore | None = None  # the server's; a batch job has none

    def options(self, **given: Any) -> Options:
        """Validates a request's options, and fills in the server's defaults. None counts as not given."""
        return Options.of(given).over(self.defaults)


@dataclass(frozen=True)
class TranslatedChat:
    """What the body of any API's chat asks of the model."""

    messages: list[Json]
    options: Options
    tools: Toolset
    notices: list[str]  # of the tools and the input that were left out


class Exchange:
    """One HTTP request that generates.

    The constructor validates the body, and `prepare` does the work before the engine. Both can be slow, and raise
    RequestError. The answer is then either `whole`, or `opening`, `chunks` for each event and `closing`. A reply that
    was cancelled is no answer, and must not be passed to them.
    """

    media_type: ClassVar[str] = "text/event-stream"
    body_type: ClassVar[type[ExchangeBody]]

    def __init__(self, served: ServedModel, body: Json) -> None:
        self.served = served
        self.body = self.body_type.read(body)
        self.stream = self.body.stream
        self.model_name = self.body.model or served.name
        self.notices = self.body.notices()  # what the request asked for in vain

    @property
    def events(self) -> frozenset[str]:
        """The kinds of event that `chunks` wants, besides `done`."""
        return OUTPUT_EVENTS if self.stream else NO_EVENTS

    def prepare(self) -> list[PreparedRequest]:
        """The requests for the engine, one for each reply."""
        raise NotImplementedError

    def whole(self, replies: Sequence[Reply]) -> Json:
        """The answer to a request that is not streamed."""
        raise NotImplementedError

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterable[str]:
        """What a stream begins with."""
        return ()

    def chunks(self, index: int, event: Event) -> Iterable[str]:
        """What a stream says for an event of the request with this index."""
        raise NotImplementedError

    def closing(self, replies: Sequence[Reply]) -> Iterable[str]:
        """What a stream ends with."""
        return ()

    def keep_alive(self) -> str:
        """What a stream says when it has been silent for a while."""
        return ": keep-alive\n\n"

    def broken(self, error: Json) -> str:
        """An error in the API's own shape, after the stream has begun."""
        return server_sent(error)

    def _notices_field(self, replies: Sequence[Reply]) -> Json:
        """The `notices` of an answer: what was left out of the request or of its documents."""
        return notices_field(*self.notices, *(notice for reply in replies for notice in reply.notices))


class SchemaFailuresAsErrors(Exchange):
    """Stands before an exchange whose API's clients take every ending for an answer, and raises SchemaFailure."""

    def whole(self, replies: Sequence[Reply]) -> Json:
        answer = super().whole(replies)
        reasons = [reply.schema_error for reply in replies if reply.schema_error]
        if not reasons:
            return answer
        is_job = self.served.history is None
        if is_job and replies[0].schema_error:  # a job fails that line itself, and may send it to another model
            return answer
        raise SchemaFailure(reasons[0], answer)

    def chunks(self, index: int, event: Event) -> Iterable[str]:
        if event.reply and event.reply.schema_error:
            raise SchemaFailure(event.reply.schema_error)
        return super().chunks(index, event)
