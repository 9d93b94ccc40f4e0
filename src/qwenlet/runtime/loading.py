"""Puts a model's parts together: its weights, caches, engine and chat layer."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

from qwenlet.backends.devices import open_backend
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.cache.disk import DiskCache
from qwenlet.cache.pool import Pool
from qwenlet.cache.prefix import PrefixCache
from qwenlet.chat.attachments import AttachmentDecoder
from qwenlet.chat.preparer import RequestPreparer
from qwenlet.chat.prompt import PromptBuilder
from qwenlet.checkpoint.adapter import WEIGHTS as ADAPTER_WEIGHTS
from qwenlet.checkpoint.adapter import Adapter, open_adapter
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.templates import needs_own_template, notice_unused_template
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import RequestError
from qwenlet.core.ops import Backend
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.vision import VisionCheckpoint
from qwenlet.engine.loop import Engine
from qwenlet.engine.scheduler import Scheduler
from qwenlet.engine.speculation import Speculator
from qwenlet.hub.locate import DownloadOptions, locate, open_vision
from qwenlet.media.sources import MediaAccess
from qwenlet.model.decoder import Decoder
from qwenlet.model.vision import VisionTower
from qwenlet.runtime.budget import MemoryBudget, cache_budget, least_bytes
from qwenlet.runtime.memory import MemoryPlan, plan_memory
from qwenlet.runtime.settings import Settings
from qwenlet.runtime.weights import low_rank_pairs, runnable_checkpoint

_cpu_backends = WeakKeyDictionary[Backend, Backend]()


@dataclass(frozen=True)
class ModelFacts:
    """What stays the same while a model is loaded."""

    config: ModelConfig
    context: int  # the most tokens in a prompt and its reply: `config.context`, or fewer if the cache holds fewer
    memory: MemoryPlan
    tensor_bytes: Mapping[str, int]  # by the tensor's name
    num_tokens: int  # that can be generated; the rest of the vocabulary pads the embedding
    is_base: bool  # it has no chat format
    kernels: str  # what does the arithmetic, for people
    threads: int


@dataclass(frozen=True)
class EngineStats:
    """What a model's engine is doing now, and has done so far."""

    num_running: int
    num_waiting: int
    cache_bytes: int
    num_drafted: int
    num_accepted: int
    kernel_seconds: float


class LazyTower:
    """Loads a model's vision tower at its first picture. Safe from any thread."""

    def __init__(self, load: Callable[[], VisionTower]) -> None:
        self._load = load
        self._tower: VisionTower | None = None
        self._loading = threading.Lock()

    def get(self) -> VisionTower:
        """Returns the tower, downloading and loading it if this is the first call."""
        with self._loading:
            if not self._tower:
                self._tower = self._load()
            return self._tower

    def checkpoint(self) -> VisionCheckpoint:
        """The tower's checkpoint, which says how large pictures are made."""
        return self.get().checkpoint


@dataclass(frozen=True)
class ModelParts:
    """A model whose engine has not started. Nothing in it refers back to it, so dropping it frees the memory."""

    engine: Engine
    preparer: RequestPreparer
    tower: LazyTower
    facts: ModelFacts


def assemble(settings: Settings, access: MediaAccess, backend: Backend | None = None) -> ModelParts:
    """Downloads, quantizes and loads a model. Models that are given the same backend share its threads."""
    backend = backend or open_backend(settings.device, settings.threads)
    if settings.mmproj and not settings.mmproj.is_file():
        raise RequestError(f"There is no file {settings.mmproj}. Check --mmproj.")
    adapter = open_adapter(settings.adapter) if settings.adapter else None
    memory = MemoryBudget(settings, backend)
    path = locate(settings.model, settings.quant, settings.source, DownloadOptions(before_download=memory.require_for))
    _notice_unused(path, settings)
    checkpoint = runnable_checkpoint(path, settings, adapter)
    config = checkpoint.config

    plan = plan_memory(backend, checkpoint, settings.kv_type)
    needed = least_bytes(plan)
    free = backend.free_bytes()
    if needed > free and memory.may_leave_gpu:
        notice(f"Running on the CPU: the model needs {human_bytes(needed)}, and the GPU has {human_bytes(free)} free.")
        return assemble(settings.model_copy(update={"device": "cpu"}), access, _cpu_beside(backend))
    memory.require(needed)
    try:
        decoder, tokenizer = _load_weights(backend, checkpoint, settings, adapter)
    except MemoryError:
        raise memory.too_large(needed) from None

    budget = cache_budget(settings, backend, plan, config.context, free)
    pool = Pool(backend, plan.page, plan.state, budget, plan.mirror)
    cache = PrefixCache(pool, _disk_cache(backend, pool, checkpoint, settings, adapter), settings.prefix_cache)
    scheduler = Scheduler(pool, cache, settings.max_streams)
    speculator = Speculator(decoder, tokenizer.scripts) if settings.speculate else None
    prompter = _prompter(checkpoint, tokenizer, settings)
    num_tokens = min(tokenizer.num_tokens, config.vocab_size)
    engine = Engine(decoder, pool, cache, scheduler, speculator, config.context, num_tokens)
    facts = _facts(backend, checkpoint, plan, prompter, engine.longest_sequence, num_tokens)
    tower = LazyTower(partial(_load_tower, backend, path, settings, config.hidden_size, adapter))
    attachments = AttachmentDecoder(tower.checkpoint, config.context, access)
    preparer = RequestPreparer(config, prompter, attachments, checkpoint.sampling, engine.check)
    return ModelParts(engine, preparer, tower, facts)


