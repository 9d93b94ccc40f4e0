"""Turns the hidden states of a text's tokens into one vector, as sentence-transformers' modules do."""

from collections.abc import Callable, Sequence

import numpy as np

from qwenlet.checkpoint.embedder import DenseModule, NormalizeModule
from qwenlet.core.tensors import Floats


def sigmoid(x: Floats) -> Floats:
    """The logistic function, in a form that neither overflows nor rounds small results to 0."""
    values: Floats = np.exp(-np.logaddexp(0, -x)).astype(np.float32)
    return values


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
}


def pool(hidden: Floats, modes: Sequence[str], num_unpooled: int = 0) -> Floats:
    """Pools [tokens, width] in each mode, without the first `num_unpooled` tokens, and joins the results."""
    first = min(num_unpooled, len(hidden) - 1)
    return np.concatenate([_pool_in(mode, hidden[first:], first) for mode in modes], dtype=np.float32)


def _pool_in(mode: str, hidden: Floats, first_position: int) -> Floats:
    pooled: Floats
    if mode == "cls":
        pooled = hidden[0]
    elif mode == "lasttoken":
        pooled = hidden[-1]
    elif mode == "max":
        pooled = hidden.max(axis=0)
    elif mode == "mean":
        pooled = hidden.mean(axis=0)
    elif mode == "mean_sqrt_len_tokens":
        pooled = hidden.sum(axis=0) / len(hidden) ** 0.5
    else:
        pooled = np.average(hidden, axis=0, weights=first_position + 1 + np.arange(len(hidden)))
    return pooled


def apply_modules(vectors: Floats, modules: Sequence[DenseModule | NormalizeModule]) -> Floats:
    """Takes [texts, width] through the modules that follow pooling."""
    for module in modules:
        if isinstance(module, DenseModule):
            # einsum wakes no BLAS threads, which would spin beside ours.
            product = np.einsum("ti,oi->to", vectors, module.weight)
            vectors = ACTIVATIONS[module.activation](product + module.bias)
        else:
            vectors = normalized(vectors)
    return vectors


def normalized(vectors: Floats) -> Floats:
    """Scales each row to length 1."""
    scaled: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled
