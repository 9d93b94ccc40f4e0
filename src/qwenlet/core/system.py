"""What this machine, or the container on it, lets the process use."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path("/")
# For each version of control groups: the file with the memory limit, and the line of memory.stat with what is held.
MEMORY_LIMITS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}
CPU_QUOTAS = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
M_MMAP_THRESHOLD = -3  # glibc's


def default_threads(root: Path = ROOT) -> int:
    """One thread per physical core that affinity and CPU quotas allow, or on a Mac per performance core."""
    count = _performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    with suppress(AttributeError, OSError):  # macOS has no affinity, and only Linux has the topology files
        allowed = psutil.Process().cpu_affinity() or []
        count = min(count, len(allowed))
        cpus = root / "sys/devices/system/cpu"
        cores = {(cpus / f"cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in allowed}
        count = len(cores)
    for names in CPU_QUOTAS:
        for quota, period in _cgroup_words("cpu", names, root):
            if quota.isdigit():
                count = min(count, int(quota) // int(period))
    return max(count, 1)


def available_memory(root: Path = ROOT) -> int:
    """The bytes that can be had without swapping, compressing, or passing a container's limit."""
    return _within_container(psutil.virtual_memory().available, root)


def memory_capacity(root: Path = ROOT) -> int:
    """The most bytes that could be had if other programs gave way, as macOS makes them do by compressing them."""
    return _within_container(psutil.virtual_memory().total, root)


def return_freed_memory() -> None:
    """Makes glibc give large blocks back to the system when they are freed, for the rest of the process.

    It otherwise keeps those of up to 32 MB, and a model's activations leave gigabytes of holes between them.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 8 << 20)


def peak_memory() -> int:
    """The most memory that this process has had resident, in bytes."""
    with suppress(OSError):  # unlike getrusage, this does not inherit the parent's peak
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    windows_peak = getattr(psutil.Process().memory_info(), "peak_wset", 0)
    if windows_peak:
        return int(windows_peak)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS


def _performance_cores() -> int | None:
    """How many fast cores a Mac has. A step waits for its slowest thread, so the efficiency cores are left out."""
    if platform.system() != "Darwin":
        return None
    count = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    with suppress(OSError, AttributeError):
        sysctl = ctypes.CDLL(None).sysctlbyname
        failed = sysctl(
            b"hw.perflevel0.physicalcpu", ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t(0)
        )
        if not failed:
            return count.value
    return None


def _within_container(size_bytes: int, root: Path) -> int:
    """The size, or less if a control group has less left. Its page cache gives way, so it is not counted."""
    for limit_file, held_line in MEMORY_LIMITS.items():
        for limit, *stat in _cgroup_words("memory", (limit_file, "memory.stat"), root):
            if limit.isdigit():
                held = dict(zip(stat[::2], stat[1::2])).get(held_line, 0)
                size_bytes = min(size_bytes, int(limit) - int(held))
    return max(int(size_bytes), 0)


def _cgroup_words(controller: str, names: tuple[str, ...], root: Path) -> Iterator[list[str]]:
    """The words of these files, for each control group above this process that has them all."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            innermost = Path(group.lstrip("/"))
            for folder in (innermost, *innermost.parents):
                with suppress(OSError):
                    files = [root / "sys/fs/cgroup" / controllers / folder / name for name in names]
                    yield " ".join(file.read_text() for file in files).split()
