"""Measures speed through the whole engine, and works out what this machine could do at best."""

import math
import queue
import random
import statistics
import time
from typing import Any

from qwenlet.api import Model
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Event
from qwenlet.chat.service import ChatService
from qwenlet.checkpoint.locate import locate
from qwenlet.core.batch import PAGE_TOKENS
from qwenlet.core.config import is_matrix
from qwenlet.core.errors import ContextError
from qwenlet.core.system import peak_memory
from qwenlet.runtime.loading import Settings, assemble, plan_memory, prepare


def timed_run(service: ChatService, prompts: list[list[int]], num_tokens: int) -> tuple[float, float, float]:
    """Seconds until every prompt is read, seconds from then to the end, and how many of those were in kernels."""
    backend, finished = service.engine.decoder.backend, queue.SimpleQueue[Event | Exception]()
    clocks = {}

    def sink(item: Event | Exception) -> None:
        if isinstance(item, Exception) or item.reply:
            clocks["end"] = time.perf_counter(), backend.kernel_seconds
            finished.put(item)
        elif item.kind == "progress":
            clocks["read"] = time.perf_counter(), backend.kernel_seconds

    options = Options(max_tokens=num_tokens, ignore_eos=True, think_budget=-1, seed=0)
    requests = [service.complete(prompt, options, sink) for prompt in prompts]
    start = time.perf_counter()
    for request in requests:
        request.keep_reply = num_tokens == 1
    service.engine.submit(*requests)
    for _ in requests:
        if isinstance(item := finished.get(), Exception):
            raise item
    return clocks["read"][0] - start, clocks["end"][0] - clocks["read"][0], clocks["end"][1] - clocks["read"][1]


def measure(
    name: str, flags: dict[str, Any], read: int, generate: int, depth: int, streams: int, repeat: int
) -> dict[str, Any]:
    """Prompts are random tokens. Sampling is the model's default, and its time counts."""
    settings = Settings(**flags, speculate=False, prefix_cache=depth > 0, max_streams=streams)
    service, rng = assemble(name, settings), random.Random(0)
    config, backend = service.engine.decoder.config, service.engine.decoder.backend
    checkpoint = prepare(backend, locate(name, settings.quant, settings.source), settings, quantize=False)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(min(service.tokenizer.num_tokens, config.vocab_size)), k=count)

    if depth + max(read, generate + 2) >= config.context:
        raise ContextError(depth + max(read, generate + 2), config.context)
    with Model(service):
        prefix = tokens(depth)
        timed_run(service, [prefix or tokens(32)], 1)  # fills the cache to the depth, or warms up
        reading = [timed_run(service, [prefix + tokens(read)], 1)[0] for _ in range(repeat)]
        runs = [timed_run(service, [prefix + tokens(2) for _ in range(streams)], generate + 1) for _ in range(repeat)]
    peak, plan = peak_memory(), plan_memory(backend, checkpoint, settings.kv_type)
    bandwidth, multiply_adds = backend.measure_limits()

    shapes = config.tensor_shapes().items()
    layer_weights = sum(
        math.prod(shape) * config.share_used(name)
        for name, shape in shapes
        if name.startswith("blk") and is_matrix(name, shape)
    )
    delta = config.delta
    state_bytes = 4 * sum(config.recurrent) * delta.value_width * delta.key_size if delta else 0
    idle_bytes = sum(t.size_bytes * (1 - config.share_used(name)) ** streams for name, t in checkpoint.tensors.items())
    step_bytes = plan.weights - idle_bytes + streams * (state_bytes + (depth + generate / 2) * plan.page / PAGE_TOKENS)
    return {
        "threads": backend.threads,
        "kernels": backend.description,
        "read": read / statistics.median(reading),
        "read_limit": multiply_adds / layer_weights,
        "generate": streams * generate / statistics.median(run[1] for run in runs),
        "generate_limit": streams * min(bandwidth / step_bytes, multiply_adds / layer_weights / streams),
        "outside_kernels": statistics.median(1 - run[2] / run[1] for run in runs),
        "step_bytes": step_bytes,
        "peak_memory_bytes": peak,
        "bandwidth": bandwidth,
        "multiply_adds": multiply_adds,
    }
