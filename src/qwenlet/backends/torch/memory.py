"""A page or a recurrent state on the device, and how a layer's share of it is laid out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qwenlet.core.batch import MAX_DRAFTS, PAGE_TOKENS, Memory
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.tensors import Bytes

Layout = Sequence[tuple[torch.dtype, tuple[int, ...]]]


class DeviceMemory:
    """Implements Memory."""

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self.address = data.data_ptr()
        self.views: dict[int, list[Tensor]] = {}  # by layer

    def bytes(self) -> Bytes:
        return self.data.to("cpu", copy=True).numpy()


def page_layout(config: AttentionConfig, kv_type: str) -> Layout:
    """Keys and values, and in 8 bits a scale for each."""
    shape = (2, config.num_kv_heads, PAGE_TOKENS)
    dtype = {"f32": torch.float32, "f16": torch.float16, "q8": torch.int8}[kv_type]
    layout = [(dtype, (*shape, config.head_size))]
    if kv_type == "q8":
        layout.append((torch.float32, (*shape, 1)))
    return layout


def state_layout(config: DeltaConfig) -> Layout:
    """The heads' matrices; each draft's key, corrected value and log of decay; the convolution's last inputs."""
    heads = config.num_value_heads
    keys = config.key_size
    values = config.value_size
    shapes = [(heads, keys, values), *((heads, MAX_DRAFTS, size) for size in (keys, values, 1))]
    return [(torch.float32, shape) for shape in (*shapes, (config.conv_width - 1 + MAX_DRAFTS, config.channels))]


def size_of(layout: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout)


def layer_offsets(layout: Layout, index: int) -> list[int]:
    """Where each part of a layer starts, in bytes."""
    return [index * size_of(layout) + size_of(layout[:part]) for part in range(len(layout))]


def layer_views(memory: Memory | None, layout: Layout, index: int) -> list[Tensor]:
    """The parts of one layer's share, as tensors that write through to the memory."""
    assert isinstance(memory, DeviceMemory)
    if index not in memory.views:
        sizes = [size_of([part]) for part in layout]
        parts = torch.split(memory.data[index * sum(sizes) :][: sum(sizes)], sizes)
        memory.views[index] = [part.view(dtype).view(shape) for part, (dtype, shape) in zip(parts, layout)]
    return memory.views[index]
