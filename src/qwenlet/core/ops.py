"""The contract between the architecture and a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from qwenlet.core.batch import Memory, Span
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.tensors import Floats, StoredTensor

# Opaque outside the backend that made them.
Tensor: TypeAlias = Any  # [rows, width]
Indices: TypeAlias = Any
Matrix: TypeAlias = Any  # [out, in]
Vector: TypeAlias = Any

TokenMask = NDArray[np.uint32]  # bit i % 32 of word i // 32 allows token i
PANEL_ROWS = 32  # an output head can be cut down in units of this many tokens


@dataclass(frozen=True)
class AttentionLayer:
    config: AttentionConfig
    epsilon: float
    kv_type: str
    index: int  # among the layers that share a page
    q_norm: Vector | None = None
    k_norm: Vector | None = None


@dataclass(frozen=True)
class DeltaLayer:
    config: DeltaConfig
    epsilon: float
    index: int  # among the layers that share a state
    conv: Vector  # [conv_width, channels]
    decay_rate: Vector
    time_bias: Vector
    norm: Vector


class Ops(Protocol):
    """Fused operations on the packed rows of a batch. None changes its input tensors."""

    def norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor: ...

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor = None, panels: Indices = None) -> Tensor:
        """With `panels`, only those groups of PANEL_ROWS outputs, side by side."""

    def linears(self, x: Tensor, *weights: Matrix) -> list[Tensor]: ...

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor: ...

    def attention(self, layer: AttentionLayer, q: Tensor | None, k: Tensor, v: Tensor, rotation: Tensor) -> Tensor:
        """Norms and rotates, writes k and v to the spans' pages, attends and gates. Without q it only writes."""

    def gated_delta(self, layer: DeltaLayer, qkv: Tensor, z: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        """Takes each span's pending drafts and then its tokens into its state, and logs its drafts."""

    def take_rows(self, sources: Sequence[Tensor], indices: Indices) -> Tensor:
        """Rows of the sources, which count as one tall tensor."""

    def join_columns(self, left: Tensor, right: Tensor) -> Tensor: ...


class Program(Protocol):
    def __call__(
        self, spans: Sequence[Span], tensors: Sequence[Floats], indices: Sequence[Sequence[int]]
    ) -> list[Floats]:
        """The results are valid until the program's next call."""


class Backend(Protocol):
    """Not safe for two threads at once."""

    def matrices(self, stored: Sequence[StoredTensor]) -> list[Matrix]: ...

    def vector(self, values: Floats) -> Vector: ...

    def embed(self, table: Matrix | StoredTensor, tokens: Sequence[int]) -> Floats: ...

    def compile(self, function: Callable[..., Sequence[Tensor]], num_tensors: int, num_indices: int) -> Program:
        """`function(ops, *tensors, *indices)` must do the same ops on every batch: it may run only once."""

    def allocate(self, size_bytes: int) -> Memory: ...

    def attention_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        """One layer's share of a page."""

    def delta_bytes(self, config: DeltaConfig) -> int:
        """One layer's share of a recurrent state."""

    def sample(
        self,
        logits: Floats,
        allowed: TokenMask | None,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        uniform: float,
    ) -> int:
        """A token, or -1 if no allowed logit is finite."""
