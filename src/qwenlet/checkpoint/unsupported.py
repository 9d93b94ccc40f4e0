"""Refuses, by name, the tensors and settings that would change what a model computes and that qwenlet cannot apply."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.core.errors import ModelError
from qwenlet.core.report import listed, notice

OTHER_FILE = "Use the original weights, or a standard GGUF file such as Q4_K_M or Q8_0."
# Words in the name of an unknown setting which say that weights or activations are transformed.
TRANSFORMING = re.compile(
    r"hadamard|rotation|rotate|permut|smooth|softcap|multiplier|alibi|clip_qkv|clamp|sparsity|(\b|_)scale", re.I
)

Assumptions = Mapping[str, Sequence[object]]  # for each setting, the values that mean what qwenlet computes


def unsupported_setting(source: Path, key: str, value: object) -> ModelError:
    """The error for one setting."""
    shown = value.tolist() if isinstance(value, np.ndarray) else value
    return ModelError(
        f"{source} sets {key!r:.80} to {shown!r:.60}, which changes what the model computes, and qwenlet cannot "
        f"apply it. {OTHER_FILE}"
    )


def require_assumptions(source: Path, settings: Mapping[str, Any], assumed: Assumptions, prefix: str = "") -> None:
    """Refuses the first setting that is given and has none of its assumed values."""
    for key, values in assumed.items():
        given = settings.get(key)
        if given is not None and not any(_is_same(given, value) for value in values):
            raise unsupported_setting(source, prefix + key, given)


def require_interleaved_axes(source: Path, key: str, sections: Any, rotary_size: int) -> None:
    """Refuses rope sections under which the frequencies do not take turns at time, row and column throughout."""
    if sections is None:
        return
    for axis in (1, 2):
        if sections[axis] < len(range(axis, rotary_size // 2, 3)):
            raise unsupported_setting(source, key, sections)


def check_extra_tensors(source: Path, names: Sequence[str], mtp_prefixes: tuple[str, ...] = ()) -> None:
    """Refuses tensors beyond the architecture's. Those of an MTP head only get a notice."""
    if needed := [name for name in names if not name.startswith(mtp_prefixes)]:
        raise ModelError(
            f"{source} has the tensor {named(needed)}, which qwenlet cannot apply, so its answers would be wrong. "
            f"{OTHER_FILE}"
        )
    if names:
        notice("Not used in %s: the MTP tensor %s. That can only make drafts worse.", source.name, named(names))


def named(names: Sequence[str]) -> str:
    """The first of a stranger's names, quoted, and how many follow it."""
    return listed([f"{name!r:.100}" for name in names], most=1)


def _is_same(given: Any, assumed: object) -> bool:
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, float) and isinstance(assumed, int | float):
        return math.isclose(given, assumed, rel_tol=1e-5)  # GGUF stores 32 bits
    return bool(given == assumed)
