"""Turns a model's files into the weights that will run: quantized, with the adapter and the context applied."""

from dataclasses import replace
from pathlib import Path

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint.adapter import Adapter
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.embedder import holds_embedder
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import RequestError
from qwenlet.core.system import default_threads
from qwenlet.core.tensors import F16, F32, StoredTensor
from qwenlet.hub.catalog import find_local, note_pulled_name
from qwenlet.hub.locate import DownloadOptions, locate, open_checkpoint, open_vision
from qwenlet.hub.names import SIZES
from qwenlet.quantize import convert
from qwenlet.quantize.cache import cached, cached_in_tuned_types
from qwenlet.quantize.convert import default_recipe
from qwenlet.runtime.budget import MemoryBudget
from qwenlet.runtime.settings import Settings

LONGEST_YARN_CONTEXT = 1_010_000


def pull_model(name: str | None, quant: str | None, source: str | None, vision: bool) -> Path:
    """Downloads or updates a model or an embedder, quantizes it if it needs that, and returns where it is."""
    settings = Settings.of({"model": name, "quant": quant, "source": source})
    budget = MemoryBudget(settings, NativeBackend(1))
    options = DownloadOptions(update=True, encoders=True, before_download=budget.warn_for)
    before = find_local(settings.model, settings.source)
    path = locate(settings.model, settings.quant, settings.source, options)
    if not (settings.preset or quant or settings.model.lower().partition(":")[0] in SIZES):
        note_pulled_name(settings.model, settings.source, before)
    if not holds_embedder(path):
        checkpoint = runnable_checkpoint(path, settings)
        if vision:
            open_vision(path, settings.mmproj, checkpoint.config.hidden_size)
    elif quant or vision:
        raise RequestError(f"{settings.model} is here now. It is an embedder, so leave out --quant and --vision.")
    return path


def runnable_checkpoint(
    path: Path, settings: Settings, adapter: Adapter | None = None, quantize: bool = True
) -> Checkpoint:
    """Opens the checkpoint as it will run. Without `quantize`, a quantized copy is planned but not written."""
    checkpoint = open_checkpoint(path)
    config = _with_context(checkpoint.config, settings.context)
    threads = settings.threads or default_threads()
    if not path.is_dir():
        checkpoint = cached_in_tuned_types(checkpoint, threads) if quantize else convert.with_tuned_types(checkpoint)
    elif not settings.exact:
        recipe = settings.quant or default_recipe(config)
        checkpoint = cached(checkpoint, recipe, threads) if quantize else convert.planned(checkpoint, recipe)
    checkpoint = replace(checkpoint, config=config)
    if adapter:
        checkpoint = adapter.with_template(checkpoint)
    if adapter and adapter.mtp_head:
        checkpoint = adapter.with_mtp_head(checkpoint)
        if not settings.exact:
            checkpoint = _with_quantized_mtp_head(checkpoint)
    return checkpoint if settings.speculate else checkpoint.without_mtp()


def low_rank_pairs(adapter: Adapter, config: ModelConfig, exact: bool) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """LoRA's matrices A and B, for each matrix of the text model that the adapter changes."""
    precision = F32 if exact else F16
    pairs = {}
    for name, (a, b) in adapter.for_text(config).items():
        stored_a = convert.converted(name, StoredTensor.of(a), precision)
        stored_b = convert.converted(name, StoredTensor.of(b), precision)
        pairs[name] = stored_a, stored_b
    return pairs


def longest_context(config: ModelConfig) -> int:
    """The most tokens that a model can be given, with YaRN if it has that."""
    if config.architecture == "llama":
        return config.context
    return max(config.context, min(LONGEST_YARN_CONTEXT, 4 * config.rope.trained_context))


def _with_context(config: ModelConfig, context: int | None) -> ModelConfig:
    """Shortens the model's context, or lengthens it with YaRN."""
    if context is None:
        return config
    if context <= config.context:
        return replace(config, context=context)
    longest = longest_context(config)
    if context > longest:
        raise RequestError(f"The context is set to {context:,}, and this model allows {longest:,}.")
    factor = 2.0 if context <= 2 * config.rope.trained_context else 4.0
    return replace(config, context=context, rope=replace(config.rope, yarn_factor=factor))


def _with_quantized_mtp_head(checkpoint: Checkpoint) -> Checkpoint:
    prefix = f"blk.{checkpoint.config.num_layers}."
    planned = convert.planned(checkpoint, "q8_0").tensors
    head = {name: tensor for name, tensor in planned.items() if name.startswith(prefix)}
    return replace(checkpoint, tensors={**checkpoint.tensors, **head})
