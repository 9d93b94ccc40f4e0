"""The C++ core without Python: under sanitizers, and on emulated processors."""

import os
import platform
import subprocess
from pathlib import Path

import pytest
from helpers import need

from qwenlet.backends.native import _core

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the cross tools run on x86-64 Linux")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def build(folder, *options, target="compare_kernels"):
    need("cmake")
    run("cmake", "-S", Path(__file__).parent, "-B", folder, "-DQWENLET_WERROR=ON", *options)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()), "--target", target)
    return folder / target


def cross(system, processor, compiler):
    need(compiler)
    return [
        f"-DCMAKE_SYSTEM_NAME={system}",
        f"-DCMAKE_SYSTEM_PROCESSOR={processor}",
        f"-DCMAKE_CXX_COMPILER={compiler}",
    ]


@pytest.mark.slow
def test_kernels_are_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    # Without inlining and unrolling, which take minutes under the sanitizers.
    program = build(tmp_path, "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all")
    assert run(program).split()[::2] == _core.instruction_sets()


@pytest.mark.parametrize("optimized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_neon_alone_with_dot_products_and_with_matrix_products(optimized, tmp_path):
    need("qemu-aarch64")
    options = [*cross("Linux", "aarch64", "aarch64-linux-gnu-g++"), "-DCMAKE_EXE_LINKER_FLAGS=-static"]
    program = build(tmp_path, *options, *(["-DCMAKE_BUILD_TYPE=Release"] if optimized else []))
    command = [program] if optimized else [program, "--quick"]
    # A Raspberry Pi 4, a Raspberry Pi 5, and a processor with every extension. Each checks only its fastest kernels.
    for cpu, fastest in (("cortex-a72", "neon"), ("cortex-a76", "dotprod"), ("max", "i8mm")):
        assert run("qemu-aarch64", "-cpu", cpu, *command, "--fastest").split() == [fastest, "agrees"]


@pytest.mark.slow
def test_vnni_under_emulation_and_an_old_processor_under_qemu(tmp_path):
    need("/usr/include/simde", "qemu-x86_64")
    for table in sorted({"avx512", "avxvnni"} - set(_core.instruction_sets())):
        assert "emulated agrees" in run(build(tmp_path, f"-DEMULATE={table}"))
    # Unoptimized code shares the most inline functions between tables, so a leaked instruction would show here.
    assert run("qemu-x86_64", "-cpu", "Nehalem", build(tmp_path, "-DEMULATE="), "--quick").split() == [
        "portable",
        "agrees",
    ]
