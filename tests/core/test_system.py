"""What a container lets the process use."""

from types import SimpleNamespace

import pytest

from qwenlet.core import system


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b\n",
            "sys/fs/cgroup/a/cpu.max": "150000 100000",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            "sys/fs/cgroup/a/memory.max": "1000",
            "sys/fs/cgroup/a/memory.stat": "anon 300\nfile 600",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/x\n2:memory:/x\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 300",
        },
    ],
)
def test_container_limits(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.default_threads(tmp_path) == 1
    assert system.available_memory(tmp_path) == system.memory_capacity(tmp_path) == 700


def test_threads_follow_affinity_and_physical_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: [0, 1, 2, 4, 5], raising=False)
    for cpu in range(8):
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").write_text(
            f"{cpu % 4},{cpu % 4 + 4}"
        )
    assert system.default_threads(tmp_path) == 3


@pytest.mark.parametrize(
    "tiers, expected",
    [
        ({"Performance": 6, "Efficiency": 4}, 6),
        ({"Super": 4, "Efficiency": 6}, 4),  # an M5
        ({"Super": 6, "Performance": 12}, 18),  # an M5 Max
        ({}, 10),
    ],
)
def test_a_mac_gets_its_performance_cores_or_else_all(tmp_path, monkeypatch, tiers, expected):
    values = {"hw.nperflevels": len(tiers).to_bytes(4, "little")} if tiers else {}
    for level, (tier, count) in enumerate(tiers.items()):
        values[f"hw.perflevel{level}.name"] = tier.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = count.to_bytes(4, "little")

    def sysctlbyname(name, value, size, new_value, new_size):
        if name.decode() not in values:
            return -1
        value.raw = values[name.decode()]
        size.contents.value = len(values[name.decode()])
        return 0

    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 10)
    monkeypatch.delattr("psutil.Process.cpu_affinity", raising=False)
    assert system.default_threads(tmp_path) == expected
