"""The ops, which only build MLX's graph. The program then computes the whole step at once."""

import math
from collections.abc import Sequence

import mlx.core as mx

from qwenlet.backends.mlx.attention import Mirrors, attention
from qwenlet.backends.mlx.delta import gated_delta, silu
from qwenlet.backends.mlx.matrices import DeviceMatrix
from qwenlet.core.batch import Span
from qwenlet.core.ops import AttentionLayer, DeltaLayer, ExpertLayer


def _gelu(x: mx.array) -> mx.array:
    return x * (1 + mx.erf(x / math.sqrt(2))) / 2


def _gelu_tanh(x: mx.array) -> mx.array:
    return x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2


ACTIVATIONS = {"gelu": _gelu, "gelu_tanh": _gelu_tanh}


class MlxOps:
    """Implements Ops for one batch."""

    def __init__(self, spans: Sequence[Span], mirrors: Mirrors) -> None:
        self.changed: list[list[mx.array]] = []  # of pages, mirrors and states
        self._spans = spans
        self._with_mirrors = [(span, mirrors.of(span.state)) for span in spans if span.state.pages]

    def norm(self, x: mx.array, weight: mx.array, epsilon: float, bias: mx.array | None = None) -> mx.array:
        if bias is None:
            return mx.fast.rms_norm(x, weight, epsilon)
        return mx.fast.layer_norm(x, weight, bias, epsilon)

    def linear(
        self,
        x: mx.array,
        weight: DeviceMatrix,
        residual: mx.array | None = None,
        bias: mx.array | None = None,
        activation: str = "none",
    ) -> mx.array:
        out = weight.product(x) if len(x) else mx.zeros((0, len(weight.arrays[0])))
        if bias is not None:
            out = out + bias[: out.shape[1]]
        if activation != "none":
            out = ACTIVATIONS[activation](out)
        return out if residual is None else out + residual

    def linears(self, x: mx.array, *weights: DeviceMatrix) -> list[mx.array]:
        return [self.linear(x, weight) for weight in weights]

    def swiglu(self, x: mx.array, gate: DeviceMatrix, up: DeviceMatrix, residuals: Sequence[mx.array] = ()) -> mx.array:
        first, second = residuals or (None, None)
        return silu(self.linear(x, gate, first)) * self.linear(x, up, second)

    def experts(
        self,
        layer: ExpertLayer,
        x: mx.array,
        scores: mx.array,
        shared: mx.array,
        shared_gate: mx.array,
        residual: mx.array,
    ) -> mx.array:
        count = layer.config.num_experts
        picked = mx.argsort(-scores, 1)[:, : layer.config.num_used]
        shares = mx.softmax(mx.take_along_axis(scores, picked, 1), 1)
        gate, up = (stack.product(x[:, None, None], picked, count) for stack in (layer.gate, layer.up))
        out: mx.array = layer.down.product(silu(gate) * up, picked, count)[:, :, 0]  # [tokens, experts used, width]
        return residual + mx.sigmoid(shared_gate) * shared + (shares[..., None] * out).sum(1)

    def attention(
        self, layer: AttentionLayer, q: mx.array | None, k: mx.array | None, v: mx.array | None, rotation: mx.array
    ) -> mx.array | None:
        return attention(layer, self._with_mirrors, q, k, v, rotation, self.changed)

    def gated_delta(self, layer: DeltaLayer, qkv: mx.array, z: mx.array, alpha: mx.array, beta: mx.array) -> mx.array:
        return gated_delta(layer, self._spans, qkv, z, alpha, beta, self.changed)

    def logits(self, x: mx.array, head: DeviceMatrix, shortlists: mx.array) -> mx.array:
        return self.linear(x, head)

    def take_rows(self, sources: Sequence[mx.array], indices: mx.array) -> mx.array:
        return mx.concatenate(list(sources))[indices]

    def join_columns(self, left: mx.array, right: mx.array) -> mx.array:
        return mx.concatenate([left, right], 1)
