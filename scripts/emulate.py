"""Sets up qwenlet for another system, on x86-64 Linux, and prints the command that runs that system's Python.

    python scripts/emulate.py windows    under Wine
    python scripts/emulate.py arm64      Linux, under qemu-user
    python scripts/emulate.py macos      only builds the module, which nothing here can run

It needs micromamba, for conda-forge's Pythons, and the packages ziglang, nanobind and uv. Everything goes into
build/emulated/, and is reused until csrc/ or the dependencies change.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "building"))

from zig_build import Target, build_module  # noqa: E402

PYTHON = "3.11"
WINE = "/usr/lib/wine/wine64"
RANDOM_BYTES = """
unsigned char SystemFunction036(void* data, unsigned long size);
__declspec(dllexport) int ProcessPrng(void* data, unsigned long long size) { return SystemFunction036(data, size); }
"""
TEST_TOOLS = ["pytest", "hypothesis"]


@dataclass(frozen=True)
class System:
    conda_platform: str
    wheel_platform: str
    site_packages: str
    target: Callable[[Path], Target]  # from the folder of its Python


SYSTEMS = {
    "windows": System(
        "win-64",
        "x86_64-pc-windows-msvc",
        "Lib/site-packages",
        lambda env: Target("x86_64", "windows", env / "include", ".cp311-win_amd64.pyd", env / "libs/python311.lib"),
    ),
    "arm64": System(
        "linux-aarch64",
        "aarch64-manylinux_2_31",
        "lib/python3.11/site-packages",
        lambda env: Target("aarch64", "linux", env / "include/python3.11", ".cpython-311-aarch64-linux-gnu.so"),
    ),
    "macos": System(
        "osx-arm64",
        "aarch64-apple-darwin",
        "lib/python3.11/site-packages",
        lambda env: Target("aarch64", "macos", env / "include/python3.11", ".cpython-311-darwin.so"),
    ),
}


def run(*command: str | Path, **environment: str) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | environment)


def once(stamp: Path, inputs: bytes, work: Callable[[], object]) -> None:
    """Does the work unless it was last done with the same inputs."""
    digest = hashlib.sha256(inputs).hexdigest()
    if not (stamp.exists() and stamp.read_text() == digest):
        work()
        stamp.write_text(digest)


def install_python(system: System, env: Path) -> None:
    create = ["micromamba", "create", "-q", "-y", "-p", env, "--platform", system.conda_platform, "-c", "conda-forge"]
    run(*create, f"python={PYTHON}", CONDA_OVERRIDE_GLIBC="2.36", CONDA_OVERRIDE_OSX="14.0")


def install_packages(system: System, site_packages: Path, requirements: list[str]) -> None:
    platform = ["--python-platform", system.wheel_platform, "--python-version", PYTHON, "--only-binary", ":all:"]
    run(sys.executable, "-m", "uv", "pip", "install", "-q", "--target", site_packages, *platform, *requirements)


def wine_settings(env: Path) -> dict[str, str]:
    """Wine 8's C runtime lacks functions that NumPy calls, so the one that comes with Python is used."""
    overrides = "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=d"
    return {"WINEPREFIX": str(env.parent / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": overrides}


def set_up_wine(env: Path) -> None:
    """Makes it Windows 10, and adds a system library that Wine 8 lacks and every package written in Rust needs."""
    run(WINE, "winecfg", "/v", "win10", **wine_settings(env))
    source = env.parent / "bcryptprimitives.c"
    source.write_text(RANDOM_BYTES)
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O2", "-shared"]
    run(*compiler, source, "-ladvapi32", "-o", env / "bcryptprimitives.dll")


def write_launcher(name: str, env: Path) -> Path:
    """A shell script that stands for the emulated Python, for its own child processes too."""
    launcher = env / "bin/emulated-python"
    if name == "windows":
        settings = [f"{variable}={value}" for variable, value in wine_settings(env).items()]
        command = "exec " + shlex.join(["env", *settings, WINE, str(env / "python.exe")])
    else:
        python = shlex.quote(str(env / f"bin/python{PYTHON}"))
        command = f'exec qemu-aarch64 -cpu "${{QEMU_CPU:-cortex-a76}}" -L /usr/aarch64-linux-gnu -0 "$0" {python}'
    launcher.parent.mkdir(exist_ok=True)
    launcher.write_text(f'#!/bin/sh\n{command} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def set_up(name: str) -> Path:
    """Returns the launcher, or for macOS the module."""
    system = SYSTEMS[name]
    folder = ROOT / "build/emulated" / name
    env = folder / "python"
    folder.mkdir(parents=True, exist_ok=True)
    once(folder / "python.done", PYTHON.encode(), lambda: install_python(system, env))
    target = system.target(env)
    sources = sorted([*(ROOT / "csrc").rglob("*.*"), ROOT / "building/zig_build.py"])
    inputs = b"".join(path.read_bytes() for path in sources)
    once(folder / "module.done", inputs, lambda: build_module(target, folder, folder / "objects"))
    module = folder / f"_core{target.suffix}"
    if name == "macos":
        return module

    site_packages = env / system.site_packages
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"] + TEST_TOOLS
    once(
        folder / "packages.done",
        str(requirements).encode(),
        lambda: install_packages(system, site_packages, requirements),
    )
    package = site_packages / "qwenlet"
    shutil.copytree(
        ROOT / "src/qwenlet", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"), dirs_exist_ok=True
    )
    shutil.copy(module, package / "backends/native")
    launcher = write_launcher(name, env)
    if name == "windows":
        once(folder / "wine.done", RANDOM_BYTES.encode(), lambda: set_up_wine(env))
    return launcher


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("system", choices=SYSTEMS)
    print(set_up(parser.parse_args().system))
