"""A model behind an OpenAI-compatible API. Its key goes into one header and nowhere else."""

import json
import os
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

import httpx

from qwenlet.chat.options import Options
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json
from qwenlet.core.network import RetryPolicy, http_client, send
from qwenlet.core.parallel import Cancelled, cancelled_by, in_parallel
from qwenlet.core.report import notice
from qwenlet.engine.sampling import Sampling
from qwenlet.hub.names import is_url, split_spec
from qwenlet.jobs.answering.completions import read_response, request_body, unsent_options, without_strict
from qwenlet.jobs.answering.local import LocalAnswerer, load_local
from qwenlet.jobs.answering.refusals import SENT_STATUS, complaint_in, correct_status
from qwenlet.jobs.tasks import GREEDY, Answer, AnswerCheck, Task, given_options
from qwenlet.runtime.settings import Settings

SETTINGS = ("model", "key", "parallel")
KEY_VARIABLE = "QWENLET_ENDPOINT_KEY"
MAX_PARALLEL = 256
SHORTEST_SECRET = 4
RETRIES = RetryPolicy(attempts=7)
UNKNOWN_FIELD = re.compile(r"unsupported|not support|unknown|unrecognized|not permitted|not allowed", re.IGNORECASE)
EFFORT_REFUSED = re.compile(r"reasoning[._ ]?effort|reasoning is mandatory", re.IGNORECASE)
STRICT_REFUSED = re.compile(r"\bstrict\b|invalid schema", re.IGNORECASE)
OTHER_NAMES = {"max_tokens": "max_completion_tokens"}  # as OpenAI's reasoning models have it
LOCAL_OPTIONS = ("think", "think_budget", "logprobs")  # a stronger model is left to reason as it likes


class EndpointError(Error):
    """No task can succeed at this endpoint."""


class _Refused(Exception):
    """One request failed."""


class _BadRequest(_Refused):
    """The endpoint objects to something in one request."""


