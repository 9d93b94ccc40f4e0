"""The vision tower: a picture to the embeddings of its tokens."""

import hashlib
from collections.abc import Generator, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qwenlet.core.batch import SequenceState, Span, pages_for
from qwenlet.core.config import AttentionConfig
from qwenlet.core.ops import AttentionLayer, Backend, Ops, Program, Tensor, Traceable
from qwenlet.core.tensors import Floats, Quantize
from qwenlet.core.vision import Picture, VisionCheckpoint
from qwenlet.model.vision_weights import Affine, load_tower, padded_head_size

EPSILON = 1e-6
ROPE_BASE = 10000.0
TABLE_SIDE = 48  # of the square of learned position embeddings
SLICE_ROWS = 512  # patches in one call: tens of milliseconds, so that other streams go on in between
HASHED_VALUES = 1 << 20  # read at a time


def _patch_places(rows: int, cols: int) -> NDArray[np.intp]:
    """The row and the column of each patch, [patches, 2], in the order of `Picture.patches`."""
    places = np.indices((2 * rows, 2 * cols)).reshape(2, rows, 2, cols, 2)
    return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


class TowerLayers:
    """The tower's layers as ops. The compiled programs refer to it and not to the tower, which avoids a cycle."""

    def __init__(self, weights: Mapping[str, Affine], attention: AttentionLayer) -> None:
        self._weights = weights
        self._attention = attention

    def _linear(self, ops: Ops, x: Tensor, name: str, residual: Tensor = None, activation: str = "none") -> Tensor:
        affine = self._weights[name]
        return ops.linear(x, affine.weight, residual, bias=affine.bias, activation=activation)

    def _norm(self, ops: Ops, x: Tensor, name: str) -> Tensor:
        affine = self._weights[name]
        return ops.norm(x, affine.weight, EPSILON, affine.bias)

    def embed(self, ops: Ops, patches: Tensor, positions: Tensor) -> list[Tensor]:
        """Projects the patches' pixels, and adds the embeddings of their positions."""
        return [self._linear(ops, patches, "patch_embd", residual=positions)]

    def write(self, prefix: str, ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        """Writes a layer's keys and values. Every patch's must be there before any patch attends."""
        x = self._norm(ops, x, prefix + "ln1")
        k = self._linear(ops, x, prefix + "attn_k")
        v = self._linear(ops, x, prefix + "attn_v")
        ops.attention(self._attention, None, k, v, rotation)
        return []

    def read(self, prefix: str, ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        """Runs the rest of a layer: attention to all the patches, and the feed-forward network."""
        q = self._linear(ops, self._norm(ops, x, prefix + "ln1"), prefix + "attn_q")
        x = self._linear(ops, ops.attention(self._attention, q, None, None, rotation), prefix + "attn_out", residual=x)
        up = self._linear(ops, self._norm(ops, x, prefix + "ln2"), prefix + "ffn_up", activation="gelu_tanh")
        return [self._linear(ops, up, prefix + "ffn_down", residual=x)]

    def final_norm(self, ops: Ops, x: Tensor) -> list[Tensor]:
        """Norms each patch before the merger."""
        return [self._norm(ops, x, "post_ln")]

    def merge(self, ops: Ops, x: Tensor) -> list[Tensor]:
        """Turns the four patches of a token, side by side, into its embedding for the text model."""
        hidden = self._linear(ops, x, "mm.0", activation="gelu")
        return [self._linear(ops, hidden, "mm.2")]


class VisionTower:
    """Turns a picture into the embeddings of its tokens."""

    def __init__(self, backend: Backend, checkpoint: VisionCheckpoint, quantize: Quantize | None) -> None:
        """With `quantize`, weights have 12 or 16 bits, and keys and values 16. Without it, all is in F32."""
        self.checkpoint = checkpoint
        self._backend = backend
        self._head_size = checkpoint.width // checkpoint.num_heads
        config = AttentionConfig(
            num_heads=checkpoint.num_heads,
            num_kv_heads=checkpoint.num_heads,
            head_size=padded_head_size(checkpoint),
            rotary_size=self._head_size,
            gated=False,
            qk_norm=False,
        )
        self._attention = AttentionLayer(config, EPSILON, "f16" if quantize else "f32", 0)
        self.page_bytes = backend.attention_bytes(config, self._attention.kv_type)  # of its keys and values
        self._table = checkpoint.read("position_embd.weight").reshape(TABLE_SIDE, TABLE_SIDE, -1)
        digest = hashlib.sha256(self._table.tobytes() + self._attention.kv_type.encode())
        last_matrix = checkpoint.stored("mm.2.weight")
        for first, last in last_matrix.pieces(HASHED_VALUES):
            digest.update(last_matrix.read(first, last).tobytes())
        self.identity = digest.digest()  # saved prefixes must not outlive a change of tower
        self._layers = TowerLayers(load_tower(backend, checkpoint, quantize), self._attention)
        self._programs = self._compile()

    def _compile(self) -> dict[str, Program]:
        layers = self._layers
        steps = {
            "embed": Traceable(layers.embed, 2),
            "merge": Traceable(layers.merge, 1),
            "norm": Traceable(layers.final_norm, 1),
        }
        for layer in range(self.checkpoint.num_layers):
            steps[f"write {layer}"] = Traceable(partial(layers.write, f"blk.{layer}."), 2)
            steps[f"read {layer}"] = Traceable(partial(layers.read, f"blk.{layer}."), 2)
        return self._backend.compile_family(steps)

    def encode(self, picture: Picture) -> Generator[None, None, Floats]:
        """Pauses after each slice of work, and returns [tokens, text width]. Memory is linear in the patches."""
        rows, cols = picture.grid
        patches = picture.patches()
        places = _patch_places(rows, cols)
        rotation = self._rotation(places)
        x = np.empty((len(places), self.checkpoint.width), np.float32)
        slices = [slice(first, first + SLICE_ROWS) for first in range(0, len(x), SLICE_ROWS)]
        pages = [self._backend.allocate(self.page_bytes) for _ in range(pages_for(len(x)))]

        def run(name: str, *inputs: Floats, num_written: int = 0) -> list[Floats]:
            span = Span(SequenceState(num_written, pages), range(len(inputs[0])), prefill=True)
            return self._programs[name]([span], inputs, ())

        for part in slices:
            pixels = patches[part].astype(np.float32) / 127.5 - 1
            [x[part]] = run("embed", pixels, self._positions(places[part], rows, cols))
            yield
        for layer in range(self.checkpoint.num_layers):
            for part in slices:
                run(f"write {layer}", x[part], rotation[part], num_written=part.start)
                yield
            for part in slices:
                [x[part]] = run(f"read {layer}", x[part], rotation[part], num_written=len(x))
                yield
        merged = []
        for part in slices:
            [normed] = run("norm", x[part])
            [tokens] = run("merge", normed.reshape(-1, 4 * x.shape[1]))
            merged.append(tokens.copy())
            yield
        self._programs = self._compile()  # which frees their working memory for the text model
        return np.vstack(merged)

    def _rotation(self, places: NDArray[np.intp]) -> Floats:
        """Cosines, then sines. Half of a head's pairs turn with a patch's row, and half with its column."""
        exponents = np.arange(self._head_size // 4) * 4 / self._head_size
        frequencies = (ROPE_BASE**-exponents).astype(np.float32)
        angles = (places[:, :, None].astype(np.float32) * frequencies).reshape(len(places), -1)
        return np.hstack((np.cos(angles), np.sin(angles)))

    def _positions(self, places: NDArray[np.intp], rows: int, cols: int) -> Floats:
        """Interpolates the table of position embeddings, stretched corner to corner over the patches."""
        exact = places * (TABLE_SIDE - 1) / (np.array([2 * rows, 2 * cols]) - 1)
        corner = np.minimum(exact.astype(np.intp), TABLE_SIDE - 2)
        y, x = corner.T
        down, right = (exact - corner).astype(np.float32).T[:, :, None]
        above = self._table[y, x] * (1 - right) + self._table[y, x + 1] * right
        below = self._table[y + 1, x] * (1 - right) + self._table[y + 1, x + 1] * right
        blended: Floats = above * (1 - down) + below * down
        return blended
