"""Speed and memory beside llama.cpp and ik_llama.cpp, on the same files and threads.

    python benchmarks/compare.py LLAMA_CPP_BIN_DIR IK_BIN_DIR MODEL_DIR [--only TEXT ...] [--plot FILE]

Each folder holds a native build's llama-bench and llama-batched-bench, and llama.cpp's also llama-completion.
Missing models are written to MODEL_DIR with random weights. The engines take turns, and the medians are printed.
A peer runs with each of its plausible settings, and its best counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

TOOLS = Path(__file__).parents[1] / "tests/data/tools"
QWENLET = [sys.executable, "-m", "qwenlet"]
ENGINES = ("qwenlet", "llama.cpp", "ik_llama.cpp")


@dataclass
class Work:
    name: str
    size: str
    quant: str = "Q4_K_M"
    generate: int = 64
    depth: int = 0
    streams: int = 1


WORK = [
    Work("0.8B Q4_K_M", "0.8B"),
    Work("4B Q4_K_M", "4B", generate=24),
    Work("9B Q4_K_M", "9B", generate=16),
    Work("0.8B Q8_0", "0.8B", "Q8_0"),
    Work("0.8B Q4_K_M at depth 16,384", "0.8B", depth=16384),
    Work("0.8B Q4_K_M, 8 streams", "0.8B", generate=32, streams=8),
]


def run(*command: object, stderr: int = subprocess.DEVNULL) -> tuple[str, int]:
    """The output, and the peak resident bytes."""
    with subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        errors="replace",
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return output, usage.ru_maxrss * 1024


def model_file(folder: Path, size: str, quant: str, *flags: str) -> Path:
    path = folder / f"{size}-{quant}{''.join(flags)}.gguf"
    if not path.exists():
        run(sys.executable, TOOLS / "make_gguf.py", size, path, "--quant", quant, *flags)
    return path


def ours(work: Work, model: Path, threads: int) -> dict[str, float]:
    sizes = ["--generate", work.generate, "--depth", work.depth, "--streams", work.streams]
    return json.loads(run(*QWENLET, "bench", "-m", model, "--threads", threads, *sizes, "--repeat", 1, "--json")[0])


def peer(bin_dir: Path, flags: list[str], work: Work, model: Path, threads: int) -> dict[str, float]:
    common = ["-m", model, "-t", threads]
    if work.streams > 1:
        sizes = ["-c", 2048, "-npp", 16, "-ntg", work.generate, "-npl", work.streams]
        output, _ = run(
            bin_dir / "llama-batched-bench",
            *common,
            "-tb",
            threads,
            *sizes,
            *(flags[:1] if "-rtr" in flags else flags),
            stderr=subprocess.STDOUT,
        )
        return {"generate": float([line for line in output.splitlines() if line.startswith("|")][-1].split("|")[8])}
    if work.depth and "-rtr" in flags:  # its llama-bench has no depth, so the last row of a sweep stands in
        output, _ = run(
            bin_dir / "llama-sweep-bench",
            *common,
            "-tb",
            threads,
            "-c",
            work.depth + 512,
            "-ub",
            512,
            "-n",
            32,
            "--sweep-stride",
            work.depth // 512,
            "-rtr",
            stderr=subprocess.STDOUT,
        )
        cells = [line for line in output.splitlines() if line.startswith("|")][-1].split("|")
        return {"read": float(cells[5]), "generate": float(cells[7])}
    sizes = ["-p", 512, "-n", work.generate, *(["-d", work.depth] if work.depth else [])]
    output, peak = run(bin_dir / "llama-bench", *common, *sizes, "-r", 1, "-o", "json", *flags)
    read, generate = (row["avg_ts"] for row in json.loads(output[output.index("[\n") :]))
    return {"read": read, "generate": generate, "peak_memory_bytes": peak}


def seconds_to_first_token(*command: object) -> float:
    start, pipes = (
        time.perf_counter(),
        {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL},
    )
    with subprocess.Popen(list(map(str, command)), **pipes) as child:
        assert child.stdout.read(1), f"{command} printed nothing"
        elapsed = time.perf_counter() - start
        child.kill()
    return elapsed


def compare_start(args: argparse.Namespace) -> None:
    model, question = model_file(args.models, "0.8B", "Q4_K_M"), "What is the capital of France?"
    chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    theirs = [
        args.llama / "llama-completion",
        "-m",
        model,
        "-t",
        args.threads,
        "-p",
        chat,
        "-no-cnv",
        "--no-display-prompt",
    ]
    commands = {
        "qwenlet": [*QWENLET, "run", "-m", model, "--threads", args.threads, question],
        "llama.cpp": theirs,
        "llama.cpp with a 4K context and no warm-up": [*theirs, "-c", 4096, "--no-warmup", "--fit", "off"],
    }
    rounds = [[seconds_to_first_token(*command) for command in commands.values()] for _ in range(7)]
    print(
        "\nTo the first token:",
        "; ".join(f"{name} {statistics.median(s):.2f} s" for name, s in zip(commands, zip(*rounds))),
    )


def plot(rows: list[tuple[str, list[float]]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(rows) + 1), layout="constrained")
    for index, (engine, colour) in enumerate(zip(ENGINES, ("#2563eb", "#cbd5e1", "#64748b"))):
        ratios = [speeds[index] / max(speeds[1:]) for _, speeds in rows]
        bars = axes.barh([y + 0.28 * (index - 1) for y in range(len(rows))], ratios, 0.28, label=engine, color=colour)
        axes.bar_label(bars, [f"{speeds[index]:.1f}" for _, speeds in rows], padding=2, fontsize=7)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set_xlabel("Speed relative to the faster peer (labels: tokens per second)")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("llama", "ik", "models"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the names of the work to run, or `start`")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    args.models.mkdir(exist_ok=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as in an installed package
    os.environ["OMP_NUM_THREADS"] = str(args.threads)
    temporary = tempfile.TemporaryDirectory()
    yardstick = Path(temporary.name, "bandwidth")
    run("cc", "-O3", "-march=native", "-fopenmp", TOOLS / "bandwidth.c", "-o", yardstick)

    print(f"| Tokens per second | {' | '.join(ENGINES)} | Ratio | Share of limit |\n|{' --- |' * 6}")
    rows = []
    for work in [work for work in WORK if not args.only or work.name in args.only]:
        model, samples, bandwidths = model_file(args.models, work.size, work.quant), defaultdict(list), []
        variants = [(1, args.llama, ["-fa", "on"]), (2, args.ik, ["-rtr", "1"])]
        variants += [(1, args.llama, ["-fa", "off"]), (2, args.ik, [])] if not work.depth else []
        for _ in range(1 if work.depth else args.rounds):  # reading to the depth takes minutes
            samples[0, ""].append(ours(work, model, args.threads))
            bandwidths.append(1e9 * float(subprocess.run(yardstick, capture_output=True).stdout.split()[0]))
            for engine, bin_dir, flags in variants:
                samples[engine, str(flags)].append(peer(bin_dir, flags, work, model, args.threads))

        def medians(key: str, best=max, samples=samples) -> list[float]:
            of = {variant: statistics.median(run.get(key, 0) for run in runs) for variant, runs in samples.items()}
            return [best(value for (engine, _), value in of.items() if engine == index) for index in range(3)]

        limits = {
            "read": medians("read_limit")[0],
            "generate": work.streams * statistics.median(bandwidths) / medians("step_bytes")[0],
        }
        for key in ("generate",) if work.streams > 1 else ("read", "generate"):
            rows.append((f"{work.name}: {key}", speeds := medians(key)))
            cells = " | ".join(f"{speed:.1f}" for speed in speeds)
            print(
                f"| {rows[-1][0]} | {cells} | {speeds[0] / max(speeds[1:]):.2f} | {speeds[0] / limits[key]:.0%} |",
                flush=True,
            )
        if work.size == "9B":
            cells = " | ".join(f"{size / 1e9:.2f}" for size in medians("peak_memory_bytes", min))
            print(f"| {work.name}: peak GB | {cells} | | |")
        print(
            f"{work.name}: {statistics.median(bandwidths) / 1e9:.1f} GB/s, "
            f"{medians('outside_kernels')[0]:.1%} outside the kernels",
            file=sys.stderr,
        )
    if not args.only or "start" in args.only:
        compare_start(args)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
