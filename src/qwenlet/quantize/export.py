"""Writes a model for others to run: as GGUF with its mmproj, or as safetensors in the release's layout."""

import json
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint.adapter import MTP_HEAD, SETTINGS, TEMPLATE, WEIGHTS, Adapter, merged, short_name
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.checkpoint.safetensors_model import (
    HEAD,
    INDEX,
    SIDE_FILES,
    read_json,
    read_shard,
    read_shards,
    text_prefix,
)
from qwenlet.checkpoint.vision import NoVisionTower
from qwenlet.core.errors import ModelError, RequestError, ResourceError
from qwenlet.core.files import require_space, writing_to
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.system import available_memory, memory_capacity
from qwenlet.core.tensors import BF16, StoredTensor
from qwenlet.core.vision import VisionCheckpoint
from qwenlet.core.writer import (
    DIGESTS,
    OTHER_OUTPUT,
    NewFile,
    OutputFiles,
    fitting_name,
    require_replaceable,
    writing_together,
)
from qwenlet.hub.locate import open_checkpoint, open_vision
from qwenlet.quantize import measure
from qwenlet.quantize.convert import converted, default_recipe, planned, with_tuned_types
from qwenlet.quantize.layout import GgufLayout, mmproj_layout, model_layout
from qwenlet.quantize.writing import size_of, write_gguf, write_safetensors

CONFIG = "config.json"
COPIED = ("*.json", "*.jinja", "merges.txt", "LICENSE*", "NOTICE*")
NOT_COPIED = (CONFIG, INDEX, SETTINGS, "training.json")
WORKING_BYTES = 10**9  # beside the weights, to run a model over text
FORCE = f"{OTHER_OUTPUT}, or add --force to replace it"
SHARD = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors")


class OutputFolder(OutputFiles):
    """Also minds the files that would be read as parts of the new output, whoever wrote them."""

    def __init__(self, path: Path, main: str, force: bool = False) -> None:
        """`main` is the model's or the adapter's settings. `force` also replaces files that are not qwenlet's."""
        if path.exists() and not path.is_dir():
            raise RequestError(f"{path} is a file, and the output is a folder. Choose another -o.")
        super().__init__(path / main, path / DIGESTS)
        self.path = path
        self._force = force

    def require_free(self, names: Collection[str], fix: str = OTHER_OUTPUT) -> None:
        """Raises if a user's file has one of these names, or would be read as a part of the new output."""
        for name in sorted({*names, *self._parts()}):
            can_force = name in names or name in (INDEX, WEIGHTS, MTP_HEAD) or SHARD.fullmatch(name)
            if not (can_force and self._force):
                super().require_free([name], fix if can_force else OTHER_OUTPUT)

    def stale(self, names: Collection[str]) -> list[Path]:
        """Returns the files of the earlier output that one with these names leaves over."""
        return [*super().stale(names), *(self.path / name for name in self._parts() if name not in names)]

    def _parts(self) -> list[str]:
        """Returns the names that qwenlet or transformers would read along with the new output."""
        if self.main.name == SETTINGS:
            return [SETTINGS, WEIGHTS, MTP_HEAD, TEMPLATE, CONFIG]
        return [*SIDE_FILES, INDEX, SETTINGS, *(path.name for path in self.path.glob("model*.safetensors"))]


@dataclass(frozen=True)
class Exported:
    """What `export_gguf` wrote."""

    path: Path
    recipe: str
    has_mtp: bool
    mmproj: Path | None
    size_bytes: int
    source_bytes: int
    comparison: measure.QualityReport | None


