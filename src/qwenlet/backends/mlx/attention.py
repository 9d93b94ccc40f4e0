"""Attention through MLX's fused kernel.

That kernel needs a sequence's keys and values in one array each, and pages are apart so that sequences can share
them. So a running sequence has a mirror of its pages. New tokens are written to both, in place, and the whole is
copied only when the sequence starts or gains a page.
"""

import weakref
from dataclasses import dataclass, field
from typing import cast

import mlx.core as mx

from qwenlet.backends.mlx.memory import ArrayMemory, Layout
from qwenlet.core.batch import PAGE_TOKENS, SequenceState, Span
from qwenlet.core.config import AttentionConfig
from qwenlet.core.ops import AttentionLayer

KV_TYPES = {"f32": mx.float32, "f16": mx.float16, "q8": mx.int8}
FUSED_FROM_TOKENS = 4096  # below it, MLX's own choice is the faster, and its scores take little memory


def page_layout(config: AttentionConfig, kv_type: str) -> Layout:
    """Keys and values, and in 8 bits a scale for each."""
    shape = (2, config.num_kv_heads, PAGE_TOKENS)
    layout = [(KV_TYPES[kv_type], (*shape, config.head_size))]
    if kv_type == "q8":
        layout.append((mx.float32, (*shape, 1)))
    return layout


@dataclass(eq=False)
class Mirror:
    """The contents of a sequence's pages, as keys and values of [1, KV heads, tokens, size] for each layer."""

    serials: list[int] = field(default_factory=list)  # of those pages
    layers: dict[int, list[mx.array]] = field(default_factory=dict)


class Mirrors:
    """Keeps each sequence's mirror for as long as its state lives, which is how long the pool counts it."""

    def __init__(self) -> None:
        self._mirrors: dict[int, Mirror] = {}  # by the `id` of the list of pages

    def of(self, state: SequenceState) -> Mirror:
        """The list of pages stands for the sequence, since the copies of a state that draft share it."""
        key = id(state.pages)
        serials = [page.serial for page in cast(list[ArrayMemory], state.pages)]
        mirror = self._mirrors.get(key)
        if not mirror:
            weakref.finalize(state, self._mirrors.pop, key, None)
        if not mirror or mirror.serials != serials[: len(mirror.serials)]:
            mirror = self._mirrors[key] = Mirror()
        mirror.serials = serials
        return mirror


def _as_floats(parts: list[mx.array]) -> mx.array:
    """Stored keys and values, as the kernel takes them."""
    held, *scales = parts
    return (held * scales[0]).astype(mx.float16) if scales else held


def _mirrored(layer: AttentionLayer, mirror: Mirror, pages: list[list[mx.array]]) -> list[mx.array]:
    """The layer's keys and values in the mirror, after adding the pages that it lacks."""
    held = mirror.layers.get(layer.index)
    num_held = held[0].shape[2] // PAGE_TOKENS if held else 0
    if held and num_held == len(pages):
        return held
    new = [_as_floats(page) for page in pages[num_held:]]
    joined = []
    for part in range(2):
        earlier = [held[part]] if held else []
        joined.append(mx.concatenate([*earlier, *(page[part][None] for page in new)], 2))
    mirror.layers[layer.index] = joined
    return joined


def _normed_and_rotated(layer: AttentionLayer, x: mx.array, norm: mx.array | None, rotation: mx.array) -> mx.array:
    """Applies the head norm and the rotary embedding to [tokens, heads, size]."""
    if norm is not None:
        x = mx.fast.rms_norm(x, norm, layer.epsilon)
    half = layer.config.rotary_size // 2
    first = x[..., :half]
    second = x[..., half : 2 * half]
    cos = rotation[:, None, :half]
    sin = rotation[:, None, half:]
    return mx.concatenate([first * cos - second * sin, second * cos + first * sin, x[..., 2 * half :]], -1)


