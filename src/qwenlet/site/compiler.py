"""Compiles the C++ core as WebAssembly, with the clang that the `ziglang` package carries, and keeps the result."""

import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from qwenlet.core.errors import Error, require_extra
from qwenlet.core.files import home, writing_to
from qwenlet.core.report import notice
from qwenlet.core.system import default_threads
from qwenlet.core.writer import replacing

PLAIN = "generic+atomics+bulk_memory+simd128"
RELAXED = f"{PLAIN}+relaxed_simd"
# The builds of the kernels, fastest first. A browser takes the first that suits it: see csrc/simd/wasm.h.
KERNELS = {
    "dotprod": [f"-mcpu={RELAXED}", "-DQWENLET_DOTPROD"],
    "relaxed": [f"-mcpu={RELAXED}"],
    "plain": [f"-mcpu={PLAIN}"],
}
NATIVE_ONLY = ("kernels/dispatch.cpp", "runtime/buffer.cpp")
TABLE = "kernels/table.cpp"

COMPILING = ["c++", "-c", "-target", "wasm32-wasi", "-pthread", "-std=c++20", "-O2", "-g0", "-DNDEBUG"]
COMPILING += ["-fno-exceptions", "-fno-rtti", "-ffp-contract=off", "-fno-math-errno", "-DQWENLET_TARGET=wasm"]
WARNINGS_AS_ERRORS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
LINKING = ["wasm-ld", "--no-entry", "--import-memory", "--shared-memory", f"--max-memory={1 << 32}"]
LINKING += ["--export=__stack_pointer", "--stack-first", "-z", f"stack-size={1 << 20}", "--strip-debug"]


def sources_folder() -> Path:
    """The C++ sources: in the package if it came from a wheel, and else in the checkout."""
    shipped = Path(__file__).with_name("csrc")
    return shipped if shipped.is_dir() else Path(__file__).parents[3] / "csrc"


def cache_folder() -> Path:
    """Where compiled modules are kept."""
    return home().resolve() / "wasm"


def require_compiler() -> None:
    require_extra("web", "Writing a site", "ziglang")


def compiled_modules(cache: Path, strict: bool = False) -> dict[str, bytes]:
    """Returns the module for each of KERNELS, compiling them unless `cache` has those of these very sources."""
    require_compiler()
    key = _sources_hash()
    paths = {name: cache / f"{name}-{key}.wasm" for name in KERNELS}
    with writing_to(cache), FileLock(cache / f"{key}.lock"):
        if not all(path.exists() for path in paths.values()):
            notice("Compiling the kernels for browsers. This is done once, and takes about half a minute ...")
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _build(paths, Path(scratch), WARNINGS_AS_ERRORS if strict else [])
        return {name: path.read_bytes() for name, path in paths.items()}


def _sources_hash() -> str:
    root = sources_folder()
    digest = hashlib.sha256(repr((KERNELS, COMPILING, LINKING)).encode())
    for path in sorted([*root.glob("*/*.h"), *root.glob("*/*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(paths: dict[str, Path], scratch: Path, warnings: list[str]) -> None:
    """All but the kernels is one translation unit, since most of its time goes into the standard library's headers."""
    root = sources_folder()
    names = sorted(path.relative_to(root).as_posix() for path in root.glob("*/*.cpp"))
    runtime = scratch / "runtime.cpp"
    runtime.write_text("".join(f'#include "{name}"\n' for name in names if name not in (TABLE, *NATIVE_ONLY)))
    units = {name: [str(root / TABLE), *flags] for name, flags in KERNELS.items()}
    units["runtime"] = [str(runtime), f"-mcpu={PLAIN}"]

    def compile_unit(name: str) -> None:
        _zig(scratch, *COMPILING, *warnings, f"-I{root}", *units[name], "-o", f"{name}.o")

    with ThreadPoolExecutor(default_threads()) as pool:
        list(pool.map(compile_unit, units))
    for name, path in paths.items():
        with replacing(path) as temporary:
            _zig(scratch, *LINKING, "runtime.o", f"{name}.o", "-o", str(temporary))


def _zig(scratch: Path, *arguments: str) -> None:
    """Runs the compiler in the scratch folder, which gets its caches too."""
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(scratch.resolve() / "cache"))
    command = [sys.executable, "-m", "ziglang", *arguments]
    done = subprocess.run(
        command, cwd=scratch, env=os.environ | caches, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise Error(f'The compiler failed. Install its tested version: pip install ".[web]"\n{done.stderr[-4000:]}')