def export_gguf(
    backend: NativeBackend,
    path: Path,
    output: Path,
    recipe: str | None,
    adapter: Adapter | None = None,
    calibration: Path | None = None,
    check: Path | None = None,
    force: bool = False,
) -> Exported:
    """Writes the model at `path`, with the adapter merged in, as a GGUF file and perhaps an mmproj file beside it.

    `calibration` is a text for an importance matrix, and `check` one on which to compare the result with its source.
    """
    source = open_checkpoint(path)
    if output.resolve() in [file.resolve() for file in source.paths]:
        raise RequestError("The output would replace the source. Choose another -o.")
    if any(tensor.type.block_values > 1 for tensor in source.tensors.values()):
        notice("%s is quantized already, so errors will add up. The original weights give a better file.", path.name)
    if adapter:
        source = _with_adapter(source, adapter)
    config = source.config
    recipe = recipe or default_recipe(config)
    # Whatever can be refused is read before the long work begins.
    check_windows = measure.read_windows(check, source, measure.CHECK_WINDOWS) if check else []
    calibration_windows = measure.read_windows(calibration, source, measure.CALIBRATION_WINDOWS) if calibration else []
    tower = _tower_if_any(path, config.hidden_size, adapter)

    mmproj = output.with_name(fitting_name(f"mmproj-{output.stem}", "-F16.gguf"))
    stale = [mmproj] if not tower and _was_written_for(mmproj, output) else []

    def require_free(_: object = None) -> list[Path]:
        if not force:
            for file in (output, mmproj) if tower else (output, *stale):
                require_replaceable(file, fix=FORCE)
        return stale

    require_free()
    importance = None
    with writing_together(output, require_free) as new_file:
        require_space(output.parent, size_of(planned(source, recipe).tensors), OTHER_OUTPUT)
        if tower:
            _write(new_file(mmproj.name), mmproj_layout(tower, output.stem, config.hidden_size), backend.threads)
        if calibration_windows:
            importance = measure.importance_matrix(backend, _runnable(source, exact=False), calibration_windows)
        layout = model_layout(planned(source, recipe, importance), output.stem, recipe)
        _write(new_file(output.name), layout, backend.threads)
    comparison = None
    if check_windows:
        with writing_to(output.parent, OTHER_OUTPUT):
            reference = _runnable(source, exact=True)
            comparison = measure.compare(backend, reference, open_checkpoint(output), check_windows, output.parent)
    source_bytes = sum(file.stat().st_size for file in source.paths)
    size_bytes = output.stat().st_size
    return Exported(output, recipe, config.has_mtp, mmproj if tower else None, size_bytes, source_bytes, comparison)


def export_safetensors(backend: NativeBackend, path: Path, output: Path, adapter: Adapter, force: bool = False) -> None:
    """Writes a copy of the model's folder with the adapter merged in."""
    if not path.is_dir():
        raise ModelError(f"{path.name} is a GGUF file. Name the original weights, or an output that ends in .gguf.")
    if (output / SETTINGS).exists():
        raise RequestError(f"{output} holds an adapter, and a model needs a folder of its own. Choose another -o.")
    if not force:
        require_replaceable(output / CONFIG, fix=FORCE)
    names = release_names(path, output)
    folder = OutputFolder(output, CONFIG, force)
    folder.require_free([*names, TEMPLATE] if adapter.chat_template else names, FORCE)
    _with_adapter(open_checkpoint(path), adapter)  # raises if they do not fit
    _, stored = read_shards(path)
    tensors = {short_name(name): tensor for name, tensor in stored.items()}
    tensors.setdefault(HEAD, stored[f"{text_prefix(stored)}embed_tokens.weight"])
    changed = {}
    for name, change in adapter.changes.items():
        if name not in tensors or tensors[name].shape != change.shape:
            raise adapter.misfit(name)
        changed[name] = merged(tensors[name], change)
    with folder.writing() as new_file:
        require_space(output, size_of(stored), OTHER_OUTPUT)
        write_release(backend, path, new_file, {**changed, **adapter.mtp_head})
        if adapter.chat_template:
            new_file(TEMPLATE).write_text(adapter.chat_template, encoding="utf-8")


