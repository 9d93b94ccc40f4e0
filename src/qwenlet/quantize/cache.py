"""Keeps the quantized copy of a model: made at first use, and again if it is damaged or outdated.

A safetensors model's has all of its tensors. A GGUF file's has only those whose type has no kernel.
Beside a copy lies its seal, a small JSON file with two hashes. That of a few samples is checked at every start. That of
the whole file is checked only when its size or times have changed, as they do at any write, copy or restore.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import xxhash
from filelock import FileLock

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.core.errors import ModelError, ResourceError
from qwenlet.core.files import require_space, writing_to
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.writer import file_digest, replacing, write_text
from qwenlet.hub.copies import copies_folder, copy_stem, seal_path
from qwenlet.quantize.convert import planned, tuned_tensors
from qwenlet.quantize.writing import Tensors, size_of, write_gguf

SEAL_VERSION = 1
NUM_SAMPLES = 16
SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Seal:
    version: int
    stamp: str  # the file's size and times when it was last read whole
    samples: str
    whole: str


def cached(source: Checkpoint, recipe: str, threads: int) -> Checkpoint:
    """The checkpoint in the recipe's types, read from its copy."""
    path, tensors = _copy(source, source.paths[0].parent, recipe, planned(source, recipe).tensors, threads)
    return replace(source, tensors=tensors, paths=[path])


def cached_in_tuned_types(source: Checkpoint, threads: int) -> Checkpoint:
    """A GGUF checkpoint with only types that have kernels. Decoding the others takes minutes, so it is done once."""
    tensors: Tensors = tuned_tensors(source)
    if not tensors:
        return source
    try:
        _, tensors = _copy(source, source.paths[0], "tuned", tensors, threads)
    except ResourceError as error:
        notice("The tensors are converted at every start. %s", error)
    return replace(source, tensors={**source.tensors, **tensors})


def _copy(source: Checkpoint, place: Path, recipe: str, plan: Tensors, threads: int) -> tuple[Path, Tensors]:
    """The file that holds the planned tensors of the model at this place, and those tensors."""
    stem = copy_stem(place, recipe)
    path = copies_folder() / f"{stem}-{source.fingerprint()[:16]}.gguf"
    tensors = _open_if_sound(path, plan)
    if not tensors:
        with writing_to(path.parent), FileLock(path.with_name(f"{stem}.lock")):
            if not _open_if_sound(path, plan):  # another process may have made it meanwhile
                _write(path, stem, plan, recipe, threads)
        tensors = read_gguf(path).tensors
    return path, tensors


def _write(path: Path, stem: str, plan: Tensors, recipe: str, threads: int) -> None:
    if path.exists():
        notice("The quantized copy %s is damaged or has no checksums, so it is made again.", path.name)
    for outdated in path.parent.iterdir():
        if outdated.name.startswith(f"{stem}-"):
            outdated.unlink()
    size_bytes = size_of(plan)
    require_space(path.parent, size_bytes)
    with replacing(path) as temporary:
        settings = {"general.architecture": "qwenlet-weights"}  # the rest stays with the source
        write_gguf(temporary, settings, plan, threads, f"Quantizing to {recipe} ({human_bytes(size_bytes)}), once")
    _save_seal(path, Seal(SEAL_VERSION, _stamp(path), _hash_of_samples(path), file_digest(path)))


def _open_if_sound(path: Path, plan: Tensors) -> Tensors | None:
    """The copy's tensors, or None if it is missing or damaged."""
    with suppress(ModelError, OSError):
        tensors = read_gguf(path).tensors
        if _layout(tensors) == _layout(plan) and _matches_seal(path):
            return tensors
    return None


def _layout(tensors: Tensors) -> dict[str, object]:
    return {name: (tensor.type, tensor.shape) for name, tensor in tensors.items()}


def _matches_seal(path: Path) -> bool:
    """Whether the file has the content that it was sealed with."""
    try:
        seal = Seal(**json.loads(seal_path(path).read_bytes()))
    except (ValueError, TypeError):
        return False
    if seal.version != SEAL_VERSION or _hash_of_samples(path) != seal.samples:
        return False
    stamp = _stamp(path)
    if stamp != seal.stamp:
        if file_digest(path) != seal.whole:
            return False
        with suppress(OSError):  # in a read-only home, the check is repeated
            _save_seal(path, replace(seal, stamp=stamp))
    return True


def _save_seal(path: Path, seal: Seal) -> None:
    write_text(seal_path(path), json.dumps(asdict(seal)))


def _stamp(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _hash_of_samples(path: Path) -> str:
    """The samples are evenly spaced, from the first bytes to the last."""
    last_start = max(path.stat().st_size - SAMPLE_BYTES, 0)
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        for index in range(NUM_SAMPLES):
            file.seek(last_start * index // (NUM_SAMPLES - 1))
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()
