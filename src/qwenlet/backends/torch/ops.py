"""The ops, run as they are called. None waits for the device: every size that Python needs comes from the spans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from qwenlet.backends.torch.attention import attention
from qwenlet.backends.torch.blocks import Blocks
from qwenlet.backends.torch.delta import CHUNK_TOKENS, ChunkRule, gated_delta
from qwenlet.backends.torch.table import only_decodes
from qwenlet.core.batch import Span
from qwenlet.core.ops import AttentionLayer, DeltaLayer, ExpertLayer

TILE_TOKENS = 16  # that take one expert together


def _tiles(picked: Tensor, num_experts: int) -> tuple[Tensor, Tensor, int]:
    """Sorts picks into tiles of one expert each: every pick's row among the tiles', each tile's expert, and its size.

    There are as many tiles as the worst case needs, since the true number is known only to the device."""
    everyone = torch.arange(len(picked), device=picked.device)
    if len(picked) <= num_experts:
        return everyone, picked, 1
    ranks = (picked[:, None] == torch.arange(num_experts, device=picked.device)).cumsum(0)
    sizes = (ranks[-1] + TILE_TOKENS - 1) // TILE_TOKENS
    ends = sizes.cumsum(0)
    tiles = torch.arange(len(picked) // TILE_TOKENS + num_experts, device=picked.device)
    rows = (ends - sizes)[picked] * TILE_TOKENS + ranks[everyone, picked] - 1
    return rows, torch.searchsorted(ends, tiles, right=True).clamp(max=num_experts - 1), TILE_TOKENS


@dataclass(frozen=True)
class TorchOps:
    """Implements Ops."""

    spans: Sequence[Span]
    product: Callable[..., Tensor]
    chunk_rule: ChunkRule | None
    table: Tensor | None  # the spans, for Triton's kernels

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Tensor:
        if bias is None:
            return functional.rms_norm(x, x.shape[-1:], weight, epsilon)
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)

    def linear(
        self,
        x: Tensor,
        weight: Blocks,
        residual: Tensor | None = None,
        bias: Tensor | None = None,
        activation: str = "none",
    ) -> Tensor:
        out = self.product(x, weight) if len(x) else x.new_empty(0, len(weight.data))
        if bias is not None:
            out = out + bias[: out.shape[1]]
        if activation != "none":
            out = functional.gelu(out, approximate="tanh" if activation == "gelu_tanh" else "none")
        return out if residual is None else out + residual

    def linears(self, x: Tensor, *weights: Blocks) -> list[Tensor]:
        return [self.linear(x, weight) for weight in weights]

    def swiglu(self, x: Tensor, gate: Blocks, up: Blocks, residuals: Sequence[Tensor] = ()) -> Tensor:
        first, second = residuals or (None, None)
        return functional.silu(self.linear(x, gate, first)) * self.linear(x, up, second)

    def experts(
        self, layer: ExpertLayer, x: Tensor, scores: Tensor, shared: Tensor, shared_gate: Tensor, residual: Tensor
    ) -> Tensor:
        count = layer.config.num_experts
        (best, picked) = scores.topk(layer.config.num_used)
        rows, chosen, size = _tiles(picked.flatten(), count)
        tiled = x.new_zeros(len(chosen), size, x.shape[1])
        tiled.view(-1, x.shape[1])[rows.view_as(picked)] = x[:, None]
        gate, up = (self.product(tiled, stack, chosen, count) for stack in (layer.gate, layer.up))
        out = self.product(functional.silu(gate) * up, layer.down, chosen, count).flatten(0, 1)[rows.view_as(picked)]
        return residual + shared_gate.sigmoid() * shared + (best.softmax(1)[..., None] * out).sum(1)

    def attention(
        self, layer: AttentionLayer, q: Tensor | None, k: Tensor | None, v: Tensor | None, rotation: Tensor
    ) -> Tensor | None:
        if self.table is not None and only_decodes(self.spans):
            from qwenlet.backends.torch.kernels import paged

            return paged.attention(layer, self.table, q, k, v, rotation)
        return attention(layer, self.spans, q, k, v, rotation)

    def gated_delta(self, layer: DeltaLayer, qkv: Tensor, z: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
        chunked = self.chunk_rule and any(len(span.tokens) >= CHUNK_TOKENS for span in self.spans)
        if self.table is not None and not chunked:
            from qwenlet.backends.torch.kernels import recurrence

            return recurrence.gated_delta(layer, self.table, qkv, z, alpha, beta)
        return gated_delta(layer, self.spans, qkv, z, alpha, beta, self.chunk_rule)

    def logits(self, x: Tensor, head: Blocks, shortlists: Tensor) -> Tensor:
        return self.linear(x, head)

    def take_rows(self, sources: Sequence[Tensor], indices: Tensor) -> Tensor:
        return torch.cat(list(sources))[indices]

    def join_columns(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat((left, right), 1)
