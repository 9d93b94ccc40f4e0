"""The sampling options, and the state that applies them to one reply."""

import random
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from qwenlet.backends.native.sampler import sample_token
from qwenlet.core.batch import Shortlist, TokenMask
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import Floats
from qwenlet.core.validation import Between, Must, Record

LONGEST_SHORTLIST = 20  # Qwen's recommended top_k

TokenId = Annotated[int, Between(0)]
Bias = Annotated[float, Between(-1000, 1000)]


class Sampling(Record):
    """How the next token is chosen. The penalties count generated tokens only.

    `Model.chat`, the server's APIs and endpoints take their sampling options from these fields.
    """

    temperature: Annotated[float, Between(0, 100)] = 0.0
    top_k: Annotated[int, Between(0, 1 << 30)] = 0  # 0 keeps all
    top_p: Annotated[float, Between(0, 1)] = 1.0
    min_p: Annotated[float, Between(0, 1)] = 0.0
    presence_penalty: Annotated[float, Between(-100, 100)] = 0.0
    frequency_penalty: Annotated[float, Between(-100, 100)] = 0.0
    repetition_penalty: Annotated[float, Between(0.01, 100)] = 1.0
    seed: Annotated[int, Between()] | None = None
    logit_bias: Annotated[Mapping[TokenId, Bias], Must("a mapping from token ids to numbers from -1000 to 1000")] = {}

    def given_sampling(self) -> dict[str, Any]:
        """The sampling options that were set, by name."""
        return {name: getattr(self, name) for name in Sampling.model_fields if self.is_given(name)}


class Sampler:
    """Chooses the tokens of one reply.

    It takes one random number per token, so a seed gives the same reply with and without drafts and forced tokens.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = random.Random(sampling.seed)
        self._penalizes = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        self._seen = np.empty(0, np.intp)  # each distinct token generated so far
        self._penalties = np.empty(0, np.float32)  # to subtract from the logits of those
        self._places: dict[int, int] = {}  # of each token in the two arrays
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)

    def choose(self, logits: Floats, allowed: TokenMask | None = None, penalize: bool = True) -> int:
        """Applies the penalties and biases to `logits` in place, and draws one of the allowed tokens."""
        sampling = self._sampling
        if penalize and self._places:
            self._penalize(logits)
        if sampling.logit_bias:
            logits[self._biased] += self._biases
        uniform = self._random.random()
        token = sample_token(
            logits, allowed, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, uniform
        )
        if token < 0:
            raise ModelError("The model's output is not finite, so its weights are damaged. Download it again.")
        return token

    def skip(self) -> None:
        """Takes the random number of a token that is not drawn."""
        self._random.random()

    def shortlist(self, also_lowered: Sequence[int]) -> Shortlist | None:
        """The logits that `choose` can pick from, or None if that may be any of them."""
        sampling = self._sampling
        count = sampling.top_k if sampling.temperature else 1
        raises_some = min(sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty - 1) < 0
        if raises_some or sampling.logit_bias or not 1 <= count <= LONGEST_SHORTLIST:
            return None
        return Shortlist(count, np.sort(np.concatenate((self._seen, also_lowered)).astype(np.int32)))

    def record(self, token: int) -> None:
        """Counts a generated token towards the penalties."""
        if not self._penalizes:
            return
        if token not in self._places:
            self._places[token] = len(self._seen)
            self._seen = np.concatenate((self._seen, [token]))
            self._penalties = np.concatenate((self._penalties, [self._sampling.presence_penalty]), dtype=np.float32)
        self._penalties[self._places[token]] += self._sampling.frequency_penalty

    def _penalize(self, logits: Floats) -> None:
        values = logits[self._seen]
        factor = self._sampling.repetition_penalty
        if factor != 1:
            values = np.where(values > 0, values / factor, values * factor)
        logits[self._seen] = values - self._penalties


def log_softmax(logits: Floats) -> Floats:
    """Turns each row of logits into log probabilities."""
    shifted: Floats = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
