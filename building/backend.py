"""The build backend: scikit-build-core, which takes a compiler from PyPI on a machine that has no suitable one.

Every build first fetches the JavaScript libraries, so a source archive has them too.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import web_libraries
from scikit_build_core import build as scikit
from scikit_build_core.build import get_requires_for_build_sdist
from zig_build import Target, build_module

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

ZIG = "ziglang>=0.17,<0.18"
BUILT = Path("build/zig")
WITHOUT_CMAKE = {
    "wheel.cmake": "false",
    "wheel.platlib": "true",
    f"wheel.force-include.{BUILT.as_posix()}": "qwenlet/backends/native",
}
WITH_SOURCES = {"wheel.force-include.csrc": "qwenlet/site/csrc"}  # `site` compiles them; a checkout has its own
PROBE = """
#include <span>
#include <thread>
template <class T> concept Small = sizeof(T) < 9;
int main() { int a[1]{}; return []<Small T>(std::span<T> s) { return s[0]; }(std::span<int>(a)); }
"""

Settings = dict[str, str | list[str]] | None


@cache
def uses_zig() -> bool:
    """Whether to pass over this machine's compiler. QWENLET_COMPILER=zig or =system decides it by hand."""
    if chosen := os.environ.get("QWENLET_COMPILER"):
        if chosen not in ("zig", "system"):
            sys.exit(f"QWENLET_COMPILER must be zig or system, not {chosen!r}.")
        return chosen == "zig"
    if sys.platform == "win32":  # MSVC unrolls none of the kernels' loops
        return True
    if sys.platform == "darwin" and not _succeeds(["xcode-select", "-p"]):  # `c++` would only offer to install them
        return True
    return not _compiles_the_probe()


def _compiles_the_probe() -> bool:
    compiler = os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), None)
    if not compiler:
        return False
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text(PROBE)
        return _succeeds([*shlex.split(compiler), "-std=c++20", str(source), "-o", str(source.with_suffix(""))])


def _succeeds(command: list[str]) -> bool:
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def _for_compiler(settings: Settings) -> Settings:
    return {**(settings or {}), **WITHOUT_CMAKE} if uses_zig() else settings


def _with_module(settings: Settings) -> Settings:
    """If zig is the compiler, builds the module, and returns settings that put it into the wheel."""
    if uses_zig():
        shutil.rmtree(BUILT, ignore_errors=True)  # it may hold another Python's module
        with tempfile.TemporaryDirectory() as scratch:
            build_module(Target.of_this_python(), BUILT, Path(scratch))
    return _for_compiler(settings)


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return [ZIG] if uses_zig() else scikit.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return [ZIG] if uses_zig() else scikit.get_requires_for_build_editable(config_settings)


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings = None) -> str:
    return scikit.prepare_metadata_for_build_wheel(metadata_directory, _for_compiler(config_settings))


def prepare_metadata_for_build_editable(metadata_directory: str, config_settings: Settings = None) -> str:
    return scikit.prepare_metadata_for_build_editable(metadata_directory, _for_compiler(config_settings))


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    web_libraries.main()
    return scikit.build_sdist(sdist_directory, config_settings)


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    web_libraries.main()
    settings = {**(_with_module(config_settings) or {}), **WITH_SOURCES}
    return scikit.build_wheel(wheel_directory, settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    web_libraries.main()
    return scikit.build_editable(wheel_directory, _with_module(config_settings), metadata_directory)
