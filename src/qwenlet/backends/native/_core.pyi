import enum
from collections.abc import Sequence

from qwenlet.core.batch import Memory, TokenMask
from qwenlet.core.tensors import Bytes, Floats

PANEL_ROWS: int
PAGE_TOKENS: int
MAX_DRAFTS: int
Q8_0_PAIRED: int
Q8_0_SPLIT: int

def instruction_sets() -> list[str]: ...
def sample(
    logits: Floats,
    allowed: TokenMask | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    uniform: float,
) -> int: ...

class Buffer:
    def __init__(self, size_bytes: int, /) -> None: ...
    def bytes(self) -> Bytes: ...

class Weights:
    cols: int
    def __init__(self, type: int, rows: int, cols: int, memory: Buffer, offset: int, /) -> None: ...
    def copy_rows(self, places: Sequence[int], source: Weights, rows: Sequence[int], /) -> None: ...
    def pack(self, first_row: int, rows: Bytes, /) -> None: ...

class Device:
    def __init__(self, instruction_set: str, num_threads: int, /) -> None: ...
    def decode(self, weights: Weights, rows: Sequence[int], out: Floats) -> None: ...
    def copy(self, to: Memory, source: Memory, /) -> None: ...
    def encode(self, type: int, values: Floats, importance: Floats | None, out: Bytes) -> None: ...
    def read_memory(self, buffer: Buffer, /) -> None: ...
    def multiply_flat_out(self, num_tasks: int, /) -> int: ...

class Activation(enum.Enum):
    none = 0
    gelu_tanh = 1
    gelu = 2

class KvType(enum.Enum):
    f32 = 0
    f16 = 1
    q8 = 2

class AttentionShape:
    layer_bytes: int
    def __init__(
        self, heads: int, kv_heads: int, size: int, rotary: int, gated: bool, kv_type: KvType, epsilon: float, /
    ) -> None: ...

class DeltaShape:
    layer_bytes: int
    def __init__(
        self, key_heads: int, value_heads: int, key_size: int, value_size: int, conv_width: int, epsilon: float, /
    ) -> None: ...

class Program:
    def __init__(self, device: Device, /) -> None: ...
    def sibling(self) -> Program: ...
    def norm(self, x: int, weight: Buffer, bias: Buffer | None, epsilon: float, out: int) -> None: ...
    def linear(
        self,
        x: int,
        weights: Sequence[Weights],
        residuals: Sequence[int],
        bias: Buffer | None,
        activation: Activation,
        outputs: Sequence[int],
    ) -> None: ...
    def attention(
        self,
        shape: AttentionShape,
        page_offset: int,
        q_norm: Buffer | None,
        k_norm: Buffer | None,
        q: int | None,
        k: int | None,
        v: int | None,
        rotation: int,
        out: int,
        distance_bias: Buffer | None = None,
    ) -> None: ...
    def gated_delta(
        self, shape: DeltaShape, state_offset: int, vectors: Sequence[Buffer], inputs: Sequence[int], out: int, /
    ) -> None: ...
    def experts(
        self, num_used: int, stacks: Sequence[Weights], inputs: Sequence[int], spare: Sequence[int], out: int, /
    ) -> None: ...
    def logits(self, x: int, head: Weights, shortlists: int, spare: int, out: int, /) -> None: ...
    def take_rows(self, sources: Sequence[int], indices: int, out: int, /) -> None: ...
    def join_columns(self, left: int, right: int, out: int, /) -> None: ...
    def run(
        self,
        inputs: Sequence[Floats],
        indices: Sequence[Sequence[int]],
        spans: Sequence[tuple[Sequence[Memory], Memory | None, int, int, int, int, bool]],
        outputs: Sequence[int],
        /,
    ) -> list[Floats]: ...
