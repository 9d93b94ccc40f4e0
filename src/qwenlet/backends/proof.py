"""Checks a GPU against the CPU on this machine, and remembers the result.

The trial runs in a process of its own, so that a driver that crashes or hangs costs only the GPU.
"""

import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from qwenlet.backends.opening import open_device
from qwenlet.core.errors import Error
from qwenlet.core.files import home, writing_to
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.core.writer import write_text

FORMAT_VERSION = 1
MOST_SECONDS = 300  # Triton compiles its kernels during the first trial
REFUSAL_SECONDS = 24 * 3600  # for which a device that was wrong, slow or stuck is not tried again
LIBRARIES = ("qwenlet", "mlx", "torch", "triton", "flash-linear-attention")


class TrialFailed(Exception):
    """The trial could not be run, which says nothing about the device once the cause is mended."""


@dataclass(frozen=True)
class Verdict:
    """What the trial showed of a device."""

    agrees: bool
    is_faster: bool
    summary: str  # for people

    @property
    def passed(self) -> bool:
        return self.agrees and self.is_faster


def remembered_or_proved(device: str, threads: int) -> Verdict:
    """The verdict for this machine and these versions, from the trial if there is none yet."""
    with suppress(KeyError, TypeError):
        entry = _read()[_key(device, threads)]
        verdict = Verdict(entry["agrees"], entry["is_faster"], entry["summary"])
        if verdict.passed or 0 <= time.time() - entry["time"] < REFUSAL_SECONDS:
            return verdict
    notice("Checking --device %s against the CPU ...", device)
    verdict = prove(device, threads)
    notice("%s: %s. Running on %s.", device, verdict.summary, device if verdict.passed else "the CPU")
    return verdict


def prove(device: str, threads: int) -> Verdict:
    """Runs the trial, and remembers its verdict. One that could not run is tried again the next time."""
    key = _key(device, threads)
    try:
        verdict = _in_own_process(device, threads)
        kept = {key: asdict(verdict) | {"time": time.time()}}
    except TrialFailed as error:
        verdict = Verdict(False, False, f"the check failed ({error}); --device cpu skips it")
        kept = {}
    others = {other: entry for other, entry in _read().items() if other != key}
    with suppress(Error), writing_to(home()):  # in a home that cannot be written, the trial runs each time
        write_text(_path(), json.dumps(others | kept, indent=1))
    return verdict


def _path() -> Path:
    return home() / f"devices-v{FORMAT_VERSION}.json"


def _read() -> Json:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(_path().read_text("utf-8")))
    return {}


def _key(device: str, threads: int) -> str:
    """Everything that could change the verdict, and can be had without importing a library."""
    parts = [device, f"{threads} threads", platform.node(), platform.release()]
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{library} {metadata.version(library)}")
    parts += _nvidia_driver()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        parts.append(f"GPU {visible}")
    return ", ".join(parts)


def _nvidia_driver(root: Path = Path("/")) -> list[str]:
    """What tells one driver from the next. Apple's comes with the system."""
    with suppress(OSError):
        return [(root / "sys/module/nvidia/version").read_text().strip()]
    for library in (
        Path(os.environ.get("SYSTEMROOT", root), "System32/nvcuda.dll"),
        root / "usr/lib/wsl/lib/libcuda.so",
    ):
        with suppress(OSError):
            return [f"driver of {library.stat().st_mtime:.0f}"]
    return []


def _in_own_process(device: str, threads: int) -> Verdict:
    command = [sys.executable, "-P", "-m", __name__, device, str(threads)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return Verdict(False, False, f"the check did not end within {MOST_SECONDS} seconds")
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        raise TrialFailed(f"{lines[-1]:.400}")
    return Verdict(**json.loads(done.stdout.splitlines()[-1]))


def _try_here(device: str, threads: int) -> Verdict:
    from qwenlet.backends.trial import SMALL, Size, compare

    backend = open_device(device, threads)
    found = compare(backend, open_device("cpu", threads), Size() if backend.is_gpu else SMALL)
    agreement = "agrees with" if found.agrees else "DIFFERS from"
    summary = (
        f"{agreement} the CPU ({found.error:.1e} of the range); "
        f"prefill {found.prefill_speedup:.2g} times and decode {found.decode_speedup:.2g} times as fast"
    )
    return Verdict(found.agrees, found.is_faster, summary)


if __name__ == "__main__":
    try:
        print(json.dumps(asdict(_try_here(sys.argv[1], int(sys.argv[2])))))
    except Error as error:
        sys.exit(str(error))
