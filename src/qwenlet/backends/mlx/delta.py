"""The Gated DeltaNet through MLX's fused kernel. Tensors are [tokens, heads, size]."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import mlx.core as mx

from qwenlet.backends.mlx.memory import ArrayMemory, Layout
from qwenlet.core.batch import MAX_DRAFTS, Span
from qwenlet.core.config import DeltaConfig
from qwenlet.core.ops import DeltaLayer

MATRICES, HISTORY, DRAFT_LOG = 0, 1, slice(2, None)  # the parts of a state


class Inputs(NamedTuple):
    """What the kernel takes for some tokens, in its order."""

    q: mx.array
    k: mx.array
    v: mx.array
    decay: mx.array  # [tokens, heads]
    beta: mx.array

    def rows(self, some: slice) -> "Inputs":
        return Inputs(*(x[some] for x in self))


def state_layout(config: DeltaConfig) -> Layout:
    """The heads' matrices, the convolution's last inputs, and each draft's k, v, decay and beta."""
    heads = config.num_value_heads
    shapes = [
        (1, heads, config.value_size, config.key_size),
        (config.conv_width - 1 + MAX_DRAFTS, config.channels),
        (MAX_DRAFTS, config.num_key_heads, config.key_size),
        (MAX_DRAFTS, heads, config.value_size),
        (MAX_DRAFTS, heads),
        (MAX_DRAFTS, heads),
    ]
    return [(mx.float32, shape) for shape in shapes]


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def _regrouped(x: mx.array, num_groups: int) -> mx.array:
    """Transposes the heads, as [groups, heads in a group]. Ours take the key heads in turn, and MLX's in runs."""
    grouped = x.reshape(len(x), num_groups, -1, *x.shape[2:])
    return grouped.swapaxes(1, 2).reshape(x.shape)


def _convolve(layer: DeltaLayer, span: Span, qkv: mx.array, history: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """Returns q, k and v after the convolution, and leaves in `history` the inputs that the next step needs."""
    config = layer.config
    count = len(qkv)
    pending = span.state.num_pending
    num_kept = count - span.num_drafts
    inputs = mx.concatenate([history[pending : pending + config.conv_width - 1], qkv])
    history[: len(inputs) - num_kept] = inputs[num_kept:]
    mixed = silu(mx.conv1d(inputs[None], layer.conv.T[..., None], groups=config.channels)[0])
    qk = mixed[:, : 2 * config.key_width].reshape(count, 2, config.num_key_heads, -1)
    qk = qk * mx.rsqrt(qk.square().sum(-1, keepdims=True) + 1e-6)
    v = mixed[:, 2 * config.key_width :].reshape(count, config.num_value_heads, -1)
    return qk[:, 0] * config.key_size**-0.5, qk[:, 1], v


def _run(inputs: Inputs, matrices: mx.array) -> tuple[mx.array, mx.array]:
    """Returns the tokens' outputs, and the matrices after them."""
    q, k, v, decay, beta = (x[None] for x in inputs)
    out, final = mx.fast.gated_delta_update(q, k, v, decay, beta, matrices)
    return out[0], final


def _one_span(span: Span, inputs: Inputs, state: list[mx.array]) -> list[mx.array]:
    """Takes the accepted drafts and the span's tokens into the state, and only logs the span's own drafts."""
    pending = span.state.num_pending
    num_kept = len(inputs.q) - span.num_drafts
    kept = inputs.rows(slice(num_kept))
    if pending:
        k, v, decay, beta = (log[:pending] for log in state[DRAFT_LOG])
        accepted = Inputs(k, k, v, decay, beta)  # their outputs are not wanted, so any q will do
        kept = Inputs(*(mx.concatenate(list(pair)) for pair in zip(accepted, kept)))
    out, state[MATRICES] = _run(kept, state[MATRICES])
    if not span.num_drafts:
        return [out[pending:]]
    drafts = inputs.rows(slice(num_kept, None))
    for log, x in zip(state[DRAFT_LOG], drafts[1:]):
        log[: span.num_drafts] = x
    return [out[pending:], _run(drafts, state[MATRICES])[0]]


def gated_delta(
    layer: DeltaLayer,
    spans: Sequence[Span],
    qkv: mx.array,
    z: mx.array,
    alpha: mx.array,
    beta: mx.array,
    changed: list[list[mx.array]],
) -> mx.array:
    """Implements `Ops.gated_delta`, a span at a time. It adds to `changed` the arrays that must be computed."""
    config = layer.config
    ratio = config.num_value_heads // config.num_key_heads
    decay = _regrouped(mx.exp(layer.decay_rate * mx.logaddexp(alpha + layer.time_bias, 0)), ratio)
    beta = _regrouped(mx.sigmoid(beta), ratio)
    outputs = []
    first = 0
    for span in spans:
        rows = slice(first, first + len(span.tokens))
        first = rows.stop
        state = cast(ArrayMemory, span.state.recurrent).layer(state_layout(config), layer.index)
        changed.append(state)
        q, k, v = _convolve(layer, span, qkv[rows], state[HISTORY])
        outputs += _one_span(span, Inputs(q, k, _regrouped(v, ratio), decay[rows], beta[rows]), state)
    out = _regrouped(mx.concatenate(outputs), config.num_key_heads)
    return mx.fast.rms_norm(out, layer.norm, layer.epsilon).flatten(1) * silu(z)
