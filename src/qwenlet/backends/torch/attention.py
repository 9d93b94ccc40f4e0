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


def _normed_and_rotated(layer: AttentionLayer, x: Tensor, norm: Tensor | None, rotation: Tensor) -> Tensor:
    """Applies the head norm and the rotary embedding to [tokens, heads, size]."""
    if norm is not None:
        x = functional.rms_norm(x, x.shape[-1:], norm, layer.epsilon)
    half = layer.config.rotary_size // 2
    first = x[..., :half]
    second = x[..., half : 2 * half]
    cos = rotation[:, None, :half]
    sin = rotation[:, None, half:]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, x[..., 2 * half :]), -1)


def _as_stored(layer: AttentionLayer, k: Tensor, v: Tensor, rotation: Tensor) -> list[Tensor]:
    """The parts of `page_layout` for new tokens: [2, KV heads, tokens, size], and in 8 bits their scales."""
    shape = (len(k), layer.config.num_kv_heads, layer.config.head_size)
    keys = _normed_and_rotated(layer, k.view(shape), layer.k_norm, rotation)
    both = torch.stack((keys, v.view(shape))).transpose(1, 2)
    if layer.kv_type != "q8":
        return [both]
    scales = both.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return [(both / scales).round(), scales]


def _append(pages: list[list[Tensor]], start: int, parts: Sequence[Tensor]) -> None:
    """Writes new tokens into the pages, from position `start` on."""
    count = parts[0].shape[2]
    done = 0
    while done < count:
        page, offset = divmod(start + done, PAGE_TOKENS)
        taken = min(count - done, PAGE_TOKENS - offset)
        for view, part in zip(pages[page], parts):
            view[:, :, offset : offset + taken] = part[:, :, done : done + taken]
        done += taken


def _attend(pages: list[list[Tensor]], length: int, q: Tensor, causal: bool) -> Tensor:
    """Attends from q, [tokens, heads, size], to the first `length` tokens in the pages."""
    held, *scales = (torch.cat(views, 2)[:, :, :length] for views in zip(*pages[: pages_for(length)]))
    dtype = torch.float32 if q.device.type == "cpu" or held.dtype == torch.float32 else torch.float16
    if scales:
        held = held * scales[0]
    keys, values = held.to(dtype)[:, None]
    count, num_heads, size = q.shape
    num_kv_heads = keys.shape[1]
    # The queries that share a KV head count as more rows, so that keys and values are not repeated.
    rows = q.transpose(0, 1).reshape(1, num_kv_heads, -1, size).to(dtype)
    mask = None
    if causal and count > 1:
        mask = torch.ones(count, length, dtype=torch.bool, device=q.device).tril(length - count)
        mask = mask.repeat(num_heads // num_kv_heads, 1)
    with sdpa_kernel(ANY_LENGTH):
        attended = functional.scaled_dot_product_attention(rows, keys, values, mask)
    return attended.reshape(num_heads, count, size).transpose(0, 1)


def attention(
    layer: AttentionLayer, spans: Sequence[Span], q: Tensor | None, k: Tensor | None, v: Tensor | None, rotation: Tensor
) -> Tensor | None:
    """Implements `Ops.attention`, a span at a time."""
    config = layer.config
    layout = page_layout(config, layer.kv_type)
    new = [] if k is None or v is None else _as_stored(layer, k, v, rotation)
    if q is not None:
        with_gates = q.view(len(q), config.num_heads, -1, config.head_size)
        q = _normed_and_rotated(layer, with_gates[:, :, 0], layer.q_norm, rotation)
    results = []
    first = 0
    for span in spans:
        rows = slice(first, first + len(span.tokens))
        first = rows.stop
        pages = [layer_views(page, layout, layer.index) for page in span.state.pages]
        length = span.state.length
        if new:
            _append(pages, length, [part[:, :, rows] for part in new])
            length += len(span.tokens)
        if q is not None:
            results.append(_attend(pages, length, q[rows], causal=bool(new)))
    if q is None:
        return None
    attended = torch.cat(results).float()
    if config.gated:
        attended = attended * with_gates[:, :, 1].sigmoid()
    return attended.flatten(1)
