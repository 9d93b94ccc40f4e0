"""A request's settings, and the defaults for those that it leaves out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from qwenlet.chat.messages import Tools
from qwenlet.chat.prompt import SMALLEST_THINKER
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import RequestError
from qwenlet.engine.sampling import Sampling, require_number

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `Model.chat`. docs/python.md explains them. None means the default."""

    tools: Tools | None = None
    tool_choice: str | None = None  # auto, none, required, or a tool's name
    parallel_tool_calls: bool | None = None
    think: bool | None = None
    think_budget: int | None = None  # -1 leaves the reasoning alone
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    schema: Any = None  # a JSON Schema, or a pydantic model
    regex: str | None = None
    choices: Sequence[str] | None = None
    logprobs: int | None = None  # how many alternatives to report for each token
    image_tokens: int | None = None
    video_tokens: int | None = None
    video_fps: float | None = None
    ignore_eos: bool | None = None
    continue_reply: bool | None = None  # go on from the last message, if it is the assistant's

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        if unknown := set(given) - {field.name for field in fields(cls)}:
            raise RequestError(f"{min(unknown)} is not a setting. These are: {', '.join(f.name for f in fields(cls))}.")
        return cls(**given)

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_tokens", 1, math.inf),
            ("think_budget", -1, math.inf),
            ("logprobs", 0, 20),
            ("image_tokens", 4, 16384),
            ("video_tokens", 4, 262144),
        ):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), low, high, whole=True)
        if self.video_fps is not None:
            require_number("video_fps", self.video_fps, 0.001, 120)
        for name in ("think", "parallel_tool_calls", "ignore_eos", "continue_reply"):
            if not isinstance(getattr(self, name), bool | None):
                raise RequestError(f"{name} must be true or false.")
        if not isinstance(self.logit_bias or {}, Mapping):
            raise RequestError("logit_bias must map token ids to numbers.")
        for token, bias in (self.logit_bias or {}).items():
            require_number("A token id in logit_bias", token, 0, math.inf, whole=True)
            require_number("A value in logit_bias", bias, -1000, 1000)
        if sum(value is not None for value in (self.schema, self.regex, self.choices)) > 1:
            raise RequestError("Give only one of a schema, a regex and choices.")
        stops = self.stop or []
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
            raise RequestError("stop must be a string or a list of strings.")
        if len(self.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stops):
            raise RequestError(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.")

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or []) if stop]

    @property
    def constrained(self) -> bool:
        return any(value is not None for value in (self.schema, self.regex, self.choices))

    def sampling(self, defaults: Mapping[str, float]) -> Sampling:
        given = {f.name: value for f in fields(Sampling) if (value := getattr(self, f.name)) is not None}
        chosen: dict[str, Any] = {**defaults, **given}
        if chosen["temperature"] == 0 or self.constrained:  # the cards' penalty suits prose, and harms copying
            chosen["presence_penalty"] = given.get("presence_penalty", 0)
        return Sampling(**chosen)


def default_sampling(config: ModelConfig, think: bool, published: Mapping[str, float]) -> dict[str, float]:
    """Qwen3.5's come from its model cards."""
    if config.architecture != "qwen35":
        return {"temperature": 0.3, "top_k": 40, "top_p": 0.9, **published}
    if think:
        return {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
    if config.hidden_size < SMALLEST_THINKER:
        return {"temperature": 1.0, "top_k": 20, "top_p": 1.0, "presence_penalty": 2.0}
    return {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}
