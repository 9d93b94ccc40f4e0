"""The Gated DeltaNet, in chunks. Tensors are [heads, tokens, size], and `g` is the log of the decay."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qwenlet.backends.torch.memory import layer_views, state_layout
from qwenlet.core.batch import Span
from qwenlet.core.ops import DeltaLayer

CHUNK_TOKENS = 64

ChunkRule = Callable[..., Any]  # flash-linear-attention's chunk_gated_delta_rule


def _solve(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the outputs, and the corrected values that the tokens write. The state stays as it is."""
    kept = g.cumsum(1).exp()
    corrected = beta * (v - kept * k @ state)
    if (count := q.shape[1]) == 1:
        return kept * q @ state + (q * k).sum(-1, keepdim=True) * corrected, corrected
    # From each token to each later one. Differences of running sums would lose digits where decay is fast.
    between = g.expand(-1, -1, count).tril(-1).cumsum(1).exp().tril()
    corrected = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, corrected, upper=False, unitriangular=True)
    return kept * q @ state + ((q @ k.mT) * between) @ corrected, corrected


def _advance(state: Tensor, k: Tensor, corrected: Tensor, g: Tensor) -> None:
    """Decays the state over these tokens, and adds what they write."""
    if count := k.shape[1]:
        to_end = g.expand(-1, -1, count).tril(-1).sum(1)[..., None].exp()
        state.mul_(g.sum(1, keepdim=True).exp()).baddbmm_((k * to_end).mT, corrected)


def _convolve(layer: DeltaLayer, span: Span, qkv: Tensor, history: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns q, k and v after the convolution, and leaves in `history` the inputs that the next step needs."""
    config = layer.config
    count = len(qkv)
    pending = span.state.num_pending
    num_kept = count - span.num_drafts
    inputs = torch.cat((history[pending : pending + config.conv_width - 1], qkv))
    history[: len(inputs) - num_kept] = inputs[num_kept:]
    mixed = functional.silu((inputs.unfold(0, config.conv_width, 1) * layer.conv.T).sum(-1))
    qk = mixed[:, : 2 * config.key_width].view(count, 2, config.num_key_heads, -1).permute(1, 2, 0, 3)
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat(1, config.num_value_heads // config.num_key_heads, 1, 1)
    v = mixed[:, 2 * config.key_width :].view(count, config.num_value_heads, -1).transpose(0, 1)
    return q, k, v


def _by_chunk_rule(rule: ChunkRule, state: Tensor, *inputs: Tensor) -> Tensor:
    """Takes q, k, v, g and beta into the state with flash-linear-attention, and returns the outputs."""
    q, k, v, g, beta = (x[None].transpose(1, 2).contiguous() for x in inputs)
    q, k, v = (x.bfloat16() for x in (q, k, v))
    out, final = rule(q, k, v, g[..., 0], beta[..., 0], initial_state=state[None], output_final_state=True)
    state.copy_(final[0])
    result: Tensor = out[0].transpose(0, 1).float()
    return result


def _one_span(layer: DeltaLayer, span: Span, qkv: Tensor, g: Tensor, beta: Tensor, rule: ChunkRule | None) -> Tensor:
    count = len(qkv)
    num_kept = count - span.num_drafts
    state, *draft_log, history = layer_views(span.state.recurrent, state_layout(layer.config), layer.index)
    _advance(state, *(part[:, : span.state.num_pending] for part in draft_log))
    q, k, v = _convolve(layer, span, qkv, history)
    outputs = []
    done = 0
    if rule and num_kept >= CHUNK_TOKENS:
        outputs.append(_by_chunk_rule(rule, state, *(x[:, :num_kept] for x in (q, k, v, g, beta))))
        done = num_kept
    q = q * layer.config.key_size**-0.5
    while done < count:
        is_last = num_kept - done <= CHUNK_TOKENS  # the drafts go with the last chunk
        rows = slice(done, count if is_last else done + CHUNK_TOKENS)
        out, corrected = _solve(state, *(x[:, rows] for x in (q, k, v, g, beta)))
        outputs.append(out)
        written = k[:, rows], corrected, g[:, rows]
        kept = min(rows.stop, num_kept) - done
        _advance(state, *(x[:, :kept] for x in written))
        if rows.stop > num_kept:
            for part, x in zip(draft_log, written):
                part[:, : span.num_drafts] = x[:, kept:]
        done = rows.stop
    return torch.cat(outputs, 1)


def gated_delta(
    layer: DeltaLayer,
    spans: Sequence[Span],
    qkv: Tensor,
    z: Tensor,
    alpha: Tensor,
    beta: Tensor,
    rule: ChunkRule | None,
) -> Tensor:
    """Implements `Ops.gated_delta`, a span at a time."""
    g = (layer.decay_rate * functional.softplus(alpha + layer.time_bias)).T[..., None]
    beta = beta.sigmoid().T[..., None]
    counts = [len(span.tokens) for span in spans]
    parts = zip(spans, torch.split(qkv, counts), torch.split(g, counts, 1), torch.split(beta, counts, 1))
    out = torch.cat([_one_span(layer, *part, rule) for part in parts], 1).transpose(0, 1)
    return functional.rms_norm(out, out.shape[-1:], layer.norm, layer.epsilon).flatten(1) * functional.silu(z)
