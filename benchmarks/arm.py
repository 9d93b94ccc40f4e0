"""Estimates prefill's innermost loop on Arm cores, with dot products and with i8mm. Nothing is run.

    python benchmarks/arm.py [--mca llvm-mca-19]

It needs aarch64-linux-gnu-g++, and an llvm-mca that knows the cores. Caches, unpacking and scaling are left out.
"""

import argparse
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "csrc"
CORES = ("cortex-a510", "neoverse-n2", "neoverse-v1", "neoverse-v2")
COMPILER = ["aarch64-linux-gnu-g++", "-std=c++20", "-O2", "-ffp-contract=off", "-fno-schedule-insns", f"-I{SOURCES}"]
ITERATIONS = 100


@dataclass(frozen=True)
class Kernel:
    method: str  # the struct that has the tile
    flags: tuple[str, ...]
    instruction: str
    multiply_adds: int  # of one such instruction


DOTPROD = Kernel("RoundedBytes", ("-march=armv8.2-a+dotprod",), "sdot", 16)
I8MM = Kernel("RoundedMatrices", ("-march=armv8.2-a+dotprod+i8mm", "-DQWENLET_I8MM"), "smmla", 32)


def output_of(command: list[str], text: str) -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def innermost_loop(kernel: Kernel) -> str:
    """The assembly of the shortest loop that has the kernel's instruction, without its branch."""
    tile = f"qwenlet::{kernel.method}::tile<qwenlet::{kernel.method}::kTokens>"
    source = f'#include "kernels/linear.h"\nvoid* tile = reinterpret_cast<void*>({tile});\n'
    command = [*COMPILER, "-DQWENLET_NEON", "-DQWENLET_DOTPROD", *kernel.flags, "-S", "-x", "c++", "-", "-o", "-"]
    loops = re.findall(r"^(\.L\d+):\n(?=(.*?)^\tb\w+\t\1$)", output_of(command, source), re.MULTILINE | re.DOTALL)
    return min((body for _, body in loops if kernel.instruction in body), key=len)


def multiply_adds_a_cycle(mca: str, core: str, kernel: Kernel, loop: str) -> float:
    report = output_of([mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"], loop)
    cycles = int(report.partition("Total Cycles:")[2].split()[0])
    return ITERATIONS * loop.count(kernel.instruction) * kernel.multiply_adds / cycles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mca", default="llvm-mca")
    args = parser.parse_args()
    loops = {kernel: innermost_loop(kernel) for kernel in (DOTPROD, I8MM)}
    print("| Multiply-adds a cycle | `dotprod` | `i8mm` | Ratio |\n| --- | --- | --- | --- |")
    for core in CORES:
        dotprod, i8mm = (multiply_adds_a_cycle(args.mca, core, kernel, loop) for kernel, loop in loops.items())
        print(f"| {core} | {dotprod:.0f} | {i8mm:.0f} | {i8mm / dotprod:.1f} |")


if __name__ == "__main__":
    main()