class Endpoint:
    """Implements Answerer."""

    def __init__(self, url: str, model: str | None = None, key: str | None = None, parallel: str = "8") -> None:
        """`key` names the environment variable that holds the key."""
        address = _checked_address(url, parallel)
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.width = int(parallel)
        self.host = address.netloc.decode()
        self.label = f"{address.scheme}://{self.host}{path}"  # without a password or a query
        self.named_model = model
        self._base = address.copy_with(path=path)
        secret = _secret(key)
        secrets = (secret, address.password, *address.params.values())
        self._secrets = [text for text in secrets if len(text) >= SHORTEST_SECRET]
        headers = {"Content-Type": "application/json"}
        if secret:
            headers["Authorization"] = f"Bearer {secret}"
        timeout = httpx.Timeout(1800, connect=20)
        self._client = http_client(headers=headers, timeout=timeout, event_hooks={"response": [correct_status]})
        self._renamed: dict[str, str | None] = {}  # fields that this endpoint turned out to refuse
        self._reported: set[str] = set()
        self._takes_strict = True
        self._changed = threading.Condition()
        self._num_asking = 0
        self._stopped = threading.Event()
        self._why_stopped = ""

    @classmethod
    def of(cls, spec: str) -> "Endpoint":
        """Returns the endpoint for a URL that may be followed by settings."""
        url, settings = split_spec(spec, SETTINGS)
        return cls(url, **settings)

    def close(self) -> None:
        """Closes the connections."""
        self._client.close()

    @property
    def model(self) -> str:
        """The model that was named, or else the only one that the API lists."""
        if not self.named_model:
            self.named_model = self._only_model()
        return self.named_model

    def answer(self, task: Task) -> Answer:
        """Returns a task's answer, or one with its error.

        After an EndpointError nothing more is sent. It is raised once the answers on their way, which are paid for,
        have arrived.
        """
        with suppress(Cancelled), self._asking():
            if not self._stopped.is_set():
                return self._answer(task)
        with self._changed:
            self._changed.wait_for(lambda: not self._num_asking)
        raise EndpointError(self._why_stopped)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Counts a task as on its way. Its EndpointError stops the endpoint, and the others' waits to try again."""
        with self._changed:
            self._num_asking += 1
        try:
            with cancelled_by(self._stopped):
                yield
        except EndpointError as error:
            self._why_stopped = str(error)
            self._stopped.set()
        finally:
            with self._changed:
                self._num_asking -= 1
                self._changed.notify_all()

    def _answer(self, task: Task) -> Answer:
        notices: list[str] = []
        try:
            if task.request:
                route = task.request.route.removeprefix("/v1")
                body = task.request.body | {"stream": False}
            else:
                route = "/chat/completions"
                body = request_body(Task(task.messages, task.options.over(GREEDY)), notices)
                for name in unsent_options(task.options):
                    self._report_unsent(name, "its API has no such field")
            response = self._complete(route, body | {"model": self.model})
        except (_Refused, RequestError) as error:
            return Answer(error=str(error))
        except OSError as error:
            return Answer(error=f"Cannot read {error.filename}: {error.strerror}. Check the path.")
        try:
            return read_response(response, task, notices)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            return Answer(error=f"{self.label} did not answer with a chat completion. Check the URL.")

    def _only_model(self) -> str:
        try:
            names = [str(entry["id"]) for entry in self._call("GET", "/models")["data"]]
        except (_Refused, LookupError, TypeError):
            names = []
        if len(names) == 1:
            return names[0]
        listed = f" It has: {', '.join(names):.300}." if names else ""
        raise EndpointError(f"Say which model to use, as in {self.label},model=NAME.{listed}")

    def _complete(self, route: str, body: Json) -> Json:
        """Posts a body, and again without each optional field that the endpoint says it does not take."""
        while True:
            names = {name: self._renamed.get(name, name) for name in body}
            sent = {new: body[name] for name, new in names.items() if new}
            if not self._takes_strict:
                sent = without_strict(sent)
            try:
                return self._call("POST", route, sent)
            except _BadRequest as refusal:
                if name := _refused_field(sent, str(refusal)):
                    self._renamed[name] = OTHER_NAMES.get(name)
                    if name not in OTHER_NAMES:
                        self._report_unsent(name, "it refuses that field")
                elif STRICT_REFUSED.search(str(refusal)) and without_strict(sent) != sent:
                    self._takes_strict = False
                    self._report_unsent("strict", "it refuses to enforce this schema")
                else:
                    raise

    def _report_unsent(self, name: str, reason: str) -> None:
        with self._changed:
            if name not in self._reported:
                self._reported.add(name)
                notice("%s runs without %s, since %s.", self.label, name, reason)

    def _call(self, method: str, route: str, body: Json | None = None) -> Json:
        url = self._base.copy_with(path=self._base.path + route)
        request = self._client.build_request(method, url, content=json.dumps(body) if body else None)
        try:
            response = send(self._client, request, RETRIES)
        except httpx.HTTPError as error:
            problem = self._scrubbed(f"Cannot reach {self.label}: {error}")
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
                raise EndpointError(f"{problem}. Check the URL, and run the command again to go on.") from None
            raise _Refused(problem) from None
        if response.is_success:
            with suppress(ValueError, TypeError, RecursionError):
                return dict(response.json())
        complaint = " ".join(self._scrubbed(complaint_in(response)).split())
        problem = f"{self.label} answered {response.extensions[SENT_STATUS]}: {complaint:.300}"
        if response.status_code == 402:
            raise EndpointError(f"{problem} Add credit or raise the limit, and run the command again to go on.")
        if response.status_code in (401, 403):
            raise EndpointError(f"{problem} Put its key in {KEY_VARIABLE}, or name a variable with key=.")
        if response.status_code == 404 and body:
            raise EndpointError(f"{problem} Check the URL and the model's name.")
        raise _BadRequest(problem) if response.status_code in (400, 422) else _Refused(problem)

    def _scrubbed(self, complaint: str) -> str:
        """Hides the key in an error, which may quote it. An answer is never changed: the model does not see the key."""
        for secret in self._secrets:
            complaint = complaint.replace(secret, "***")
        return complaint


