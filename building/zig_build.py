"""Compiles the C++ core with the clang that the `ziglang` package carries, for this machine or for another.

It needs no compiler, linker, SDK or CMake. The flags are those of CMakeLists.txt.
"""

import os
import platform
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "csrc"
TABLE = SOURCES / "kernels/table.cpp"
FOR_BROWSERS = SOURCES / "wasm"
MACOS = "13.3"  # the first with C++20's library
GLIBC = "2.28"

COMMON = ["-std=c++20", "-O2", "-g0", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", f"-I{SOURCES}"]
ARITHMETIC = ["-ffp-contract=off", "-fno-math-errno"]
AVX2 = "x86_64+avx2+fma+f16c"


@dataclass(frozen=True)
class Kernels:
    """One build of the kernels. dispatch.cpp chooses among them at run time."""

    name: str
    cpu: str  # zig's name for the features that it may use
    defines: tuple[str, ...] = ()


KERNELS = {
    "x86_64": [
        Kernels("portable", "baseline"),
        Kernels("avx2", AVX2, ("QWENLET_AVX2",)),
        Kernels("avxvnni", f"{AVX2}+avxvnni", ("QWENLET_AVX2", "QWENLET_VNNI")),
        Kernels("avx512", f"{AVX2}+avx512f+avx512bw+avx512dq+avx512vl+avx512vnni", ("QWENLET_AVX512",)),
    ],
    "aarch64": [
        Kernels("portable", "baseline"),
        Kernels("neon", "baseline", ("QWENLET_NEON",)),
        Kernels("dotprod", "baseline+v8_2a+dotprod", ("QWENLET_NEON", "QWENLET_DOTPROD")),
        Kernels("i8mm", "baseline+v8_2a+dotprod+i8mm", ("QWENLET_NEON", "QWENLET_DOTPROD", "QWENLET_I8MM")),
    ],
}


@dataclass(frozen=True)
class Target:
    """The Python that the module is for."""

    processor: str  # x86_64 or aarch64
    system: str  # linux, macos or windows
    headers: Path  # the folder of Python.h
    suffix: str  # of an extension module's file
    library: Path | None = None  # on Windows, Python's import library

    @property
    def triple(self) -> str:
        if self.system == "linux":
            return f"{self.processor}-linux-{'musl' if 'musl' in self.suffix else f'gnu.{GLIBC}'}"
        return f"{self.processor}-macos.{MACOS}" if self.system == "macos" else f"{self.processor}-windows-gnu"

    @staticmethod
    def of_this_python() -> "Target":
        machine = platform.machine().lower()
        processor = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
        headers = Path(sysconfig.get_path("include"))
        suffix = sysconfig.get_config_var("EXT_SUFFIX")
        if sys.platform != "win32":
            return Target(processor, "macos" if sys.platform == "darwin" else "linux", headers, suffix)
        processor = "aarch64" if "arm64" in sysconfig.get_platform() else "x86_64"  # Python itself may be emulated
        library = headers.parent / "libs" / f"python{sys.version_info.major}{sys.version_info.minor}.lib"
        return Target(processor, "windows", headers, suffix, library)


def build_module(target: Target, folder: Path, scratch: Path) -> Path:
    """Writes the extension module into `folder`, and returns its path. `scratch` gets the object files."""
    import nanobind

    if not (target.headers / "Python.h").exists():
        sys.exit(f"{target.headers} has no Python.h. Install Python's headers (python3-dev), or use uv's Python.")
    nanobind_root = Path(nanobind.include_dir()).parent
    includes = [target.headers, nanobind_root / "include", nanobind_root / "ext/robin_map/include"]
    binding = ["-mcpu=baseline", "-DNB_COMPACT_ASSERTIONS", "-fno-strict-aliasing", *(f"-I{path}" for path in includes)]
    if target.system == "linux":  # Debian's pyconfig.h includes another from there
        binding += ["-idirafter", str(target.headers.parent)]
    units = _core_units(target)
    units += [[str(SOURCES / "bindings.cpp"), *binding], [str(nanobind_root / "src/nb_combined.cpp"), *binding]]
    module = folder / f"_core{target.suffix}"
    folder.mkdir(parents=True, exist_ok=True)
    linked = scratch / module.name  # on Windows the linker writes other files beside it
    _zig(target, "-shared", "-s", *_compile(target, units, scratch), *_link_flags(target), "-o", str(linked))
    module.write_bytes(linked.read_bytes())
    return module


def _core_units(target: Target) -> list[list[str]]:
    """Each source file with its own flags, the slowest to compile first."""
    units = []
    for kernels in KERNELS.get(target.processor, [Kernels("portable", "baseline")]):
        defines = [f"-D{name}" for name in (f"QWENLET_TARGET={kernels.name}", *kernels.defines)]
        units.append([str(TABLE), f"-mcpu={kernels.cpu}", *defines, *ARITHMETIC])
    for source in sorted(SOURCES.glob("*/*.cpp")):
        if source != TABLE and source.parent != FOR_BROWSERS:
            units.append([str(source), "-mcpu=baseline", "-DQWENLET_HAS_AVXVNNI", *ARITHMETIC])
    return units


def _compile(target: Target, units: list[list[str]], scratch: Path) -> list[str]:
    scratch.mkdir(parents=True, exist_ok=True)
    objects = [str(scratch / f"{index}.o") for index in range(len(units))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda unit, out: _zig(target, *COMMON, "-c", *unit, "-o", out), units, objects))
    return objects


def _link_flags(target: Target) -> list[str]:
    if target.system == "macos":  # Python's symbols are found when the module is loaded
        return ["-mcpu=baseline", "-undefined", "dynamic_lookup"]
    return ["-mcpu=baseline", str(target.library)] if target.library else ["-mcpu=baseline"]


def _zig(target: Target, *arguments: str) -> None:
    command = [sys.executable, "-m", "ziglang", "c++", "-target", target.triple, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"The compiler failed:\n{' '.join(command)}\n{done.stderr[-4000:]}")
