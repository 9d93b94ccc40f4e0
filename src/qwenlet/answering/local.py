"""Answers many tasks at once, with a model on this machine or at an endpoint."""

import math
import threading
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from qwenlet.answering.tasks import Answer, Task
from qwenlet.cache.prefix import common_length
from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Reply
from qwenlet.checkpoint.adapter import open_adapter
from qwenlet.checkpoint.locate import locate, open_checkpoint
from qwenlet.core.errors import Error
from qwenlet.core.json import Json
from qwenlet.core.tensors import Ints
from qwenlet.engine.scheduler import WORTH_A_SNAPSHOT
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings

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


def identity(settings: Json) -> Json:
    """What decides a local model's answers. It downloads the model, but does not load it."""
    given = {name: value for name, value in settings.items() if name != "model"}
    checked = Settings.of(settings)
    weights = open_checkpoint(locate(settings["model"], checked.quant, checked.source)).content_sample()
    if checked.adapter:
        given["adapter"] = open_adapter(checked.adapter).fingerprint
    return {"model": weights} | {name: str(value) for name, value in given.items() if name not in SPEED_ONLY}


class Local:
    """Implements Answerer. Sampling is greedy and without penalties unless a task says otherwise."""

    def __init__(self, settings: Json, access: MediaAccess | None = None) -> None:
        chosen = Settings.of(settings)
        self.model = LoadedModel(chosen, access or MediaAccess(any_path=True, fix="Name a file instead."))
        self.width = chosen.max_streams + 4
        self._name = Path(chosen.model).name
        self._shared: Ints | None = None  # the start of every prompt so far
        self._sharing = threading.Lock()

    def close(self) -> None:
        self.model.close()

    def check(self, options: Json) -> None:
        """Raises what would make every task with these options fail, such as a schema that has no grammar."""
        self.model.prepare_chat("?", Options.of(options))

    def answer(self, task: Task) -> Answer:
        try:
            if task.route:
                return self._respond(task.route, task.options, task.defaults)
            options = Options.of({"temperature": 0, "presence_penalty": 0} | task.options)
            most = MAX_TOKENS_THINKING if self.model.thinks(options) else MAX_TOKENS
            options = options.over(Options(max_tokens=most))
            return self._described(self._run([self.model.prepare_chat(task.messages, options)]))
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
            exchange = GENERATING[route](Served(self._name, self.model, Options.of(defaults)), body | {"stream": False})
            replies = self._run(exchange.prepare())
        except ValidationError as error:
            return Answer(error=describe(route, error)[1]["error"]["message"])
        return replace(self._described(replies), response=exchange.whole(replies))

    def _run(self, requests: Sequence[PreparedRequest]) -> list[Reply]:
        marked = [
            replace(request, prompt=replace(request.prompt, marks=self._marks(request)), keep_reply=False, tool_loop=())
            for request in requests
        ]
        return self.model.generate(marked)

    def _marks(self, request: PreparedRequest) -> list[int]:
        """No row is continued, so the only state worth keeping is the one after the instruction."""
        ids = np.array(request.prompt.ids, np.int32)
        with self._sharing:
            before = self._shared
            self._shared = ids if before is None else before[: common_length(before, ids)]
            return [] if before is None or len(self._shared) < WORTH_A_SNAPSHOT else [len(self._shared)]

    def _described(self, replies: list[Reply]) -> Answer:
        reply, spelling = replies[0], self.model.tokenizer.token_bytes
        counts = {name: count for name, count in asdict(reply.usage).items() if name.endswith("_tokens")}
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
        # Punctuation and spacing can be spelled in many ways without any doubt about the answer.
        words = [c.logprob for c in reply.logprobs if any(map(str.isalnum, spelling(c.token).decode("latin-1")))]
        confidence = round(math.exp(min(words, default=0)), 4) if reply.logprobs else None
        return Answer(reply.content, reply.reasoning, calls, reply.finish_reason, **counts, confidence=confidence)
