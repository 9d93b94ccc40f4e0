"""What an API adapter provides. Adapters only translate: they know nothing of sockets or of the engine's thread."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from qwenlet.chat.generation import Sink
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Event, Reply
from qwenlet.chat.service import ChatService
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.engine.request import Request
from qwenlet.protocols.history import History

EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768, "max": 32768}


@dataclass(frozen=True)
class Served:
    name: str
    service: ChatService
    defaults: Json  # options for requests that leave them out
    history: History = field(default_factory=History)

    def options(self, **given: Any) -> Options:
        return Options.of(self.defaults | {name: value for name, value in given.items() if value is not None})


class Body(BaseModel):
    """Unknown fields are ignored and null means absent, as clients expect."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class SamplingFields(Body):
    """The fields that have the same names and meanings in every API, with llama.cpp's, vLLM's and ours."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    image_tokens: int | None = None
    video_tokens: int | None = None
    video_fps: float | None = None

    def sampling(self, choice: int = 0) -> Json:
        given = {name: getattr(self, name) for name in SamplingFields.model_fields if name != "repeat_penalty"}
        return given | {
            "top_k": self.top_k and max(self.top_k, 0),  # vLLM says -1 for all
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty or None,
            "seed": None if self.seed in (None, -1) else (self.seed or 0) + choice,
        }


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

    def requests(self, sink_for: Callable[[int], Sink]) -> list[Request]:
        raise NotImplementedError

    def whole(self, replies: Sequence[Reply]) -> Json:
        raise NotImplementedError

    def opening(self, requests: Sequence[Request]) -> Iterable[str]:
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
