"""Windows under Wine, arm64 under qemu, and the build for macOS. scripts/emulate.py sets each up."""

import platform
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import need

ROOT = Path(__file__).parents[2]
ENGINE_TESTS = ["tests/engine", "tests/cache", "-k", "not torch and not mlx and not attention"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the emulators run there"),
]


def set_up(system):
    need("micromamba")
    command = [sys.executable, ROOT / "scripts/emulate.py", system]
    return Path(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip())


def assert_passes(python, *arguments):
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=ROOT, input="", capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.parametrize("tests", [["tests/platforms/test_anywhere.py"], ENGINE_TESTS], ids=["commands", "engine"])
def test_windows(tests):
    need("/usr/lib/wine/wine64")
    assert_passes(set_up("windows"), *tests)


def test_linux_on_arm64():
    need("qemu-aarch64", "/usr/aarch64-linux-gnu")
    assert_passes(set_up("arm64"), "tests/platforms/test_anywhere.py")


def test_the_module_links_for_apple_silicon():
    data = set_up("macos").read_bytes()
    magic, processor = struct.unpack_from("<II", data)
    assert (magic, processor) == (0xFEEDFACF, 0x0100000C)  # 64-bit Mach-O, for arm64
    assert b"_PyInit__core" in data and b"dotprod" in data
