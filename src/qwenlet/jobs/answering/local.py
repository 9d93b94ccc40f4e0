"""Answers many tasks at once with a model on this machine."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pydantic import ValidationError

from qwenlet.chat.messages import Messages
from qwenlet.chat.options import Options
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.core.validation import explain
from qwenlet.jobs.prompts.chats import with_system
from qwenlet.jobs.tasks import Answer, ApiRequest
from qwenlet.runtime.loaded import LoadedModel

if TYPE_CHECKING:
    from qwenlet.protocols.exchange import Exchange

import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from qwenlet.cache.prefix import common_length
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Reply
from qwenlet.core.errors import ClosedError, Error
from qwenlet.core.tensors import Ints
from qwenlet.engine.reuse import WORTH_A_SNAPSHOT
from qwenlet.jobs.tasks import Task
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.settings import Settings
from qwenlet.runtime.submission import Submission

MAX_TOKENS = 2048  # a row that runs on must not hold a job up for hours
MAX_TOKENS_THINKING = 16384
TASK_SAMPLING = Options(temperature=0, presence_penalty=0)
SPARE_TASKS = 4  # that are being prepared while every stream is busy
OWN_FILES = MediaAccess(any_path=True, fix="Name a file instead.")
MAX_LABELS = 1000
END_OF_TURN = "<|im_end|>"


class SharedPrefix:
    """Follows the tokens that every prompt so far begins with."""

    def __init__(self) -> None:
        self._ids: Ints | None = None
        self._lock = threading.Lock()

    def add(self, prompt_ids: Sequence[int]) -> int:
        """Returns how many tokens this prompt shares with all before it."""
        ids = np.array(prompt_ids, np.int32)
        with self._lock:
            if self._ids is None:
                self._ids = ids
                return 0
            self._ids = self._ids[: common_length(self._ids, ids)]
            return len(self._ids)


class LocalAnswerer:
    """Implements Answerer. Sampling is greedy and without penalties unless a task says otherwise."""

    def __init__(self, model: LoadedModel, name: str = "", max_streams: int = 16) -> None:
        """`name` is what the responses to an OpenAI Batch file call the model."""
        self.model = model
        self.width = max_streams + SPARE_TASKS
        self._name = name
        self._shared = SharedPrefix()
        self._running: set[Submission] = set()
        self._closed = False

    def close(self) -> None:
        """Cancels the tasks in progress. The model stays open."""
        self._closed = True
        for submission in list(self._running):
            submission.cancel()

    def check(self, options: Options) -> None:
        """Raises what would make every task with these options fail, such as a schema that has no grammar."""
        self.model.prepare_chat("?", options)

    def answer(self, task: Task) -> Answer:
        """Returns a task's answer, or one with its error."""
        try:
            if task.request:
                return self._respond(task.request, task.options)
            if task.options.choices is not None:
                return score_labels(self.model, task.prompt, task.options.choices, task.options)
            return self.described(self.reply(task))
        except Error as error:
            return Answer(error=str(error))
        except Exception as error:  # one odd row must not end a job of hours
            return Answer(error=f"qwenlet failed with {error!r:.300}. Please report that.")

    def reply(self, task: Task) -> Reply:
        """Returns the reply to a task's messages, or raises its error."""
        most = MAX_TOKENS_THINKING if self.model.thinks(task.options) else MAX_TOKENS
        options = task.options.over(self.model.defaults).over(TASK_SAMPLING).over(Options(max_tokens=most))
        return self._generate([self.model.prepare_chat(instructed(self.model, task.prompt), options)])[0]

    def described(self, reply: Reply) -> Answer:
        """Returns a reply as an answer."""
        return Answer(
            content=reply.content,
            reasoning=reply.reasoning,
            tool_calls=[{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls],
            finish_reason=reply.finish_reason,
            prompt_tokens=reply.usage.prompt_tokens,
            cached_tokens=reply.usage.cached_tokens,
            completion_tokens=reply.usage.completion_tokens,
            reasoning_tokens=reply.usage.reasoning_tokens,
            confidence=self._confidence(reply),
            notices=list(reply.notices),
            answer_cut=reply.answer_cut,
        )

    def _respond(self, request: ApiRequest, defaults: Options) -> Answer:
        defaults = defaults.over(self.model.defaults).over(Options(presence_penalty=0, max_tokens=MAX_TOKENS_THINKING))
        with exchange_for(request, self._name, self.model, defaults) as exchange:
            replies = self._generate(exchange.prepare())
            answer = replace(self.described(replies[0]), response=exchange.whole(replies))
            return replace(answer, error=replies[0].schema_error)

    def _generate(self, requests: Sequence[PreparedRequest]) -> list[Reply]:
        with self.model.submit(list(map(self._one_off, requests))) as submission:
            self._running.add(submission)
            try:
                if self._closed:
                    submission.cancel()
                replies = submission.replies()
            finally:
                self._running.discard(submission)
        if any(reply.finish_reason == "cancelled" for reply in replies):
            raise ClosedError
        return replies

    def _one_off(self, request: PreparedRequest) -> PreparedRequest:
        """No row is continued, so the only state worth keeping is the one after the instruction."""
        num_shared = self._shared.add(request.prompt.ids)
        marks = [num_shared] if num_shared >= WORTH_A_SNAPSHOT else []
        return replace(request, prompt=replace(request.prompt, marks=marks), keep_reply=False, tool_loop=())

    def _confidence(self, reply: Reply) -> float | None:
        """Returns the probability of the least likely token with a letter or a digit.

        Punctuation and spacing can be spelled in many ways without any doubt about the answer.
        """
        if not reply.logprobs:
            return None
        lowest = 0.0
        for chance in reply.logprobs:
            spelling = self.model.tokenizer.token_bytes(chance.token).decode("latin-1")
            if any(map(str.isalnum, spelling)):
                lowest = min(lowest, chance.logprob)
        return round(math.exp(lowest), 4)


@contextmanager
def load_local(settings: Settings, access: MediaAccess = OWN_FILES) -> Iterator[LocalAnswerer]:
    """Loads a model to answer tasks, and closes it afterwards."""
    with (
        LoadedModel(settings, access) as model,
        closing(LocalAnswerer(model, Path(settings.model).name, settings.max_streams)) as local,
    ):
        yield local


@contextmanager
def exchange_for(request: ApiRequest, name: str, model: LoadedModel, defaults: Options) -> Iterator["Exchange"]:
    """Yields the exchange of a request's route. A body that the route refuses raises RequestError."""
    from qwenlet.protocols.exchange import ServedModel
    from qwenlet.protocols.limits import parse_body
    from qwenlet.protocols.routes import GENERATING

    routes = [route for route in GENERATING if route.startswith("/v1/")]
    if request.route not in routes:
        raise RequestError(f"Its url is {request.route!r:.60}. Use one of {', '.join(routes)}.")
    try:
        body = parse_body(bytearray(json.dumps(request.body), "utf-8"))
        yield GENERATING[request.route](ServedModel(name, model, defaults), body | {"stream": False})
    except ValidationError as error:
        raise RequestError(explain(error)) from None


def checked_labels(given: Iterable[str]) -> list[str]:
    """Returns labels as a list, and raises unless they are two or more different texts."""
    labels = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(label, str) and label.strip() for label in labels) or not 2 <= len(labels) <= MAX_LABELS:
        raise RequestError(f"The choices must be a list of 2 to {MAX_LABELS:,} labels, each a text that is not empty.")
    if len(set(labels)) < len(labels):
        raise RequestError("A label comes twice among the choices. Give each once.")
    return list(map(str, labels))


