"""Draws a token from logits. It runs on the CPU, whatever device runs the model."""

from qwenlet.backends.native import _core
from qwenlet.core.batch import TokenMask
from qwenlet.core.tensors import Floats


def sample_token(
    logits: Floats,
    allowed: TokenMask | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    uniform: float,
) -> int:
    """Returns the token that the random number `uniform` picks, or -1 if no allowed logit is finite."""
    return _core.sample(logits, allowed, temperature, top_k, top_p, min_p, uniform)
