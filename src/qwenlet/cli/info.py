"""`qwenlet info`."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qwenlet.cli.options import MODEL_HELP, AsJson, loading_flags, parse_size, with_flags
from qwenlet.cli.output import print_table
from qwenlet.core.errors import Error
from qwenlet.core.report import human_bytes, printable

if TYPE_CHECKING:
    from qwenlet.runtime.settings import Settings

USUAL_CONTEXTS = (4096, 32768)

Name = Annotated[str | None, Argument(help=MODEL_HELP)]
CacheMemory = Annotated[
    int | None, Option(parser=parse_size, metavar="SIZE", help="The KV cache's budget, to state the ceiling for.")
]
Verify = Annotated[
    bool,
    Option(
        "--verify", help="Check the devices, some known answers, drafts and speed, and with the train extra the logits."
    ),
]


@dataclass(frozen=True)
class Description:
    """A model as it would run on this machine. The fields are the keys of `--json`."""

    path: str
    architecture: str
    parameters: int
    layers: int
    recurrent_layers: int
    mtp: bool
    context: int
    type_bytes: dict[str, int]  # by the tensors' type, the largest first
    kv_cache: str
    memory_bytes: dict[int, int]  # by the tokens in one conversation
    cache_budget_bytes: int
    ceiling_bytes: int
    available_bytes: int
    kernels: str
    threads: int


@with_flags(flags=[loading_flags])
def info(
    flags: dict[str, Any],
    name: Name = "4b",
    cache_memory: CacheMemory = None,
    verify: Verify = False,
    as_json: AsJson = False,
) -> None:
    """Describe a model, the memory that it needs at a given --context, and the most that it will take."""
    from qwenlet.runtime.settings import Settings

    settings = Settings.of(flags | {"model": name, "cache_memory": cache_memory})
    if verify:
        _verify(settings, as_json)
    elif as_json:
        print(json.dumps(asdict(_describe(settings))))
    else:
        print_table(_rows(_describe(settings)))


def _describe(settings: "Settings") -> Description:
    from qwenlet.backends.devices import open_backend
    from qwenlet.hub.locate import DownloadOptions, locate
    from qwenlet.runtime.memory import plan_memory
    from qwenlet.runtime.room import MemoryBudget, cache_budget
    from qwenlet.runtime.weights import runnable_checkpoint

    backend = open_backend(settings.device, settings.threads)
    fetching = DownloadOptions(before_download=MemoryBudget(settings, backend).warn_for)
    path = locate(settings.model, settings.quant, settings.source, fetching)
    checkpoint = runnable_checkpoint(path, settings, quantize=False)
    config = checkpoint.config
    plan = plan_memory(backend, checkpoint, settings.kv_type)
    free_bytes = backend.free_bytes()
    budget = cache_budget(settings, backend, plan, config.context, free_bytes)
    type_bytes = Counter[str]()
    for tensor in checkpoint.tensors.values():
        type_bytes[tensor.type.name] += tensor.size_bytes
    shorter = [] if settings.context else [length for length in USUAL_CONTEXTS if length < config.context]
    return Description(
        path=str(path),
        architecture=config.architecture,
        parameters=sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values()),
        layers=config.num_layers,
        recurrent_layers=sum(config.recurrent),
        mtp=config.has_mtp,
        context=config.context,
        type_bytes=dict(type_bytes.most_common()),
        kv_cache=settings.kv_type,
        memory_bytes={length: plan.conversation(length) for length in [*shorter, config.context]},
        cache_budget_bytes=budget,
        ceiling_bytes=plan.ceiling(budget),
        available_bytes=free_bytes,
        kernels=backend.description,
        threads=backend.threads,
    )


def _rows(model: Description) -> list[tuple[str, str]]:
    architecture = f"{model.architecture}, {model.parameters:,} parameters"
    if model.mtp:
        architecture += ", with an MTP head"
    ceiling = (
        f"{human_bytes(model.ceiling_bytes)}, when requests and cached prefixes fill --cache-memory "
        f"({human_bytes(model.cache_budget_bytes)})"
    )
    return [
        ("Path", printable(model.path)),
        ("Architecture", architecture),
        ("Layers", f"{model.recurrent_layers} DeltaNet and {model.layers - model.recurrent_layers} attention"),
        ("Weights", ", ".join(f"{kind} {human_bytes(size)}" for kind, size in model.type_bytes.items())),
        ("Context", f"{model.context:,} tokens, with the KV cache in {model.kv_cache}"),
        *((f"Memory at {length:,} tokens", human_bytes(size)) for length, size in model.memory_bytes.items()),
        ("Memory at most", ceiling),
        (
            "This machine",
            f"{human_bytes(model.available_bytes)} free, {model.threads} threads, {model.kernels} kernels",
        ),
    ]


def _verify(settings: "Settings", as_json: bool) -> None:
    from qwenlet.diagnostics.checkup import check_up

    report = check_up(settings)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        print_table(report.rows())
    if not report.passed:
        raise Error("A check failed. Please paste this report into a bug report.")
