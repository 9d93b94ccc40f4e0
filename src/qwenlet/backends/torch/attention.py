"""Attention over pages, through SDPA."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from qwenlet.backends.torch.memory import layer_views, page_layout
from qwenlet.core.batch import PAGE_TOKENS, Span, pages_for
from qwenlet.core.ops import AttentionLayer

# Not cuDNN's, which makes a plan for each new length.
ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _prepared(layer: AttentionLayer, x: Tensor, norm: Tensor | None, rotation: Tensor) -> Tensor:
    """[tokens, heads, size], normed and rotated."""
    x = x if norm is None else functional.rms_norm(x, x.shape[-1:], norm, layer.epsilon)
    half = layer.config.rotary_size // 2
    first, second, cos, sin = x[..., :half], x[..., half : 2 * half], rotation[:, None, :half], rotation[:, None, half:]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, x[..., 2 * half :]), -1)


def _append(pages: list[list[Tensor]], start: int, parts: Sequence[Tensor]) -> None:
    done, count = 0, parts[0].shape[2]
    while done < count:
        page, offset = divmod(start + done, PAGE_TOKENS)
        taken = min(count - done, PAGE_TOKENS - offset)
        for view, part in zip(pages[page], parts):
            view[:, :, offset : offset + taken] = part[:, :, done : done + taken]
        done += taken


def _attend(pages: list[list[Tensor]], length: int, q: Tensor, causal: bool) -> Tensor:
    held, *scales = (torch.cat(views, 2)[:, :, :length] for views in zip(*pages[: pages_for(length)]))
    dtype = torch.float32 if q.device.type == "cpu" or held.dtype == torch.float32 else torch.float16
    keys, values = (held * scales[0] if scales else held).to(dtype)[:, None]
    count, num_heads, size = q.shape
    # The queries that share a KV head count as more rows, so that keys and values are not repeated.
    rows, mask = q.transpose(0, 1).reshape(1, keys.shape[1], -1, size).to(dtype), None
    if causal and count > 1:
        mask = torch.ones(count, length, dtype=torch.bool, device=q.device).tril(length - count)
        mask = mask.repeat(num_heads // keys.shape[1], 1)
    with sdpa_kernel(ANY_LENGTH):
        attended = functional.scaled_dot_product_attention(rows, keys, values, mask)
    return attended.reshape(num_heads, count, size).transpose(0, 1)


def attention(
    layer: AttentionLayer, spans: Sequence[Span], q: Tensor | None, k: Tensor | None, v: Tensor | None, rotation: Tensor
) -> Tensor | None:
    config, layout, parts = layer.config, page_layout(layer.config, layer.kv_type), []
    if k is not None and v is not None:
        shape = (len(k), config.num_kv_heads, config.head_size)
        parts = [torch.stack((_prepared(layer, k.view(shape), layer.k_norm, rotation), v.view(shape))).transpose(1, 2)]
        if layer.kv_type == "q8":
            scales = parts[0].abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            parts = [(parts[0] / scales).round(), scales]
    if q is not None:
        both = q.view(len(q), config.num_heads, -1, config.head_size)
        q, gate = _prepared(layer, both[:, :, 0], layer.q_norm, rotation), both[:, :, -1]
    first, results = 0, []
    for span in spans:
        rows, first = slice(first, first + len(span.tokens)), first + len(span.tokens)
        pages = [layer_views(page, layout, layer.index) for page in span.state.pages]
        if parts:
            _append(pages, span.state.length, [part[:, :, rows] for part in parts])
        if q is not None:
            results.append(_attend(pages, span.state.length + len(span.tokens) * bool(parts), q[rows], bool(parts)))
    if q is None:
        return None
    attended = torch.cat(results).float()
    return (attended * gate.sigmoid() if config.gated else attended).flatten(1)
