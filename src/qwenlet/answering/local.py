"""Answers many tasks at once, with a model on this machine or at an endpoint."""

import math
import queue
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from qwenlet.answering.tasks import Answer, Task
from qwenlet.api import Model
from qwenlet.cache.prefix import common_length
from qwenlet.chat.generation import Sink
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Event, Reply
from qwenlet.checkpoint.adapter import open_adapter
from qwenlet.checkpoint.locate import locate, open_checkpoint
from qwenlet.core.errors import Error
from qwenlet.core.json import Json
from qwenlet.core.tensors import Ints
from qwenlet.engine.loop import Engine
from qwenlet.engine.request import Request
from qwenlet.engine.scheduler import WORTH_A_SNAPSHOT
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loading import Settings, assemble

MAX_TOKENS, MAX_TOKENS_THINKING = 2048, 16384  # a row that runs on must not hold a job up for hours
SPEED_ONLY = (
    "threads",
    "device",
    "speculate",
    "prefix_cache",
    "cache_memory",
    "cache_dir",
    "cache_dir_size",
    "max_streams",
)

MakeRequests = Callable[[Callable[[int], Sink]], list[Request]]


def replies_to(engine: Engine, make: MakeRequests) -> list[Reply]:
    """Waits without waking for each token, which among many threads would slow the engine's."""
    finished = queue.SimpleQueue[tuple[int, Reply | Exception]]()

    def sink_for(index: int) -> Sink:
        def sink(item: Event | Exception) -> None:
            if outcome := item if isinstance(item, Exception) else item.reply:
                finished.put((index, outcome))

        return sink

    engine.submit(*(requests := make(sink_for)))
    replies = []
    for _, outcome in sorted((finished.get() for _ in requests), key=lambda pair: pair[0]):
        if isinstance(outcome, Exception):
            raise outcome
        if outcome.finish_reason == "cancelled":
            raise Error("The model was closed.")
        replies.append(outcome)
    return replies


def identity(settings: Json) -> Json:
    """What decides a local model's answers. It downloads the model, but does not load it."""
    given = {name: value for name, value in settings.items() if name != "model"}
    checked = Settings(**given)
    weights = open_checkpoint(locate(settings["model"], checked.quant, checked.source)).content_sample()
    if checked.adapter:
        given["adapter"] = open_adapter(Path(checked.adapter)).fingerprint
    return {"model": weights} | {name: str(value) for name, value in given.items() if name not in SPEED_ONLY}


class Local:
    """Implements Answerer. Sampling is greedy and without penalties unless a task says otherwise."""

    def __init__(self, settings: Json, access: MediaAccess | None = None) -> None:
        chosen = Settings(**{name: value for name, value in settings.items() if name != "model"})
        self._name, self.service = Path(settings["model"]).name, assemble(settings["model"], chosen)
        self.service.attachments.access = access or MediaAccess(urls=False, fix="Name a file instead.")
        self._model, self.width = Model(self.service), chosen.max_streams + 4
        self._shared: Ints | None = None  # the start of every prompt so far
        self._sharing = threading.Lock()

    def close(self) -> None:
        self._model.close()

    def check(self, options: Json) -> None:
        """Raises what would make every task with these options fail, such as a schema that has no grammar."""
        self.service.chat("?", Options.of(options), lambda _: None)

    def answer(self, task: Task) -> Answer:
        try:
            if task.route:
                return self._respond(task.route, task.options, task.defaults)
            options = Options.of({"temperature": 0, "presence_penalty": 0} | task.options)
            most = MAX_TOKENS_THINKING if self.service.thinks(options) else MAX_TOKENS
            options = replace(options, max_tokens=options.max_tokens or most)
            return self._described(self._run(lambda sink_for: [self.service.chat(task.messages, options, sink_for(0))]))
        except Error as error:
            return Answer(error=str(error))
        except Exception as error:  # one odd row must not end a job of hours
            return Answer(error=f"qwenlet failed with {error!r:.300}. Please report that.")

    def _respond(self, route: str, body: Json, defaults: Json) -> Answer:
        from pydantic import ValidationError

        from qwenlet.protocols.errors import describe
        from qwenlet.protocols.exchange import Served
        from qwenlet.protocols.routes import GENERATING

        if route not in (routes := [name for name in GENERATING if name.startswith("/v1/")]):
            return Answer(error=f"Its url is {route!r:.60}. Use one of {', '.join(routes)}.")
        defaults = {"presence_penalty": 0, "max_tokens": MAX_TOKENS_THINKING} | defaults
        try:
            exchange = GENERATING[route](Served(self._name, self.service, defaults), body | {"stream": False})
            replies = self._run(exchange.requests)
        except ValidationError as error:
            return Answer(error=describe(route, error)[1]["error"]["message"])
        return replace(self._described(replies), response=exchange.whole(replies))

    def _run(self, make: MakeRequests) -> list[Reply]:
        def marked(sink_for: Callable[[int], Sink]) -> list[Request]:
            for request in (requests := make(sink_for)):
                request.marks, request.keep_reply = self._marks(request), False
            return requests

        return replies_to(self.service.engine, marked)

    def _marks(self, request: Request) -> list[int]:
        """No row is continued, so the only state worth keeping is the one after the instruction."""
        ids = np.array(request.prompt, np.int32)
        with self._sharing:
            before = self._shared
            self._shared = ids if before is None else before[: common_length(before, ids)]
            return [] if before is None or len(self._shared) < WORTH_A_SNAPSHOT else [len(self._shared)]

    def _described(self, replies: list[Reply]) -> Answer:
        reply, spelling = replies[0], self.service.tokenizer.token_bytes
        counts = {name: count for name, count in asdict(reply.usage).items() if name.endswith("_tokens")}
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
        # Punctuation and spacing can be spelled in many ways without any doubt about the answer.
        words = [c.logprob for c in reply.logprobs if any(map(str.isalnum, spelling(c.token).decode("latin-1")))]
        confidence = round(math.exp(min(words, default=0)), 4) if reply.logprobs else None
        return Answer(reply.content, reply.reasoning, calls, reply.finish_reason, **counts, confidence=confidence)
