"""Puts a model together: its files, weights, cache, engine and chat layer."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from qwenlet.backends.devices import asked_for, open_backend
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.cache.disk import DiskCache
from qwenlet.cache.pool import Pool
from qwenlet.cache.prefix import PrefixCache
from qwenlet.chat.prompt import Prompter
from qwenlet.chat.service import ChatService
from qwenlet.checkpoint.adapter import Adapter, open_adapter
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.locate import locate, open_checkpoint
from qwenlet.checkpoint.vision import open_vision
from qwenlet.core.batch import pages_for
from qwenlet.core.config import KV_TYPES, ModelConfig
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.ops import Backend
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.tensors import F16, F32, StoredTensor
from qwenlet.engine.loop import Engine
from qwenlet.engine.sampling import require_number
from qwenlet.engine.scheduler import CHUNK_TOKENS, Scheduler, fallback_marks
from qwenlet.engine.speculation import Speculator
from qwenlet.model.decoder import DRAFT_HEAD_ROWS, Decoder, sequence_bytes
from qwenlet.model.vision import VisionTower
from qwenlet.quantize import convert
from qwenlet.quantize.recipes import RECIPES, default_recipe

LONGEST_YARN_CONTEXT = 1_010_000
QUANTS = (*RECIPES, "none")


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `qwenlet.load`. docs/python.md explains them."""

    quant: str | None = None
    threads: int | None = None
    context: int | None = None
    kv_cache: str | None = None
    speculate: bool = True
    prefix_cache: bool = True
    cache_memory: int | None = None
    cache_dir: str | PathLike[str] | None = None
    cache_dir_size: int = 10 * 10**9
    max_streams: int = 16
    file_template: bool = False
    source: str | None = None
    mmproj: str | PathLike[str] | None = None
    adapter: str | PathLike[str] | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("quant", QUANTS), ("kv_cache", KV_TYPES)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value).lower())
                if getattr(self, name) not in choices:
                    raise RequestError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        for name in ("context", "cache_memory", "cache_dir_size", "max_streams"):
            if getattr(self, name) is not None:
                require_number(name, getattr(self, name), 1, math.inf, whole=True)

    @property
    def kv_type(self) -> str:
        return self.kv_cache or ("f32" if self.quant == "none" else "f16")


@dataclass(frozen=True)
class MemoryPlan:
    weights: int
    runtime: int  # Python, the tokenizer and one step's activations
    page: int
    state: int

    def sequence(self, num_tokens: int) -> int:
        return self.state + pages_for(num_tokens) * self.page

    def conversation(self, num_tokens: int) -> int:
        """Everything, for one prompt of this length. The allocator keeps what tokenizing it took, 600 bytes a token."""
        return self.weights + self.runtime + self.sequence(num_tokens) + self.snapshots(num_tokens) + 600 * num_tokens

    def snapshots(self, num_tokens: int) -> int:
        """What the prefix cache adds when one prompt of this length is read."""
        return self.state * (2 + len(fallback_marks(0, num_tokens)))


def plan_memory(backend: Backend, checkpoint: Checkpoint, kv_type: str) -> MemoryPlan:
    config = checkpoint.config
    weights = sum(t.size_bytes for name, t in checkpoint.tensors.items() if config.tied or name != "token_embd")
    activations = 4 * CHUNK_TOKENS * (6 * config.ffn_size + 8 * config.hidden_size)
    if config.experts:
        activations += 8 * CHUNK_TOKENS * config.experts.num_used * (config.hidden_size + config.experts.ffn_size)
    if config.has_mtp:
        weights += min(DRAFT_HEAD_ROWS, config.vocab_size) * checkpoint.tensors[config.head_name].row_bytes
    runtime = 90 * 10**6 + 700 * config.vocab_size + activations + backend.threads * 10**6
    return MemoryPlan(weights, runtime, *sequence_bytes(backend, config, kv_type))


def _with_context(config: ModelConfig, context: int | None) -> ModelConfig:
    if context is None or context <= config.context:
        return replace(config, context=context or config.context)
    longest = min(LONGEST_YARN_CONTEXT, 4 * config.rope.trained_context) if config.architecture != "llama" else 0
    if context > longest:
        raise RequestError(
            f"The context is set to {context:,}, and this model allows {max(longest, config.context):,}."
        )
    factor = 2.0 if context <= 2 * config.rope.trained_context else 4.0
    return replace(config, context=context, rope=replace(config.rope, yarn_factor=factor))


