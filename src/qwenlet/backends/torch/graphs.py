"""Decode steps, as CUDA graphs. A step is hundreds of short kernels, which Python is slow to launch."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

MAX_TOKENS = 32  # a graph keeps its logits, 1 MB a token
MAX_GRAPHS = 16

Step = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Graphs:
    """Captures a step the second time that it runs, and replays it from then on.

    A step may depend on nothing but its inputs, so their shapes say which graph it is.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        self._seen: set[object] = set()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor], Sequence[Tensor]]] = {}  # oldest first

    def run(self, step: Step, arrays: Sequence[np.ndarray]) -> Sequence[Tensor]:
        """Runs the step on these inputs. The results are valid until the next call."""
        key = tuple(array.shape for array in arrays)
        if key in self._graphs:
            graph, inputs, outputs = self._graphs.pop(key)
            self._graphs[key] = graph, inputs, outputs  # as the newest
            for tensor, array in zip(inputs, arrays):
                tensor.copy_(torch.from_numpy(array), non_blocking=True)
        else:
            inputs = [torch.from_numpy(array).to(self._device) for array in arrays]
            if key not in self._seen:  # this run compiles the kernels, which a capture must not do
                outputs = step(inputs)
                self._seen.add(key)
                return outputs
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, "thread_local")  # another thread may be loading weights
                try:
                    outputs = step(inputs)
                finally:
                    graph.capture_end()
            self._graphs[key] = graph, inputs, outputs
            if len(self._graphs) > MAX_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        graph.replay()
        return outputs
