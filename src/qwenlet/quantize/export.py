"""Writes a model for others to run: as GGUF with its mmproj, or as safetensors in the release's layout."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint.adapter import Adapter, merged, short_name
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.locate import open_checkpoint
from qwenlet.checkpoint.safetensors_model import INDEX, read_json, read_shard, read_shards, text_prefix
from qwenlet.checkpoint.vision import NoVisionTower, open_vision
from qwenlet.core.errors import ModelError, RequestError, ResourceError
from qwenlet.core.files import replacing, require_space, write_text, writing_to
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.system import available_memory
from qwenlet.core.tensors import BF16, StoredTensor
from qwenlet.quantize import measure
from qwenlet.quantize.convert import converted, planned, with_tuned_types
from qwenlet.quantize.layout import mmproj_layout, model_layout
from qwenlet.quantize.recipes import default_recipe
from qwenlet.quantize.writing import size_of, write_gguf, write_safetensors

ELSEWHERE = "choose another -o"
COPIED = ("*.json", "*.jinja", "merges.txt", "LICENSE*", "NOTICE*")


def _untied(checkpoint: Checkpoint) -> Checkpoint:
    tensors = {**checkpoint.tensors, "output": checkpoint.tensors[checkpoint.config.head_name]}
    return replace(checkpoint, config=replace(checkpoint.config, tied=False), tensors=tensors)


def _with_adapter(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    checkpoint = adapter.with_template(adapter.with_mtp_head(checkpoint))
    checkpoint = _untied(checkpoint) if "lm_head.weight" in adapter.changes else checkpoint
    changed = {name: merged(checkpoint.tensors[name], c) for name, c in adapter.for_text(checkpoint.config).items()}
    return replace(checkpoint, tensors={**checkpoint.tensors, **changed})


def _runnable(source: Checkpoint, exact: bool) -> Checkpoint:
    """The source itself if that is wanted and fits in memory, and else in 8 bits."""
    source, room = with_tuned_types(source), available_memory() - 10**9
    small = planned(source, "q8_0")
    if size_of(source.tensors) <= (room if exact else min(room, size_of(small.tensors))):
        return source
    if size_of(small.tensors) > room:
        needed = human_bytes(size_of(small.tensors) + 10**9)
        raise ResourceError(f"--calibrate and --check need {needed} of memory. Free some, or leave them out.")
    if exact:
        notice("The source does not fit in memory, so its q8_0 form stands in for it.")
    return small


def export_gguf(
    backend: NativeBackend,
    path: Path,
    output: Path,
    recipe: str | None,
    adapter: Adapter | None = None,
    calibration: Path | None = None,
    check: Path | None = None,
) -> dict[str, Any]:
    source = open_checkpoint(path)
    if output.resolve() in [one.resolve() for one in source.paths]:
        raise RequestError("The output would replace the source. Choose another -o.")
    if any(tensor.type.block_values > 1 for tensor in source.tensors.values()):
        notice("%s is quantized already, so errors will add up. The original weights give a better file.", path.name)
    source = _with_adapter(source, adapter) if adapter else source
    config, recipe, name = source.config, recipe or default_recipe(source.config), output.stem
    checked = check and measure.read_windows(check, source, measure.CHECK_WINDOWS)
    sample = calibration and measure.read_windows(calibration, source, measure.CALIBRATION_WINDOWS)
    tower = None
    with suppress(NoVisionTower):
        tower = open_vision(path, None, config.hidden_size)
    result: dict[str, Any] = {"path": str(output), "quant": recipe, "mtp": config.has_mtp, "mmproj": None}
    with writing_to(output.parent, ELSEWHERE):
        require_space(output.parent, size_of(planned(source, recipe).tensors), ELSEWHERE)
        importance = measure.importance_matrix(backend, _runnable(source, False), sample) if sample else {}
        with replacing(output) as temporary:
            layout = model_layout(planned(source, recipe, importance), name, recipe)
            write_gguf(temporary, *layout, backend.threads, f"Writing {output.name}")
        if tower:
            result["mmproj"] = str(mmproj := output.with_name(f"mmproj-{name}-F16.gguf"))
            layout = mmproj_layout(adapter.with_vision_merged(tower) if adapter else tower, name, config.hidden_size)
            with replacing(mmproj) as temporary:
                write_gguf(temporary, *layout, backend.threads, f"Writing {mmproj.name}")
        result |= {"size_bytes": output.stat().st_size, "source_bytes": sum(p.stat().st_size for p in source.paths)}
        if checked:
            reference = _runnable(source, True)
            result |= measure.compare(backend, reference, open_checkpoint(output), checked, output.parent)
    return result


def write_release(backend: NativeBackend, source: Path, output: Path, changed: Mapping[str, StoredTensor]) -> None:
    """A copy of the folder in which some tensors, by short name, are replaced or added. Each keeps its stored type.

    `config.json` comes last, so a folder that was cut short is not taken for a model."""
    shards = {path.name: read_shard(path) for path in read_shards(source)[0]}
    left, places = dict(changed), dict[str, str]()
    for shard in shards.values():
        for name, tensor in shard.items():
            if new := left.pop(short_name(name), None):
                shard[name] = converted(name, new, tensor.type)
    shards[max(shards)] |= {name: converted(name, tensor, BF16) for name, tensor in left.items()}
    settings, total = read_json(source / "config.json"), sum(map(size_of, shards.values()))
    if "lm_head.weight" in left:
        for part in (settings, settings.get("text_config", {})):
            part["tie_word_embeddings"] = False
    with writing_to(output, ELSEWHERE):
        require_space(output, total, ELSEWHERE)
        (output / "config.json").unlink(missing_ok=True)
        for file, shard in shards.items():
            with replacing(output / file) as temporary:
                write_safetensors(temporary, shard, backend.threads, f"Writing {file}")
            places |= dict.fromkeys(shard, file)
        for path in {path for pattern in COPIED for path in source.glob(pattern) if not path.name.startswith(".")}:
            if path.name not in ("config.json", INDEX, "training.json"):
                shutil.copyfile(path, output / path.name)
        if list(shards) != ["model.safetensors"]:
            write_text(output / INDEX, json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
        write_text(output / "config.json", json.dumps(settings, indent=2))


def export_safetensors(backend: NativeBackend, path: Path, output: Path, adapter: Adapter) -> None:
    if not path.is_dir():
        raise ModelError(f"{path.name} is a GGUF file. Name the original weights, or an output that ends in .gguf.")
    _with_adapter(open_checkpoint(path), adapter)  # raises if they do not fit
    stored = read_shards(path)[1]
    tensors = {"lm_head.weight": stored[f"{text_prefix(stored)}embed_tokens.weight"]}
    tensors |= {short_name(name): tensor for name, tensor in stored.items()}
    for name, (a, b) in adapter.changes.items():
        if name not in tensors or tensors[name].shape != (len(b), a.shape[1]):
            raise adapter.misfit(name)
    changed = {name: merged(tensors[name], change) for name, change in adapter.changes.items()}
    write_release(backend, path, output, {**changed, **adapter.mtp_head})
