"""The vision tower: a picture to the embeddings of its tokens."""

import hashlib
from collections.abc import Callable, Generator, Mapping
from functools import partial

import numpy as np

from qwenlet.core.batch import SequenceState, Span, pages_for
from qwenlet.core.config import AttentionConfig
from qwenlet.core.errors import ModelError
from qwenlet.core.ops import AttentionLayer, Backend, Matrix, Ops, Tensor, Vector
from qwenlet.core.tensors import Q8_0, Floats, Quantize, StoredTensor
from qwenlet.core.vision import Picture, VisionCheckpoint

EPSILON = 1e-6
TABLE_SIDE = 48
SLICE_ROWS = 768  # patches in one call: tens of milliseconds, so that other streams go on in between


def _padded(values: Floats, axis: int, groups: int = 1) -> Floats:
    """Zeros bring each of the equal groups along an axis to a multiple of 32, as the kernels want."""
    grouped = values.reshape(*values.shape[:axis], groups, -1, *values.shape[axis + 1 :])
    extra = [(0, -size % 32 if index == axis + 1 else 0) for index, size in enumerate(grouped.shape)]
    return np.pad(grouped, extra).reshape(*values.shape[:axis], -1, *values.shape[axis + 1 :])


class TowerLayers:
    """The tower's layers as ops. The compiled programs refer to it and not to the tower, which avoids a cycle."""

    def __init__(self, weights: Mapping[str, tuple[Matrix | Vector, Vector]], attention: AttentionLayer) -> None:
        self._weights = weights
        self._attention = attention

    def _linear(self, ops: Ops, x: Tensor, name: str, residual: Tensor = None, activation: str = "none") -> Tensor:
        weight, bias = self._weights[name]
        return ops.linear(x, weight, residual, bias=bias, activation=activation)

    def _norm(self, ops: Ops, x: Tensor, name: str) -> Tensor:
        weight, bias = self._weights[name]
        return ops.norm(x, weight, EPSILON, bias)

    def embed(self, ops: Ops, patches: Tensor, positions: Tensor) -> list[Tensor]:
        return [self._linear(ops, patches, "patch_embd", positions)]

    def write(self, at: str, ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        x = self._norm(ops, x, at + "ln1")
        ops.attention(
            self._attention, None, self._linear(ops, x, at + "attn_k"), self._linear(ops, x, at + "attn_v"), rotation
        )
        return []

    def read(self, at: str, ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        q = self._linear(ops, self._norm(ops, x, at + "ln1"), at + "attn_q")
        x = self._linear(ops, ops.attention(self._attention, q, None, None, rotation), at + "attn_out", x)
        up = self._linear(ops, self._norm(ops, x, at + "ln2"), at + "ffn_up", activation="gelu_tanh")
        return [self._linear(ops, up, at + "ffn_down", x)]

    def merge(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return [self._linear(ops, self._linear(ops, x, "mm.0", activation="gelu"), "mm.2")]

    def final_norm(self, ops: Ops, x: Tensor) -> list[Tensor]:
        return [self._norm(ops, x, "post_ln")]


class VisionTower:
    """Turns a picture into the embeddings of its tokens."""

    def __init__(self, backend: Backend, checkpoint: VisionCheckpoint, quantize: Quantize | None) -> None:
        """With `quantize`, products run in 8 bits and keys and values in 16. Without it, all is in F32."""
        self.checkpoint = checkpoint
        self._backend = backend
        self._quantize = quantize
        exact = quantize is None
        heads = checkpoint.num_heads
        self._head_size = checkpoint.width // heads
        config = AttentionConfig(heads, heads, self._head_size + -self._head_size % 32, self._head_size, False, False)
        self._attention = AttentionLayer(config, EPSILON, "f32" if exact else "f16", 0)
        self._table = checkpoint.read("position_embd.weight").reshape(TABLE_SIDE, TABLE_SIDE, -1)
        names = ["patch_embd", "post_ln", "mm.0", "mm.2"]
        parts = "ln1", "attn_q", "attn_k", "attn_v", "attn_out", "ln2", "ffn_up", "ffn_down"
        names += [f"blk.{layer}.{part}" for layer in range(checkpoint.num_layers) for part in parts]
        layers = TowerLayers({name: self._load(name) for name in names}, self._attention)
        digest = hashlib.sha256(self._table.tobytes() + checkpoint.read("mm.2.weight").tobytes() + bytes([exact]))
        self.identity = digest.digest()  # saved prefixes must not outlive a change of tower
        steps: dict[str, tuple[Callable[..., list[Tensor]], int]] = {
            "embed": (layers.embed, 2),
            "merge": (layers.merge, 1),
        }
        steps["norm"] = layers.final_norm, 1
        for layer in range(checkpoint.num_layers):
            steps[f"write {layer}"] = partial(layers.write, f"blk.{layer}."), 2
            steps[f"read {layer}"] = partial(layers.read, f"blk.{layer}."), 2
        self._program = backend.compile_family(steps)

    def _load(self, name: str) -> tuple[Matrix | Vector, Vector]:
        weight, bias = self.checkpoint.read(f"{name}.weight"), self.checkpoint.read(f"{name}.bias")
        if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
            raise ModelError(f"The vision tower's {name} has values that are not finite. Download it again.")
        if weight.ndim == 1:
            return self._backend.vector(weight), self._backend.vector(bias)
        heads = self.checkpoint.num_heads
        if name.endswith("attn_q"):  # attention divides by the root of the padded size
            factor = np.float32(np.sqrt(self._attention.config.head_size / self._head_size))
            weight, bias = weight * factor, bias * factor
        groups = heads if name.endswith(("attn_q", "attn_k", "attn_v")) else 1
        weight = _padded(
            weight if name == "mm.2" else _padded(weight, 0, groups), 1, heads if name.endswith("attn_out") else 1
        )
        stored = StoredTensor.of(weight)
        quantize = self._quantize
        if quantize and name != "patch_embd":
            stored = stored.mapped(Q8_0, lambda rows: quantize(Q8_0, rows.view(np.float32)))
        return self._backend.matrices([stored])[0], self._backend.vector(_padded(bias, 0, groups))

    def encode(self, picture: Picture) -> Generator[None, None, Floats]:
        """Pauses after each slice of work, and returns [tokens, text width]. Memory is linear in the patches."""
        rows, cols = picture.grid
        patches = picture.patches()
        places = np.indices((2 * rows, 2 * cols)).reshape(2, rows, 2, cols, 2).transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        frequencies = (10000.0 ** -(np.arange(self._head_size // 4) * 4 / self._head_size)).astype(np.float32)
        angles = (places[:, :, None].astype(np.float32) * frequencies).reshape(len(places), -1)
        rotation, x = (
            np.hstack((np.cos(angles), np.sin(angles))),
            np.empty((len(places), self.checkpoint.width), np.float32),
        )
        slices = [slice(first, first + SLICE_ROWS) for first in range(0, len(x), SLICE_ROWS)]
        page_bytes = self._backend.attention_bytes(self._attention.config, self._attention.kv_type)
        pages = [self._backend.allocate(page_bytes) for _ in range(pages_for(len(x)))]

        def run(name: str, *inputs: Floats, length: int = 0) -> list[Floats]:
            return self._program[name]([Span(SequenceState(length, pages), range(len(inputs[0])))], inputs, ())

        for part in slices:
            (x[part],) = run(
                "embed", patches[part].astype(np.float32) / 127.5 - 1, self._positions(places[part], rows, cols)
            )
            yield
        for layer in range(self.checkpoint.num_layers):
            for part in slices:
                run(f"write {layer}", x[part], rotation[part], length=part.start)
                yield
            for part in slices:
                (x[part],) = run(f"read {layer}", x[part], rotation[part], length=len(x))
                yield
        merged = []
        for part in slices:
            merged.append(run("merge", run("norm", x[part])[0].reshape(-1, 4 * x.shape[1]))[0].copy())
            yield
        return np.vstack(merged)

    def _positions(self, places: np.ndarray, rows: int, cols: int) -> Floats:
        """The table, stretched corner to corner over the patches and interpolated."""
        exact = places * (TABLE_SIDE - 1) / (np.array([2 * rows, 2 * cols]) - 1)
        low = np.minimum(exact.astype(np.intp), TABLE_SIDE - 2)
        (y, x), (down, right) = low.T, (exact - low).astype(np.float32).T[:, :, None]
        above, below = (self._table[row, x] * (1 - right) + self._table[row, x + 1] * right for row in (y, y + 1))
        blended: Floats = above * (1 - down) + below * down
        return blended
