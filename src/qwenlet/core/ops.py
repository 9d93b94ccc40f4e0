"""The contract between the architecture and a backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from qwenlet.core.batch import Memory, Span
from qwenlet.core.config import AttentionConfig, DeltaConfig, ExpertConfig
from qwenlet.core.tensors import Bytes, Floats, StoredTensor

# Opaque outside the backend that made them.
Tensor: TypeAlias = Any  # [rows, width]
Indices: TypeAlias = Any
Matrix: TypeAlias = Any  # [out, in]
Vector: TypeAlias = Any


@dataclass(frozen=True)
class AttentionLayer:
    """An attention layer's sizes, its place in a page of the KV cache, and its weights other than matrices."""

    config: AttentionConfig
    epsilon: float
    kv_type: str
    index: int  # among the layers that share a page
    q_norm: Vector | None = None
    k_norm: Vector | None = None
    # [heads, 2 x reach]: entry `reach + key - query` is added to a score. Only encoders have it, and only the CPU
    # backend, on which they run, takes it: for queries without k and v, counted from the start of their span.
    distance_bias: Vector | None = None


@dataclass(frozen=True)
class DeltaLayer:
    """A DeltaNet layer's sizes, its place in a recurrent state, and its weights other than matrices."""

    config: DeltaConfig
    epsilon: float
    index: int  # among the layers that share a state
    conv: Vector  # [conv_width, channels]
    decay_rate: Vector
    time_bias: Vector
    norm: Vector


@dataclass(frozen=True)
class ExpertLayer:
    """The routed experts of one layer."""

    config: ExpertConfig
    gate: Matrix  # every expert's, one above the other
    up: Matrix
    down: Matrix


class Ops(Protocol):
    """Fused operations on the packed rows of a batch. None changes its input tensors."""

    def norm(self, x: Tensor, weight: Vector, epsilon: float, bias: Vector = None) -> Tensor:
        """An RMS norm, or with a bias a layer norm."""

    def linear(
        self, x: Tensor, weight: Matrix, residual: Tensor = None, bias: Vector = None, activation: str = "none"
    ) -> Tensor:
        """residual + activation(x weight' + bias). The activation is none, gelu or gelu_tanh."""

    def linears(self, x: Tensor, *weights: Matrix) -> list[Tensor]:
        """Multiplies one input by several matrices, so that it is quantized only once."""

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix, residuals: Sequence[Tensor] = ()) -> Tensor:
        """silu(x gate') * (x up'). Two residuals are added to the two products first."""

    def experts(
        self, layer: ExpertLayer, x: Tensor, scores: Tensor, shared: Tensor, shared_gate: Tensor, residual: Tensor
    ) -> Tensor:
        """residual + sigmoid(shared_gate) * shared + the best-scoring experts, weighted by a softmax over those."""

    def attention(
        self, layer: AttentionLayer, q: Tensor | None, k: Tensor | None, v: Tensor | None, rotation: Tensor
    ) -> Tensor:
        """Norms and rotates, writes k and v to the spans' pages, attends causally and gates.

        Without q it only writes. Without k and v, every query attends to all that its sequence holds.
        """

    def gated_delta(self, layer: DeltaLayer, qkv: Tensor, z: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        """Takes each span's pending drafts and then its tokens into its state, and logs its drafts."""

    def logits(self, x: Tensor, head: Matrix, shortlists: Indices) -> Tensor:
        """x head'. With a `Shortlist.numbers()` for each row, one after another, the rest may be inexact."""

    def take_rows(self, sources: Sequence[Tensor], indices: Indices) -> Tensor:
        """Rows of the sources, which count as one tall tensor."""

    def join_columns(self, left: Tensor, right: Tensor) -> Tensor:
        """Puts two tensors of one height side by side."""


class Traceable(NamedTuple):
    """A function of ops, with the numbers of its arguments as `Backend.compile` takes them."""

    function: Callable[..., Sequence[Tensor]]
    num_tensors: int
    num_indices: int = 0


class Program(Protocol):
    """A function of ops that a backend has compiled."""

    def __call__(
        self, spans: Sequence[Span], tensors: Sequence[Floats], indices: Sequence[Sequence[int]]
    ) -> list[Floats]:
        """Runs it on a batch. The results are valid until the program's next call."""


class Backend(Protocol):
    """Holds weights and caches on a device, and runs programs there.

    A program runs on one thread at a time. Weights may be loaded on another meanwhile.
    """

    threads: int
    is_gpu: bool
    description: str  # of what does the arithmetic, for people
    layout: str  # the bytes of a page or a state mean the same to backends with the same layout
    kernel_seconds: float  # spent in programs so far

    def free_bytes(self) -> int:
        """How much is free of the memory that weights and pages go into."""

    def measure_limits(self) -> tuple[float, float]:
        """Measures the most bytes read from memory, and the most multiply-adds, in a second."""

    def matrices(self, stored: Sequence[StoredTensor]) -> list[Matrix]:
        """Loads matrices onto the device, in the types that they are stored in."""

    def as_head(self, stored: StoredTensor) -> StoredTensor:
        """The same matrix, in the form that this backend loads for `Ops.logits`."""

    def matrix_bytes(self, stored: StoredTensor) -> int:
        """The memory that a matrix takes on the device."""

    def empty_matrix(self, like: StoredTensor, num_rows: int) -> Matrix:
        """Returns a matrix of zeros, with the type and the width of `like`."""

    def copy_rows(self, to: Matrix, places: Sequence[int], source: Matrix, rows: Sequence[int]) -> None:
        """Copies `rows` of `source` to `places` in `to`, which has the same type and width."""

    def vector(self, values: Floats) -> Vector:
        """Loads weights that stay in F32 onto the device."""

    def embed(self, table: Matrix | StoredTensor, tokens: Sequence[int]) -> Floats:
        """Returns the tokens' rows of a table, which may still be in its file."""

    def compile(self, function: Callable[..., Sequence[Tensor]], num_tensors: int, num_indices: int) -> Program:
        """Compiles `function(ops, *tensors, *indices)`. It may run only once, so it must do the same on any batch."""

    def compile_family(self, functions: Mapping[str, Traceable]) -> dict[str, Program]:
        """Compiles functions that share their working memory. A result is valid until any of them is called."""

    def allocate(self, size_bytes: int) -> Memory:
        """Returns zeroed memory for a page or a recurrent state."""

    def fill(self, to: Memory, source: Memory | Bytes) -> None:
        """Overwrites memory with as many bytes as it has."""

    def attention_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        """One layer's share of a page."""

    def mirror_bytes(self, config: AttentionConfig, kv_type: str) -> int:
        """What each running sequence takes besides, for that share: 0 if attention reads pages where they lie."""

    def delta_bytes(self, config: DeltaConfig) -> int:
        """One layer's share of a recurrent state."""