def _as_stored(layer: AttentionLayer, k: mx.array, v: mx.array, rotation: mx.array) -> list[mx.array]:
    """The parts of `page_layout` for new tokens."""
    shape = (len(k), layer.config.num_kv_heads, layer.config.head_size)
    keys = _normed_and_rotated(layer, k.reshape(shape), layer.k_norm, rotation)
    both = mx.stack([keys, v.reshape(shape)]).swapaxes(1, 2)
    if layer.kv_type != "q8":
        return [both.astype(KV_TYPES[layer.kv_type])]
    scales = mx.maximum(mx.abs(both).max(-1, keepdims=True), 1e-30) / 127
    return [mx.round(both / scales).astype(mx.int8), scales]


def _append(pages: list[list[mx.array]], held: list[mx.array], start: int, parts: list[mx.array]) -> None:
    """Writes new tokens into the pages and their mirror, from position `start` on."""
    count = parts[0].shape[2]
    for array, new in zip(held, _as_floats(parts)):
        array[:, :, start : start + count] = new[None]
    done = 0
    while done < count:
        page, offset = divmod(start + done, PAGE_TOKENS)
        taken = min(count - done, PAGE_TOKENS - offset)
        for array, part in zip(pages[page], parts):
            array[:, :, offset : offset + taken] = part[:, :, done : done + taken]
        done += taken


def must_fuse(queries: mx.array, keys: mx.array, on_gpu: bool) -> bool:
    """Whether to insist on the fused kernel, which MLX passes over for more than 8 queries with heads of 256.

    Its other way holds a score for each head, query and key: 8 KiB for each token of the 4B's context, several times
    over. Insisting is an error where there is no such kernel, as on the CPU.
    """
    _, _, num_queries, head_size = queries.shape
    is_passed_over = num_queries > 8 and head_size == 256 and keys.dtype == mx.float16
    return on_gpu and is_passed_over and keys.shape[2] >= FUSED_FROM_TOKENS


def _attend(held: list[mx.array], length: int, q: mx.array, causal: bool) -> mx.array:
    """Attends from q, [tokens, heads, size], to the first `length` keys and values."""
    keys, values = (array[:, :, :length] for array in held)
    queries = q.swapaxes(0, 1)[None].astype(keys.dtype)
    mask = "causal" if causal and len(q) > 1 else None
    fused = must_fuse(queries, keys, on_gpu=mx.default_device() == mx.gpu)
    attended = mx.fast.scaled_dot_product_attention(
        queries, keys, values, scale=q.shape[-1] ** -0.5, mask=mask, force_fused=fused
    )
    return attended[0].swapaxes(0, 1)


def attention(
    layer: AttentionLayer,
    spans: list[tuple[Span, Mirror]],
    q: mx.array | None,
    k: mx.array | None,
    v: mx.array | None,
    rotation: mx.array,
    changed: list[list[mx.array]],
) -> mx.array | None:
    """Implements `Ops.attention`, a span at a time. It adds to `changed` the arrays that must be computed."""
    config = layer.config
    layout = page_layout(config, layer.kv_type)
    new = [] if k is None or v is None else _as_stored(layer, k, v, rotation)
    if q is not None:
        with_gates = q.reshape(len(q), config.num_heads, -1, config.head_size)
        q = _normed_and_rotated(layer, with_gates[:, :, 0], layer.q_norm, rotation)
    results = []
    first = 0
    for span, mirror in spans:
        rows = slice(first, first + len(span.tokens))
        first = rows.stop
        pages = [page.layer(layout, layer.index) for page in cast(list[ArrayMemory], span.state.pages)]
        held = _mirrored(layer, mirror, pages)
        length = span.state.length
        changed += [held, *pages]
        if new:
            _append(pages, held, length, [part[:, :, rows] for part in new])
            length += len(span.tokens)
        if q is not None:
            results.append(_attend(held, length, q[rows], causal=bool(new)))
    if q is None:
        return None
    attended = mx.concatenate(results).astype(mx.float32)
    if config.gated:
        attended = attended * mx.sigmoid(with_gates[:, :, 1])
    return attended.flatten(1)
