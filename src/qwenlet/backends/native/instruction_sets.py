"""Chooses which build of the kernels runs on this processor."""

import os

from qwenlet.backends.native import _core
from qwenlet.core.errors import RequestError


def choose_instruction_set(name: str | None = None) -> str:
    """Returns the named instruction set, or else the one in QWENLET_KERNELS, or else this processor's best."""
    supported = _core.instruction_sets()
    chosen = name or os.environ.get("QWENLET_KERNELS") or supported[0]
    if chosen not in supported:
        raise RequestError(f"QWENLET_KERNELS is {chosen}; this processor runs {', '.join(supported)}.")
    return chosen
