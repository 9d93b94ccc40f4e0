"""`qwenlet info`: what a model is, and the memory that it would take on this machine."""

import math
from collections import Counter
from dataclasses import asdict, dataclass

from qwenlet.backends.devices import open_backend
from qwenlet.core.json import Json
from qwenlet.core.report import human_bytes
from qwenlet.hub.locate import DownloadOptions, locate
from qwenlet.runtime.budget import MemoryBudget, cache_budget
from qwenlet.runtime.memory import plan_memory
from qwenlet.runtime.settings import Settings
from qwenlet.runtime.weights import runnable_checkpoint

USUAL_CONTEXTS = (4096, 32768)


@dataclass(frozen=True)
class ModelDescription:
    """A model as it would run on this machine. The fields are the keys of `--json`."""

    path: str
    architecture: str
    parameters: int
    layers: int
    recurrent_layers: int
    mtp: bool
    context: int
    usable_context: int  # as much of it as the cache budget holds
    type_bytes: dict[str, int]  # by the tensors' type, the largest first
    kv_cache: str
    memory_bytes: dict[int, int]  # by the tokens in one conversation
    cache_budget_bytes: int
    ceiling_bytes: int
    available_bytes: int
    kernels: str
    threads: int

    def as_json(self) -> Json:
        return asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        """The description for people, as a table of two columns."""
        architecture = f"{self.architecture}, {self.parameters:,} parameters"
        if self.mtp:
            architecture += ", with an MTP head"
        machine = f"{human_bytes(self.available_bytes)} free, {self.threads} threads, {self.kernels} kernels"
        context = f"{self.context:,} tokens, with the KV cache in {self.kv_cache}"
        if self.usable_context < self.context:
            context += f", of which {self.usable_context:,} fit --cache-memory"
        ceiling = (
            f"{human_bytes(self.ceiling_bytes)}, when requests and cached prefixes fill --cache-memory "
            f"({human_bytes(self.cache_budget_bytes)})"
        )
        return [
            ("Path", self.path),
            ("Architecture", architecture),
            ("Layers", f"{self.recurrent_layers} DeltaNet and {self.layers - self.recurrent_layers} attention"),
            ("Weights", ", ".join(f"{kind} {human_bytes(size)}" for kind, size in self.type_bytes.items())),
            ("Context", context),
            *((f"Memory at {length:,} tokens", human_bytes(size)) for length, size in self.memory_bytes.items()),
            ("Memory at most", ceiling),
            ("This machine", machine),
        ]


def describe_model(settings: Settings) -> ModelDescription:
    """Reads a model's headers, after downloading it if need be, and loads nothing."""
    backend = open_backend(settings.device, settings.threads)
    options = DownloadOptions(before_download=MemoryBudget(settings, backend).warn_for)
    path = locate(settings.model, settings.quant, settings.source, options)
    checkpoint = runnable_checkpoint(path, settings, quantize=False)
    config = checkpoint.config
    plan = plan_memory(backend, checkpoint, settings.kv_type)
    free_bytes = backend.free_bytes()
    budget = cache_budget(settings, backend, plan, config.context, free_bytes)
    type_bytes = Counter[str]()
    for tensor in checkpoint.tensors.values():
        type_bytes[tensor.type.name] += tensor.size_bytes
    shorter = [] if settings.context else [length for length in USUAL_CONTEXTS if length < config.context]
    return ModelDescription(
        path=str(path),
        architecture=config.architecture,
        parameters=sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()),
        layers=config.num_layers,
        recurrent_layers=sum(config.recurrent),
        mtp=config.has_mtp,
        context=config.context,
        usable_context=min(config.context, plan.tokens_within(budget)),
        type_bytes=dict(type_bytes.most_common()),
        kv_cache=settings.kv_type,
        memory_bytes={length: plan.conversation(length) for length in [*shorter, config.context]},
        cache_budget_bytes=budget,
        ceiling_bytes=plan.ceiling(budget),
        available_bytes=free_bytes,
        kernels=backend.description,
        threads=backend.threads,
    )
