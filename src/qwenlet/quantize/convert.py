"""Quantizes a checkpoint a few rows at a time: into the cache once, or on the way into memory."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.copies import copies_folder, copy_stem
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.core.config import is_matrix
from qwenlet.core.errors import ModelError
from qwenlet.core.files import replacing, require_space, writing_to
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.tensors import Q8_0, TUNED_TYPES, Bytes, Floats, StoredTensor, TensorType, to_floats
from qwenlet.quantize.recipes import type_for
from qwenlet.quantize.writing import size_of, write_gguf


def converted(name: str, tensor: StoredTensor, type_: TensorType, importance: Floats | None = None) -> StoredTensor:
    def convert(rows: Bytes) -> Bytes:
        values = to_floats(rows, tensor.type)
        if not np.isfinite(values).all():
            raise ModelError(f"The tensor {name} has values that are not finite. Download or export the model again.")
        return quantize_rows(type_, values, importance)

    return tensor.mapped(type_, convert)


def with_tuned_types(checkpoint: Checkpoint) -> Checkpoint:
    """Matrices of a type that has no kernel become Q8_0 as they are read."""
    odd = {n: t for n, t in checkpoint.tensors.items() if t.type not in TUNED_TYPES and is_matrix(n, t.shape)}
    if odd:
        types = ", ".join(sorted({tensor.type.name for tensor in odd.values()}))
        notice("%d tensors are %s, which has no tuned kernel. They run as Q8_0, in more memory.", len(odd), types)
    changed = {name: converted(name, tensor, Q8_0) for name, tensor in odd.items()}
    return replace(checkpoint, tensors={**checkpoint.tensors, **changed})


def planned(checkpoint: Checkpoint, recipe: str, importance: Mapping[str, Floats] | None = None) -> Checkpoint:
    """The checkpoint in the recipe's types. Nothing is computed until its tensors are read."""
    types = {name: type_for(recipe, checkpoint.config, name, t.shape) for name, t in checkpoint.tensors.items()}
    tensors = {
        name: converted(name, t, types[name], (importance or {}).get(name, np.ones(t.shape[-1], np.float32)))
        for name, t in checkpoint.tensors.items()
    }
    return replace(checkpoint, tensors=tensors)


def cached(checkpoint: Checkpoint, recipe: str, threads: int) -> Checkpoint:
    """The same from the cache, which is filled at first use. A copy of weights that have since changed is replaced."""
    stem = copy_stem(checkpoint.paths[0].parent, recipe)
    path = copies_folder() / f"{stem}-{checkpoint.fingerprint()[:16]}.gguf"
    plan = planned(checkpoint, recipe).tensors

    def read() -> Checkpoint:
        tensors = read_gguf(path).tensors
        if {n: (t.type, t.shape) for n, t in tensors.items()} != {n: (t.type, t.shape) for n, t in plan.items()}:
            raise ModelError(f"{path} does not match its source. Delete it.")
        return replace(checkpoint, tensors=tensors, paths=[path])

    with suppress(ModelError):
        return read()
    from filelock import FileLock

    with writing_to(path.parent), FileLock(path.with_name(f"{stem}.lock")):
        with suppress(ModelError):
            return read()  # another process made it meanwhile
        for old in path.parent.iterdir():
            if old.name.startswith(f"{stem}-"):
                old.unlink()
        size_bytes = size_of(plan)
        require_space(path.parent, size_bytes)
        with replacing(path) as temporary:
            settings = {"general.architecture": "qwenlet-weights"}  # the rest stays with the source
            write_gguf(temporary, settings, plan, threads, f"Quantizing to {recipe} ({human_bytes(size_bytes)}), once")
    return read()
