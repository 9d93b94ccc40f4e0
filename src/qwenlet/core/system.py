"""What this machine, or the container on it, lets the process use."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

ROOT = Path("/")
# For each version of control groups: the file with the memory limit, and the line of memory.stat with what is held.
MEMORY_LIMITS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}
CPU_QUOTAS = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
M_TRIM_THRESHOLD = -1  # glibc's
M_MMAP_THRESHOLD = -3
LARGE_BLOCK_BYTES = 8 << 20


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

    It otherwise keeps those of up to 32 MB, and 64 MB at the end of each thread's heap. Smaller blocks are still
    reused, so a step's arrays cost no page faults.
    """
    if libc := _glibc():
        libc.mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, LARGE_BLOCK_BYTES)  # fixing the first would leave this at 128 kB


def trim_heap() -> None:
    """Makes glibc give back the free space between smaller blocks too. It is for a time when nothing runs."""
    if libc := _glibc():
        libc.malloc_trim(ctypes.c_size_t(0))


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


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


def _performance_cores() -> int:
    """How many fast cores a Mac has, or 0. A step waits for its slowest thread, so the efficiency cores are left out.

    The tiers are told by name, since an M5 Pro has two fast ones, Super and Performance, and no other.
    """
    if platform.system() != "Darwin":
        return 0
    count = 0
    for level in range(int.from_bytes(_sysctl("hw.nperflevels"), "little")):
        if level == 0 or _sysctl(f"hw.perflevel{level}.name").startswith(b"Performance"):
            count += int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), "little")
    return count


def _sysctl(name: str) -> bytes:
    """A value of macOS's kernel, or nothing if it has none of that name."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    with suppress(OSError, AttributeError):
        failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
        if not failed:
            return value.raw[: size.value]
    return b""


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
