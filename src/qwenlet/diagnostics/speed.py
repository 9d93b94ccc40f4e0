"""Measures speed through the whole engine, and works out what this machine could do at best."""

import math
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from qwenlet.chat.options import Options
from qwenlet.chat.prompt import Prompt
from qwenlet.core.batch import PAGE_TOKENS
from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.errors import ContextError
from qwenlet.core.system import peak_memory
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.loading import ModelFacts
from qwenlet.runtime.settings import Settings

WARM_UP_TOKENS = 32


@dataclass(frozen=True)
class Workload:
    prefill_tokens: int
    decode_tokens: int  # for each stream
    depth: int = 0  # tokens that are in the context already
    streams: int = 1
    repeat: int = 1


@dataclass(frozen=True)
class Speed:
    """The medians of the runs, in tokens a second. The fields are the keys of `qwenlet bench --json`."""

    threads: int
    kernels: str
    read: float  # prefill
    read_limit: float
    generate: float  # decode, over all streams
    generate_limit: float
    outside_kernels: float  # the share of decoding that is spent in Python
    step_bytes: float
    peak_memory_bytes: int
    bandwidth: float  # bytes a second
    multiply_adds: float  # a second


@dataclass(frozen=True)
class Timing:
    prefill_seconds: float  # until every prompt is prefilled
    decode_seconds: float  # from then to the end
    decode_kernel_seconds: float


def timed_run(model: LoadedModel, prompts: Sequence[list[int]], num_tokens: int) -> Timing:
    """Generates `num_tokens` after each prompt, all at once, with the model's default sampling."""
    options = Options(max_tokens=num_tokens, ignore_eos=True, think_budget=-1, seed=0)
    prepared = [model.prepare_completion(Prompt(prompt, raw=True), options) for prompt in prompts]
    prepared = [replace(request, keep_reply=num_tokens == 1) for request in prepared]
    started = prefilled = time.perf_counter()
    prefill_kernel_seconds = 0.0
    with model.submit(prepared, {"progress"}) as submission:
        for _, event in submission:
            if event.kind == "progress":
                prefilled = time.perf_counter()
                prefill_kernel_seconds = model.stats().kernel_seconds
    decode_seconds = time.perf_counter() - prefilled
    return Timing(prefilled - started, decode_seconds, model.stats().kernel_seconds - prefill_kernel_seconds)


def measure(settings: Settings, work: Workload) -> Speed:
    """Loads a model, and times it without speculation on prompts of random tokens."""
    fixed = {"speculate": False, "prefix_cache": work.depth > 0, "max_streams": work.streams}
    with LoadedModel(settings.model_copy(update=fixed), MediaAccess()) as model:
        facts = model.facts
        prefills, decodes = _timings(model, work)
        peak = peak_memory()
        bandwidth, multiply_adds = model.measure_limits()
    prefill_limit = multiply_adds / _multiply_adds_per_token(facts.config)
    step_bytes = _bytes_per_step(facts, work)
    return Speed(
        threads=facts.threads,
        kernels=facts.kernels,
        read=work.prefill_tokens / statistics.median(run.prefill_seconds for run in prefills),
        read_limit=prefill_limit,
        generate=work.streams * work.decode_tokens / statistics.median(run.decode_seconds for run in decodes),
        generate_limit=min(work.streams * bandwidth / step_bytes, prefill_limit),
        outside_kernels=statistics.median(1 - run.decode_kernel_seconds / run.decode_seconds for run in decodes),
        step_bytes=step_bytes,
        peak_memory_bytes=peak,
        bandwidth=bandwidth,
        multiply_adds=multiply_adds,
    )


def _timings(model: LoadedModel, work: Workload) -> tuple[list[Timing], list[Timing]]:
    """The runs that time prefill, and those that time decode."""
    longest = work.depth + max(work.prefill_tokens, work.decode_tokens + 2)
    if longest >= model.facts.context:
        raise ContextError(longest, model.facts.context)
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(model.facts.num_tokens), k=count)

    prefix = tokens(work.depth)
    timed_run(model, [prefix or tokens(WARM_UP_TOKENS)], 1)  # fills the cache to the depth, or warms up
    prefills = [timed_run(model, [prefix + tokens(work.prefill_tokens)], 1) for _ in range(work.repeat)]
    decodes = []
    for _ in range(work.repeat):
        prompts = [prefix + tokens(2) for _ in range(work.streams)]
        decodes.append(timed_run(model, prompts, work.decode_tokens + 1))
    return prefills, decodes


def _multiply_adds_per_token(config: ModelConfig) -> float:
    """In the matrix products of the layers."""
    return sum(
        math.prod(shape) * config.share_used(name)
        for name, shape in config.tensor_shapes().items()
        if name.startswith("blk") and is_matrix(name, shape)
    )


def _bytes_per_step(facts: ModelFacts, work: Workload) -> float:
    """What one decode step reads: the weights but for unused experts, and each stream's state and KV cache."""
    config = facts.config
    unused = sum(size * (1 - config.share_used(name)) ** work.streams for name, size in facts.tensor_bytes.items())
    state = 4 * sum(config.recurrent) * config.delta.value_width * config.delta.key_size if config.delta else 0
    kv_cache = (work.depth + work.decode_tokens / 2) * facts.memory.page / PAGE_TOKENS
    return facts.memory.weights - unused + work.streams * (state + kv_cache)
