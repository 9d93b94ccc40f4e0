"""Keeps the quantized copy of a model: made at first use, and again if it is damaged or outdated.

A safetensors model's has all of its tensors. A GGUF file's has only those whose type has no kernel.
"""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.core.errors import ModelError, ResourceError
from qwenlet.core.files import require_space, writing_to
from qwenlet.core.report import human_bytes, notice, progress
from qwenlet.core.tensors import StoredTensor, to_floats
from qwenlet.core.writer import replacing
from qwenlet.hub.copies import copies_folder, copy_stem
from qwenlet.quantize.convert import planned, tuned_tensors
from qwenlet.quantize.seal import is_unbroken, read_seal, write_seal
from qwenlet.quantize.writing import PIECE_VALUES, size_of, write_gguf

# The most that rounding moves a block's values, as a share of their root mean square. 4 bits give about 0.1.
LARGEST_BLOCK_ERROR = 0.3
NEGLIGIBLE_VALUE = 2e-4  # the 16-bit scale of a block with smaller values than this may be zero

Tensors = Mapping[str, StoredTensor]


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
    tensors = _open_if_sound(path, source, plan, threads)
    if not tensors:
        from filelock import FileLock

        was_damaged = path.exists()
        with writing_to(path.parent), FileLock(path.with_name(f"{stem}.lock")):
            made_meanwhile = read_seal(path) and _open_if_sound(path, source, plan, threads)
            if not made_meanwhile:
                if was_damaged:
                    notice("The quantized copy %s is damaged, so it is made again.", path.name)
                _write(path, stem, plan, recipe, threads)
        tensors = read_gguf(path).tensors
    return path, tensors


def _write(path: Path, stem: str, plan: Tensors, recipe: str, threads: int) -> None:
    for outdated in path.parent.iterdir():
        if outdated.name.startswith(f"{stem}-"):
            outdated.unlink()
    size_bytes = size_of(plan)
    require_space(path.parent, size_bytes)
    with replacing(path) as temporary:
        settings = {"general.architecture": "qwenlet-weights"}  # the rest stays with the source
        write_gguf(temporary, settings, plan, threads, f"Quantizing to {recipe} ({human_bytes(size_bytes)}), once")
    write_seal(path)


def _open_if_sound(path: Path, source: Checkpoint, plan: Tensors, threads: int) -> Tensors | None:
    """The copy's tensors, or None if it is missing or damaged."""
    try:
        tensors = read_gguf(path).tensors
        if _layout(tensors) != _layout(plan):
            return None
        seal = read_seal(path)
        if seal:
            return tensors if is_unbroken(path, seal) else None
        # The first release wrote no seal. Where none can be written now, every start would repeat a whole check.
        can_seal = os.access(path.parent, os.W_OK)
        if not _agrees_with_source(tensors, source.tensors, threads, whole=can_seal):
            return None
        if can_seal:
            write_seal(path)
        return tensors
    except (ModelError, OSError):
        return None


def _layout(tensors: Tensors) -> dict[str, object]:
    return {name: (tensor.type, tensor.shape) for name, tensor in tensors.items()}


def _agrees_with_source(copy: Tensors, source: Tensors, threads: int, whole: bool) -> bool:
    """Compares the values of every row, or only of each tensor's last."""

    def agrees(piece: tuple[str, int, int]) -> bool:
        name, first, last = piece
        return _rows_agree(copy[name], source[name], first, last)

    if not whole:
        return all(agrees((name, tensor.num_rows - 1, tensor.num_rows)) for name, tensor in copy.items())
    pieces = [(name, first, last) for name, tensor in copy.items() for first, last in tensor.pieces(PIECE_VALUES)]
    pool = ThreadPoolExecutor(threads)
    try:
        with progress("Checking the quantized copy, once", len(pieces)) as show:
            for num_done, is_right in enumerate(pool.map(agrees, pieces), 1):
                if not is_right:
                    return False
                show(num_done)
    finally:
        pool.shutdown(cancel_futures=True)
    return True


def _rows_agree(copy: StoredTensor, source: StoredTensor, first: int, last: int) -> bool:
    """Whether every block is within rounding of its source. One that is not a number is not."""
    block = copy.type.block_values
    with np.errstate(all="ignore"):
        expected = to_floats(source.read(first, last), source.type).reshape(-1, block)
        error = to_floats(copy.read(first, last), copy.type).reshape(-1, block) - expected
        allowed = LARGEST_BLOCK_ERROR**2 * np.einsum("ij,ij->i", expected, expected) + block * NEGLIGIBLE_VALUE**2
        return bool((np.einsum("ij,ij->i", error, error) <= allowed).all())