def prepare(
    backend: Backend, path: Path, settings: Settings, quantize: bool = True, adapter: Adapter | None = None
) -> Checkpoint:
    """The checkpoint as it will run. Without `quantize`, a conversion is only planned."""
    checkpoint = open_checkpoint(path)
    config = _with_context(checkpoint.config, settings.context)
    if not path.is_dir():
        checkpoint = convert.with_tuned_types(checkpoint)
    elif settings.quant != "none":
        recipe = settings.quant or default_recipe(config)
        checkpoint = (
            convert.cached(checkpoint, recipe, backend.threads) if quantize else convert.planned(checkpoint, recipe)
        )
    checkpoint = replace(checkpoint, config=config)
    if adapter and adapter.mtp_head:
        checkpoint = adapter.with_mtp_head(checkpoint)
        if settings.quant != "none":
            head = {
                n: t
                for n, t in convert.planned(checkpoint, "q8_0").tensors.items()
                if n.startswith(f"blk.{config.num_layers}.")
            }
            checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, **head})
    return checkpoint if settings.speculate else checkpoint.without_mtp()


def assemble(name: str, settings: Settings) -> ChatService:
    """The engine's thread is not started yet."""
    backend = open_backend(settings.device, settings.threads)
    if settings.mmproj and not Path(settings.mmproj).expanduser().is_file():
        raise RequestError(f"There is no file {settings.mmproj}. Check --mmproj.")
    adapter = open_adapter(Path(settings.adapter)) if settings.adapter else None
    path = locate(name, settings.quant, settings.source)
    if settings.quant not in (None, "none") and not path.is_dir() and str(settings.quant) not in path.name.lower():
        notice("%s runs as it is: --quant applies to safetensors.", path.name)
    checkpoint = prepare(backend, path, settings, adapter=adapter)
    precision = F32 if settings.quant == "none" else F16
    low_rank = {
        name: (
            convert.converted(name, StoredTensor.of(a), precision),
            convert.converted(name, StoredTensor.of(b), precision),
        )
        for name, (a, b) in (adapter.for_text(checkpoint.config) if adapter else {}).items()
    }
    config, plan, available = (
        checkpoint.config,
        plan_memory(backend, checkpoint, settings.kv_type),
        backend.free_bytes(),
    )
    needed = plan.weights + plan.runtime + plan.sequence(1)
    on_gpu = backend.is_gpu
    where = "the GPU's " * on_gpu
    too_large = ResourceError(
        f"The model needs {human_bytes(needed)} of {where}memory, and {human_bytes(available)} are free. "
        f"Close other programs, or choose a smaller size or --quant q4_k_m{' or --device cpu' * on_gpu}."
    )
    if needed > available and backend.layout != "native" and asked_for(settings.device) == "auto":
        notice(
            "Running on the CPU: the model needs %s, and the GPU has %s free.", *map(human_bytes, (needed, available))
        )
        return assemble(name, replace(settings, device="cpu"))
    if needed > available:
        raise too_large
    try:
        with ThreadPoolExecutor(1) as pool:  # reading weights releases the GIL, which the tokenizer needs
            building = pool.submit(Decoder, backend, config, checkpoint.tensors, settings.kv_type, low_rank)
            tokenizer = checkpoint.load_tokenizer()
            decoder = building.result()
    except MemoryError:
        raise too_large from None

    spare = available - plan.weights - plan.runtime
    budget = settings.cache_memory or max(spare // 2, min(plan.sequence(config.context), spare))
    memory = Pool(backend, plan.page, plan.state, budget)
    disk = None
    if settings.cache_dir and settings.prefix_cache:
        identity = f"{replace(checkpoint, config=replace(config, context=1)).fingerprint()} {settings.kv_type}"
        identity += f" {backend.layout}"
        identity += f" {adapter.fingerprint}" if adapter else ""
        hidden_size = config.hidden_size if config.has_mtp else 0
        disk = DiskCache(Path(settings.cache_dir).expanduser(), settings.cache_dir_size, identity, memory, hidden_size)
    cache = PrefixCache(memory, disk, settings.prefix_cache)
    num_tokens = min(tokenizer.num_tokens, config.vocab_size)
    speculator = Speculator(decoder, tokenizer.scripts) if settings.speculate else None
    scheduler = Scheduler(memory, cache, settings.max_streams)
    engine = Engine(decoder, memory, cache, scheduler, speculator, config.context, num_tokens)
    prompter = Prompter(tokenizer, config, checkpoint.chat_template, settings.file_template)

    def load_tower() -> VisionTower:
        mmproj = Path(settings.mmproj).expanduser() if settings.mmproj else None
        tower = open_vision(path, mmproj, config.hidden_size)
        return VisionTower(
            backend,
            adapter.with_vision_merged(tower) if adapter else tower,
            None if settings.quant == "none" else quantize_rows,
        )

    return ChatService(engine, prompter, load_tower, checkpoint.sampling)
