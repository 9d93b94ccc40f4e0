"""Sampling settings, and the state that applies them to one reply."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from qwenlet.backends.native.sampler import sample_token
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.ops import TokenMask
from qwenlet.core.tensors import Floats

RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 1 << 30),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
    "repetition_penalty": (0.01, 100),
    "seed": (-math.inf, math.inf),
}


def require_number(name: str, value: object, low: float, high: float, whole: bool = False) -> None:
    kinds = (int, np.integer) if whole else (int, float, np.integer, np.floating)
    if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
        bounds = "" if low == -math.inf else f" from {low}" + (" up" if high == math.inf else f" to {high}")
        raise RequestError(f"{name} must be a {'whole ' if whole else ''}number{bounds}, not {value!r:.40}.")


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    # Penalties count generated tokens only.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            if name != "seed" or self.seed is not None:
                require_number(name, getattr(self, name), low, high, whole=name in ("top_k", "seed"))


class Sampler:
    """Takes one random number per token, so a seed gives the same reply with and without speculation."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._random = random.Random(None if settings.seed is None else int(settings.seed))
        self._penalizes = settings.presence_penalty or settings.frequency_penalty or settings.repetition_penalty != 1
        self._places: dict[int, int] = {}  # of each generated token in the two arrays
        self._seen, self._penalties = np.empty(0, np.intp), np.empty(0, np.float32)
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)

    def choose(self, logits: Floats, allowed: TokenMask | None = None, penalize: bool = True) -> int:
        """Changes the logits."""
        s = self._settings
        if penalize and self._places:
            values = logits[self._seen]
            if s.repetition_penalty != 1:
                values = np.where(values > 0, values / s.repetition_penalty, values * s.repetition_penalty)
            logits[self._seen] = values - self._penalties
        if s.logit_bias:
            logits[self._biased] += self._biases
        token = sample_token(logits, allowed, s.temperature, s.top_k, s.top_p, s.min_p, self._random.random())
        if token < 0:
            raise ModelError("The model's output is not finite, so its weights are damaged. Download it again.")
        return token

    def record(self, token: int) -> None:
        if not self._penalizes:
            return
        if token not in self._places:
            self._places[token] = len(self._seen)
            self._seen = np.concatenate((self._seen, [token]))
            self._penalties = np.concatenate((self._penalties, [self._settings.presence_penalty]), dtype=np.float32)
        self._penalties[self._places[token]] += self._settings.frequency_penalty
