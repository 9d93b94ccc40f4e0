"""A model behind an OpenAI-compatible API. Its key goes into one header and nowhere else."""

import base64
import json
import mimetypes
import os
import random
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from qwenlet.answering.specs import is_url, split_spec
from qwenlet.answering.tasks import Answer, Task
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json
from qwenlet.media.text import read_text

SETTINGS = ("model", "key", "parallel")
KEY_VARIABLE = "QWENLET_ENDPOINT_KEY"
ATTEMPTS, FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 7, 0.5, 60
MAX_FILE_BYTES = 64 << 20
PASSED_ON = ("max_tokens", "temperature", "top_p", "seed", "stop", "tools", "tool_choice")


class EndpointError(Error):
    """No task can succeed at this endpoint."""


class _Refused(Exception):
    """One request failed."""


def _inline(part: Json) -> Json:
    """A part that names a file here, as one that carries it."""
    if not isinstance(name := part.get(kind := str(part.get("type"))), str) or kind not in ("image", "video", "file"):
        return part
    media_type = mimetypes.guess_type(name)[0] or ""
    with Path(name).open("rb") as file:
        if kind == "file" and media_type != "application/pdf":
            return {"type": "text", "text": f"\n\n{read_text(file, name)}\n\n"}
        if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise RequestError(f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB, too much to send. Shrink it.")
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    if kind == "file":
        return {"type": "file", "file": {"filename": Path(name).name, "file_data": url}}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


class Endpoint:
    """Implements Answerer."""

    def __init__(self, url: str, model: str | None = None, key: str | None = None, parallel: str = "8") -> None:
        """`key` names the environment variable that holds the key."""
        try:
            address = httpx.URL(url)
            if not (is_url(url) and address.host and parallel.isdigit() and 1 <= int(parallel) <= 256):
                raise ValueError
        except (httpx.InvalidURL, ValueError):
            raise RequestError("An endpoint looks like https://host/v1,model=NAME,parallel=8. Check it.") from None
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._base, self.width, self._model = address.copy_with(path=path), int(parallel), model
        self.label = f"{address.scheme}://{address.netloc.decode()}{path}"  # without a password or a query
        if key is not None and not os.environ.get(key):
            raise RequestError("key= must name an environment variable that holds the key. Set it, and name it.")
        secret = os.environ.get(key or KEY_VARIABLE, "").strip()
        if not (secret.isascii() and secret.isprintable()):
            raise RequestError("The endpoint's key has characters that no key has. Copy it again.")
        self._secrets = [s for s in (secret, address.password, *address.params.values()) if len(s) > 3]
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        self._client = httpx.Client(headers=headers, timeout=httpx.Timeout(1800, connect=20))
        self._renamed: dict[str, str | None] = {}  # fields that this endpoint turned out to refuse

    @classmethod
    def of(cls, spec: str) -> "Endpoint":
        url, settings = split_spec(spec, SETTINGS)
        return cls(url, **settings)

    def close(self) -> None:
        self._client.close()

    @property
    def model(self) -> str:
        if not self._model:
            try:
                names = [str(entry["id"]) for entry in self._call("GET", "/models")["data"]]
            except (_Refused, LookupError, TypeError):
                names = []
            if len(names) != 1:
                listed = f" It has: {', '.join(names):.300}." if names else ""
                raise EndpointError(f"Say which model to use, as in {self.label},model=NAME.{listed}")
            self._model = names[0]
        return self._model

    def answer(self, task: Task) -> Answer:
        try:
            body = task.options | {"stream": False} if task.route else self._body(task)
            response = self._complete((task.route or "/v1/chat/completions")[3:], body | {"model": self.model})
            return _read(response, task.route is not None)
        except (_Refused, RequestError) as error:
            return Answer(error=str(error))
        except OSError as error:
            return Answer(error=f"Cannot read {error.filename}: {error.strerror}. Check the path.")
        except (LookupError, TypeError, ValueError, AttributeError):
            return Answer(error=f"{self.label} did not answer with a chat completion. Check the URL.")

    def _body(self, task: Task) -> Json:
        options = task.options
        messages = [
            message | {"content": list(map(_inline, content))} if isinstance(content, list) else message
            for message in task.messages
            for content in [message.get("content")]
        ]
        body = {"messages": messages} | {name: options[name] for name in PASSED_ON if options.get(name) is not None}
        if options.get("schema") is not None:
            wanted = {"name": "answer", "schema": options["schema"]}
            body["response_format"] = {"type": "json_schema", "json_schema": wanted}
        if options.get("think") is not None:
            body["reasoning_effort"] = "medium" if options["think"] else "none"
        return body

    def _complete(self, route: str, body: Json) -> Json:
        """Reasoning models refuse some usual fields, and name them when they do."""
        while True:
            renamed = dict(self._renamed)
            sent = {new: value for name, value in body.items() if (new := renamed.get(name, name))}
            try:
                return self._call("POST", route, sent)
            except _Refused as refusal:
                swaps = {"max_tokens": "max_completion_tokens", "temperature": None}
                named = [name for name in swaps if name in sent and name in str(refusal)]
                if not (named and "unsupported" in str(refusal).lower()):
                    raise
                self._renamed[named[0]] = swaps[named[0]]

    def _call(self, method: str, route: str, body: Json | None = None) -> Json:
        url, content = self._base.copy_with(path=self._base.path + route), json.dumps(body) if body else None
        for attempt in range(ATTEMPTS):
            wait, status = FIRST_WAIT_SECONDS * 2**attempt * random.uniform(1, 1.5), 0
            try:
                response = self._client.request(
                    method, url, content=content, headers={"Content-Type": "application/json"}
                )
            except httpx.HTTPError as error:
                problem = self._scrubbed(f"Cannot reach {self.label}: {error}")
                if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and attempt == 2:
                    raise EndpointError(f"{problem}. Check the URL, and run the command again to go on.") from None
            else:
                status, text = response.status_code, self._scrubbed(response.text)
                with suppress(ValueError, TypeError):
                    if response.is_success:
                        return dict(json.loads(text))
                with suppress(ValueError, TypeError, LookupError):
                    text = str(json.loads(text)["error"]["message"])
                problem = f"{self.label} answered {status}: {' '.join(text.split()):.300}"
                with suppress(ValueError):
                    wait = max(0.05, float(response.headers.get("Retry-After", "")))
            if status in (401, 403):
                raise EndpointError(f"{problem} Put its key in {KEY_VARIABLE}, or name a variable with key=.")
            if status == 404 and body:
                raise EndpointError(f"{problem} Check the URL and the model's name.")
            if (status and status not in (408, 429) and status < 500) or attempt == ATTEMPTS - 1:
                break
            time.sleep(min(wait, LONGEST_WAIT_SECONDS))
        raise _Refused(problem)

    def _scrubbed(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def _read(response: Json, keep: bool) -> Answer:
    usage = response.get("usage") or {}
    if keep and "choices" not in response:
        return Answer(response=response)
    choice = response["choices"][0]
    message, calls = choice.get("message") or {"content": choice["text"]}, []
    for call in message.get("tool_calls") or []:
        arguments: Any = call["function"]["arguments"]
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        calls.append({"name": call["function"]["name"], "arguments": arguments})
    return Answer(
        str(message.get("content") or message.get("refusal") or ""),
        str(message.get("reasoning_content") or message.get("reasoning") or ""),
        calls,
        choice.get("finish_reason"),
        int(usage.get("prompt_tokens") or 0),
        int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        int(usage.get("completion_tokens") or 0),
        int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
        response=response if keep else None,
    )
