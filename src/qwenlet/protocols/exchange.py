"""What an API adapter provides. Adapters only translate: they know nothing of sockets or of the engine's thread."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.engine.sampling import Sampling
from qwenlet.protocols.history import History
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.submission import NO_EVENTS, OUTPUT_EVENTS

EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768, "max": 32768}


@dataclass(frozen=True)
class Served:
    """A loaded model under the name that clients know it by."""

    name: str
    model: LoadedModel
    defaults: Options  # for requests that leave them out
    history: History = field(default_factory=History)

    def options(self, **given: Any) -> Options:
        """Validates a request's options, and fills in the server's defaults. None counts as not given."""
        return Options.of(given).over(self.defaults)


class Body(BaseModel):
    """Unknown fields are ignored and null means absent, as clients expect."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class SamplingFields(Body, Sampling):
    """The fields that have the same names and meanings in every API: those of `Sampling`, and these."""

    model_config = ConfigDict(extra="ignore", frozen=False)

    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    image_tokens: int | None = None
    video_tokens: int | None = None
    video_fps: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_dialects(cls, data: Any) -> Any:
        """Takes llama.cpp's and vLLM's spellings."""
        if not isinstance(data, dict):
            return data
        data = data | {"repetition_penalty": data.get("repetition_penalty") or data.get("repeat_penalty") or None}
        if isinstance(data.get("top_k"), int | float):
            data["top_k"] = max(data["top_k"], 0)  # -1 means all
        if data.get("seed") == -1:  # a random one
            data["seed"] = None
        return {name: value for name, value in data.items() if value is not None}

    def sampling(self) -> Json:
        """These fields as options."""
        own = SamplingFields.model_fields.keys() - Sampling.model_fields.keys()
        return self.given_sampling() | {name: getattr(self, name) for name in own}


def thinking_for(effort: str | bool | None) -> Json:
    if isinstance(effort, bool) or effort is None:
        return {"think": effort}
    if effort != "none" and effort not in EFFORT_BUDGETS:
        raise RequestError(f"The reasoning effort must be none or one of {', '.join(EFFORT_BUDGETS)}.")
    return {"think": effort != "none", "think_budget": EFFORT_BUDGETS.get(effort)}


def inline(kind: str, base64: str) -> Json:
    """A message part. The kind of file is found from its bytes."""
    return {"type": kind, kind: base64 if base64.startswith("data:") else f"data:;base64,{base64}"}


def extras(reply: Reply) -> Json:
    """Fields of our own, which every API's reply carries when they apply."""
    return {"thinking_cut": reply.thinking_cut} if reply.thinking_cut else {}


def server_sent(data: Json, named: bool = False) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"


class Exchange:
    """One HTTP request that generates. Making it checks the body and raises RequestError or ValidationError."""

    media_type: ClassVar[str] = "text/event-stream"
    stream: bool

    def __init__(self, served: Served, body: Json) -> None:
        self.served = served

    @property
    def events(self) -> frozenset[str]:
        """The kinds of event that `chunks` wants, besides `done`."""
        return OUTPUT_EVENTS if self.stream else NO_EVENTS

    def prepare(self) -> list[PreparedRequest]:
        raise NotImplementedError

    def whole(self, replies: Sequence[Reply]) -> Json:
        raise NotImplementedError

    def opening(self, requests: Sequence[PreparedRequest]) -> Iterable[str]:
        return ()

    def chunks(self, index: int, event: Event) -> Iterable[str]:
        raise NotImplementedError

    def closing(self, replies: Sequence[Reply]) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def broken(self, error: Json) -> str:
        """An error in the API's own shape, after the stream has begun."""
        return server_sent(error)