def release_names(source: Path, output: Path) -> list[str]:
    """The files that `write_release` makes. Raises if one in the output is a link to the source's own."""
    names = [path.name for path in (*read_shards(source)[0], *_side_files(source))] + [CONFIG]
    for name in names:
        if (output / name).resolve() == (source / name).resolve():
            raise RequestError(f"{output / name} is the source's own file. Choose another -o.")
    return names


def write_release(backend: NativeBackend, source: Path, new_file: NewFile, changed: Mapping[str, StoredTensor]) -> None:
    """Writes a copy of a folder in which some tensors, by short name, are replaced or added, each in its own type."""
    paths, _ = read_shards(source)
    shards = {path.name: read_shard(path) for path in paths}
    added = dict(changed)
    for shard in shards.values():
        for name, tensor in shard.items():
            if short_name(name) in added:
                shard[name] = converted(name, added.pop(short_name(name)), tensor.type)
    shards[max(shards)] |= {name: converted(name, tensor, BF16) for name, tensor in added.items()}
    settings = read_json(source / CONFIG)
    if HEAD in changed:
        settings["tie_word_embeddings"] = False
        settings.get("text_config", {})["tie_word_embeddings"] = False

    new_file(CONFIG).write_text(json.dumps(settings, indent=2))
    for file, shard in shards.items():
        write_safetensors(new_file(file), shard, backend.threads, f"Writing {file}")
    for path in _side_files(source):
        shutil.copyfile(path, new_file(path.name))
    if list(shards) != ["model.safetensors"]:
        weight_map = {name: file for file, shard in shards.items() for name in shard}
        index = {"metadata": {"total_size": sum(map(size_of, shards.values()))}, "weight_map": weight_map}
        new_file(INDEX).write_text(json.dumps(index, indent=2))


def _side_files(source: Path) -> list[Path]:
    found = {path for pattern in COPIED for path in source.glob(pattern) if path.is_file()}
    return sorted(path for path in found if path.name not in NOT_COPIED and not path.name.startswith("."))


def _write(path: Path, layout: GgufLayout, threads: int) -> None:
    write_gguf(path, layout.settings, layout.tensors, threads, f"Writing {path.name}")


def _was_written_for(mmproj: Path, model: Path) -> bool:
    """Whether an mmproj file carries the name that qwenlet gives it beside this model."""
    with suppress(ModelError):
        return bool(read_gguf(mmproj).metadata.get("general.name") == model.stem)
    return False


def _tower_if_any(path: Path, text_width: int, adapter: Adapter | None) -> VisionCheckpoint | None:
    try:
        tower = open_vision(path, None, text_width)
    except NoVisionTower:
        return None
    return adapter.with_vision_merged(tower) if adapter else tower


def _with_adapter(checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    checkpoint = adapter.with_template(adapter.with_mtp_head(checkpoint))
    config = checkpoint.config
    tensors = dict(checkpoint.tensors)
    if HEAD in adapter.changes:  # the head changes, and the embedding does not
        tensors["output"] = tensors[config.head_name]
        config = replace(config, tied=False)
    for name, change in adapter.for_text(config).items():
        tensors[name] = merged(tensors[name], change)
    return replace(checkpoint, config=config, tensors=tensors)


def _runnable(source: Checkpoint, exact: bool) -> Checkpoint:
    """The source itself if that is wanted and there is free memory for it, and else in 8 bits at most."""
    source = with_tuned_types(source)
    if exact and size_of(source.tensors) + WORKING_BYTES <= available_memory():
        return source
    smallest = min(source, planned(source, "q8_0"), key=lambda checkpoint: size_of(checkpoint.tensors))
    needed = size_of(smallest.tensors) + WORKING_BYTES
    if needed > memory_capacity():
        raise ResourceError(f"--calibrate and --check need {human_bytes(needed)} of memory. Leave them out.")
    if exact and smallest is not source:
        notice("The source does not fit in memory, so its q8_0 form stands in for it.")
    return smallest