def fetch(settings: Settings, backend: Backend) -> Path:
    """Returns the path of a model of any kind. One that is not here is downloaded, unless it cannot fit in memory."""
    fetching = DownloadOptions(encoders=True, before_download=MemoryBudget(settings, backend).require_for)
    return locate(settings.model, settings.quant, settings.source, fetching)


def predict_memory(settings: Settings, backend: Backend) -> MemoryPlan:
    """What a model will need, from the headers of its files. It is downloaded if need be, but not loaded."""
    adapter = open_adapter(settings.adapter) if settings.adapter else None
    checkpoint = runnable_checkpoint(fetch(settings, backend), settings, adapter, quantize=False)
    return plan_memory(backend, checkpoint, settings.kv_type)


def _cpu_beside(gpu: Backend) -> Backend:
    """One backend for all the models that are too large for this GPU, so that they share threads and a budget."""
    if gpu not in _cpu_backends:
        _cpu_backends[gpu] = open_backend("cpu", gpu.threads)
    return _cpu_backends[gpu]


def _notice_unused(path: Path, settings: Settings) -> None:
    """Says what the user may expect to be applied, and is not."""
    if not settings.adapter and (path / ADAPTER_WEIGHTS).exists():
        notice("%s also holds an adapter, which is not applied. To apply it, name the folder with --adapter.", path)


def _load_weights(
    backend: Backend, checkpoint: Checkpoint, settings: Settings, adapter: Adapter | None
) -> tuple[Decoder, Tokenizer]:
    """Loads the weights and the tokenizer at once: the first releases the GIL, which the second needs."""
    low_rank = low_rank_pairs(adapter, checkpoint.config, settings.exact) if adapter else {}
    with ThreadPoolExecutor(1) as executor:
        decoder = executor.submit(Decoder, backend, checkpoint.config, checkpoint.tensors, settings.kv_type, low_rank)
        tokenizer = checkpoint.load_tokenizer()
        return decoder.result(), tokenizer


def _load_tower(backend: Backend, path: Path, settings: Settings, width: int, adapter: Adapter | None) -> VisionTower:
    checkpoint = open_vision(path, settings.mmproj, width)
    if adapter:
        checkpoint = adapter.with_vision_merged(checkpoint)
    return VisionTower(backend, checkpoint, None if settings.exact or settings.exact_vision else quantize_rows)


def _prompter(checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings) -> PromptBuilder:
    use_template = settings.file_template or needs_own_template(checkpoint)
    if not use_template:
        notice_unused_template(checkpoint)
    return PromptBuilder(tokenizer, checkpoint.config, checkpoint.chat_template, use_template)


def _disk_cache(
    backend: Backend, pool: Pool, checkpoint: Checkpoint, settings: Settings, adapter: Adapter | None
) -> DiskCache | None:
    """The saved prefixes of this model, which hold for any context length."""
    if not (settings.cache_dir and settings.prefix_cache):
        return None
    config = checkpoint.config
    any_context = replace(checkpoint, config=replace(config, context=1))
    identity = [any_context.fingerprint(), settings.kv_type, backend.layout]
    if adapter:
        identity.append(adapter.fingerprint)
    hidden_size = config.hidden_size if config.has_mtp else 0
    limit_bytes = settings.cache_dir_size
    return DiskCache(settings.cache_dir, limit_bytes, " ".join(identity), pool, hidden_size, settings.cache_openings)


def _facts(
    backend: Backend, checkpoint: Checkpoint, plan: MemoryPlan, prompter: PromptBuilder, context: int, num_tokens: int
) -> ModelFacts:
    return ModelFacts(
        config=checkpoint.config,
        context=context,
        memory=plan,
        tensor_bytes={name: tensor.size_bytes for name, tensor in checkpoint.tensors.items()},
        num_tokens=num_tokens,
        is_base=prompter.is_base,
        kernels=backend.description,
        threads=backend.threads,
    )
