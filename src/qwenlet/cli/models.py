"""`qwenlet pull`, `list` and `info`."""

import json
import math
from collections import Counter
from typing import Annotated, Any

from typer import Argument, Option

from qwenlet.cli.options import AsJson, ModelName, Quant, Source, model_flags, with_flags
from qwenlet.cli.output import print_table
from qwenlet.core.errors import Error
from qwenlet.core.report import human_bytes

Name = Annotated[str | None, Argument(help="The same as --model.", show_default=False)]


def pull(
    name: Name = None,
    model: ModelName = "4b",
    quant: Quant = None,
    source: Source = None,
    vision: Annotated[bool, Option("--vision", help="Fetch its vision file now too.")] = False,
) -> None:
    """Download or update a model, quantize it if it needs that, and print where it is."""
    from qwenlet.checkpoint.locate import Fetching, locate
    from qwenlet.checkpoint.vision import open_vision
    from qwenlet.runtime.settings import Settings
    from qwenlet.runtime.weights import runnable_checkpoint

    settings = Settings.of({"quant": quant})
    path = locate(name or model, settings.quant, source, Fetching(update=True))
    checkpoint = runnable_checkpoint(path, settings)
    if vision:
        open_vision(path, None, checkpoint.config.hidden_size)
    print(path)


def list_models(as_json: AsJson = False) -> None:
    """List the models on this machine. Delete a path to remove one."""
    from qwenlet.checkpoint.copies import copies_folder
    from qwenlet.checkpoint.gguf_file import part_names
    from qwenlet.checkpoint.hub import cached_repos
    from qwenlet.checkpoint.locate import gguf_models

    found = []
    for repo in cached_repos():
        if shards := list(repo.folder.glob("*.safetensors")):
            found.append((repo.name, repo.folder, shards))
        for name in gguf_models(repo.files):
            if all(map(repo.has, part_names(name))):
                found.append((f"{repo.name}:{name}", repo.folder / name, [repo.folder / p for p in part_names(name)]))
    found += [
        (f"(quantized copy) {path.stem.rsplit('-', 2)[0]}", path, [path])
        for path in sorted(copies_folder().glob("*.gguf"))
    ]
    sized = [(name, sum(file.stat().st_size for file in files), str(path)) for name, path, files in found]
    if as_json:
        print(json.dumps([dict(zip(("name", "size_bytes", "path"), entry)) for entry in sized]))
    elif sized:
        print_table([("Model", "Size", "Path"), *((name, human_bytes(size), path) for name, size, path in sized)])
    else:
        print("No models are downloaded. Try: qwenlet pull 4b")


def _verify(name: str, flags: dict[str, Any], as_json: bool) -> None:
    from qwenlet.diagnostics.verify import QUESTIONS, TOLERANCE, verify

    report = verify(name, flags)
    versions = ", ".join(f"{package} {version}" for package, version in report["versions"].items())
    rows = [
        ("Model", report["model"]),
        ("Versions", versions),
        ("Machine", f"{report['platform']}, {report['backend']}"),
    ]
    for kind, check in report["checks"].items():
        found = f"{check['tokens']} tokens, {'the same as' if check['same_tokens'] else 'NOT those of'} transformers"
        found += f"; logits off by {check['error']:.1e} of their range (limit {TOLERANCE:g})"
        rows.append((kind.capitalize(), f"{'ok' if check['passed'] else 'FAILED'}: {found}"))
    if mtp := report["mtp"]:
        share = mtp["accepted"] / mtp["drafts"]
        doubt = ", which is low for a trained head" if share < 0.5 else ""
        rows.append(("MTP", f"{mtp['accepted']} of {mtp['drafts']} first drafts right ({share:.0%}){doubt}"))
    rows.append(("Sample", f"{QUESTIONS[0]} {report['reply']!r:.200}"))
    print(json.dumps(report)) if as_json else print_table(rows)
    if not report["passed"]:
        raise Error("A check failed. Please paste this report into a bug report.")


@with_flags(flags=[*model_flags])
def info(
    flags: dict[str, Any],
    name: Name = None,
    verify: Annotated[bool, Option("--verify", help="Compare it with transformers, and print a report.")] = False,
    as_json: AsJson = False,
) -> None:
    """Describe a model, and the memory that it needs at a given --context."""
    from qwenlet.backends.devices import open_backend
    from qwenlet.checkpoint.locate import locate
    from qwenlet.runtime.memory import plan_memory
    from qwenlet.runtime.settings import Settings
    from qwenlet.runtime.weights import runnable_checkpoint

    model = flags.pop("model")
    if verify:
        return _verify(name or model, flags, as_json)
    settings = Settings.of(flags)
    backend, path = (
        open_backend(settings.device, settings.threads),
        locate(name or model, settings.quant, settings.source),
    )
    checkpoint = runnable_checkpoint(path, settings, quantize=False)
    config, plan = checkpoint.config, plan_memory(backend, checkpoint, settings.kv_type)
    types = Counter[str]()
    for tensor in checkpoint.tensors.values():
        types[tensor.type.name] += tensor.size_bytes
    contexts = (
        [config.context] if settings.context else sorted({min(n, config.context) for n in (4096, 32768, 1 << 30)})
    )
    memory = {n: plan.conversation(n) for n in contexts}
    parameters = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
    facts = {
        "path": str(path),
        "architecture": config.architecture,
        "parameters": parameters,
        "layers": config.num_layers,
        "recurrent_layers": sum(config.recurrent),
        "mtp": config.has_mtp,
        "context": config.context,
        "type_bytes": dict(types.most_common()),
        "kv_cache": settings.kv_type,
        "memory_bytes": memory,
        "available_bytes": backend.free_bytes(),
        "kernels": backend.description,
        "threads": backend.threads,
    }
    if as_json:
        return print(json.dumps(facts))
    print_table(
        [
            ("Path", path),
            (
                "Architecture",
                f"{config.architecture}, {parameters:,} parameters{', with an MTP head' * config.has_mtp}",
            ),
            ("Layers", f"{sum(config.recurrent)} DeltaNet and {config.recurrent.count(False)} attention"),
            ("Weights", ", ".join(f"{kind} {human_bytes(size)}" for kind, size in types.most_common())),
            ("Context", f"{config.context:,} tokens, with keys and values in {settings.kv_type}"),
            *((f"Memory at {n:,} tokens", human_bytes(size)) for n, size in memory.items()),
            (
                "This machine",
                f"{human_bytes(backend.free_bytes())} free, {backend.threads} threads, {backend.description} kernels",
            ),
        ]
    )