def _refused_field(sent: Json, complaint: str) -> str | None:
    """Returns the optional field that a complaint is about, if any."""
    if UNKNOWN_FIELD.search(complaint):
        for name in (*OTHER_NAMES, *Sampling.model_fields):
            if name in sent and re.search(rf"\b{name}\b", complaint):
                return name
    if "reasoning_effort" in sent and EFFORT_REFUSED.search(complaint):
        return "reasoning_effort"
    return None


def open_answerer(model: Settings | Endpoint) -> AbstractContextManager[LocalAnswerer | Endpoint]:
    """Loads a model, if it is local."""
    return nullcontext(model) if isinstance(model, Endpoint) else load_local(model)


def _checked_address(url: str, parallel: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        address = httpx.URL(url)
        if is_url(url) and address.host and 1 <= int(parallel) <= MAX_PARALLEL:
            return address
    raise RequestError("An endpoint looks like https://host/v1,model=NAME,parallel=8. Check it.")


def _secret(variable: str | None) -> str:
    if variable is not None and not os.environ.get(variable):
        raise RequestError("key= must name an environment variable that holds the key. Set it, and name it.")
    secret = os.environ.get(variable or KEY_VARIABLE, "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise RequestError("The endpoint's key has characters that no key has. Copy it again.")
    return secret


@dataclass(frozen=True)
class Escalation:
    """What makes an answer doubtful, and whom to ask then. Without an endpoint, answers are only checked."""

    check: AnswerCheck
    endpoint: Endpoint | None
    min_confidence: float | None

    def settled(self, answered: Iterator[tuple[Task, Answer]]) -> Iterator[tuple[Task, Answer]]:
        """Yields each task with its final answer. If the endpoint stops, all that were taken come before its error."""
        if not self.endpoint:
            yield from ((task, self.settle(task, answer)) for task, answer in answered)
            return
        stops: list[EndpointError] = []

        def until_stopped() -> Iterator[tuple[Task, Answer]]:
            while not stops and (pair := next(answered, None)):
                yield pair

        def settle(pair: tuple[Task, Answer]) -> Answer:
            try:
                return self.settle(*pair)
            except EndpointError as error:
                stops.append(error)
                return not_escalated(pair[1], str(error))

        for (task, _), answer in in_parallel(settle, until_stopped(), self.endpoint.width):
            yield task, answer
        if stops:
            raise stops[0]

    def settle(self, task: Task, local: Answer) -> Answer:
        """Returns the local answer, checked, or the endpoint's."""
        if local.error and local.finish_reason is None:  # a task that could not be asked at all is never sent away
            return local
        local = replace(local, error=local.error or self.check.why_not(local))
        if not (self.endpoint and self._is_doubtful(task, local)):
            return local
        second = self.endpoint.answer(_for_endpoint(task, local))
        if second.error:
            return not_escalated(local, second.error)
        return replace(second, error=self.check.why_not(second), confidence=local.confidence, local=local)

    def _is_doubtful(self, task: Task, local: Answer) -> bool:
        if local.error:
            return True
        if task.request and local.finish_reason == "length" and "response_format" in task.request.body:
            return True
        return local.confidence is not None and local.confidence < (self.min_confidence or 0)


def not_escalated(local: Answer, reason: str) -> Answer:
    """Returns the local answer as a failure, so that the next run tries again."""
    return replace(local, error=f"Escalating failed, so this is the local answer. {reason}", local=local)


def _for_endpoint(task: Task, local: Answer) -> Task:
    dropped = [*LOCAL_OPTIONS, "max_tokens"] if local.finish_reason == "length" else LOCAL_OPTIONS
    if task.request:
        body = {name: value for name, value in task.request.body.items() if name not in dropped}
        return replace(task, request=replace(task.request, body=body))
    options = {name: value for name, value in given_options(task.options).items() if name not in dropped}
    return replace(task, options=Options.of(options))