def instructed(model: LoadedModel, messages: Messages) -> Messages:
    """Puts a preset's system text ahead of a task's own, which would otherwise replace it."""
    if isinstance(messages, str):
        return messages
    return with_system(list(map(dict, messages)), model.preset.system, "")


def score_labels(model: LoadedModel, messages: Messages, labels: Sequence[str], options: Options) -> Answer:
    """Returns the likeliest label, with the probabilities of all, which add up to 1.

    A label is scored with the token that ends the turn, so one that begins another is not favoured.
    """
    if options.think:
        raise RequestError("Choices are scored without reasoning. Leave out --think, or use a schema with an enum.")
    prompt = model.prompt(instructed(model, messages), options.model_copy(update={"think": False}))
    tokenizer = model.tokenizer
    start = "\n\n" if prompt.raw else ""
    end = END_OF_TURN if END_OF_TURN in tokenizer.added and not prompt.raw else tokenizer.eos
    continuations = [tokenizer.encode(start + tokenizer.quote(valid_text(label)) + end) for label in labels]
    logprobs = model.score_continuations(prompt, continuations)
    highest = max(logprobs)
    weights = [math.exp(logprob - highest) for logprob in logprobs]
    total = sum(weights)
    best = logprobs.index(highest)
    return Answer(
        labels[best],
        finish_reason="stop",
        prompt_tokens=len(prompt.ids),
        completion_tokens=len(continuations[best]),
        confidence=round(1 / total, 4),
        probabilities={label: weight / total for label, weight in zip(labels, weights)},
    )
