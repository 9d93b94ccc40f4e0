"""What this machine, or the container on it, lets the process use."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def _cgroup_values(controller: str, *names: str, root: Path) -> Iterator[list[str]]:
    """The words of these files, for each control group above this process that has them all."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            inner = Path(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                with suppress(OSError):
                    files = [root / "sys/fs/cgroup" / controllers / folder / name for name in names]
                    yield " ".join(file.read_text() for file in files).split()


def default_threads(root: Path = Path("/")) -> int:
    """One thread per physical core that affinity and CPU quotas allow."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    with suppress(AttributeError, OSError):
        allowed = psutil.Process().cpu_affinity() or []
        count = min(count, len(allowed))
        cpus = root / "sys/devices/system/cpu"
        count = len({(cpus / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed})
    for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        for quota, period in _cgroup_values("cpu", *names, root=root):
            if quota.isdigit():
                count = min(count, math.floor(int(quota) / int(period)))
    return max(count, 1)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping or passing a container's limit."""
    available = psutil.virtual_memory().available
    for names, held in (
        (("memory.max", "memory.stat"), "anon"),
        (("memory.limit_in_bytes", "memory.stat"), "total_rss"),
    ):
        for limit, *stat in _cgroup_values("memory", *names, root=root):
            if limit.isdigit():  # the page cache counts against the limit too, but gives way
                available = min(available, int(limit) - int(dict(zip(stat[::2], stat[1::2])).get(held, 0)))
    return max(int(available), 0)


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and a model's activations leave gigabytes of holes between them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 8 << 20)  # M_MMAP_THRESHOLD


def peak_memory() -> int:
    """The most memory that this process has had resident, in bytes."""
    with suppress(OSError):  # unlike getrusage, this does not inherit the parent's peak
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    if peak := getattr(psutil.Process().memory_info(), "peak_wset", 0):
        return int(peak)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS
