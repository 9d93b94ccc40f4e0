"""Speed through `qwenlet serve`, beside llama.cpp and ik_llama.cpp on the same files and threads.

    python benchmarks/compare.py LLAMA_CPP_BIN_DIR IK_BIN_DIR MODEL_DIR [--only TEXT ...] [--quick] [--released PYTHON]

Each folder holds a build's llama-bench, and ik_llama.cpp's also llama-batched-bench. For the AVX2 figures, give builds
for AVX2 and set QWENLET_KERNELS=avx2. Missing models are written to MODEL_DIR with random weights. PYTHON has an
earlier qwenlet installed, which then takes turns too, and which the long prompt is compared with.

Every setting of both peers is tried once, and each peer's best then takes turns with qwenlet, unless it is far behind
the other. A round's ratio is to the peer whose median is the higher. --quick tries nothing, and takes ik_llama.cpp with
repacking.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from common import in_turn, model_file, run, served, with_spread

PROMPT_TOKENS = 512
LONG_PROMPT_TOKENS = 12_000
SHORT_PROMPT_TOKENS = 2
LLAMA_SETTINGS = (["-fa", "on"], ["-fa", "off"])
IK_SETTINGS = (["-rtr", "1"], [])  # with and without repacking
CONTENDING = 0.75  # of the faster peer's speed


@dataclass(frozen=True)
class Trial:
    speed: float  # in tokens a second
    again: Callable[[], float]


@dataclass(frozen=True)
class Work:
    size: str
    quant: str
    decoded: int = 0  # tokens for each stream; with none it is a prefill
    streams: int = 1

    @property
    def name(self) -> str:
        kind = f"{self.streams} streams" if self.streams > 1 else "decode" if self.decoded else "prefill"
        return f"{self.size} {self.quant}: {kind}"


WORK = [
    Work("0.8B", "Q4_K_M"),
    Work("4B", "Q4_K_M"),
    Work("0.8B", "Q4_K_M", 128),
    Work("4B", "Q4_K_M", 32),
    Work("0.8B", "Q8_0"),
    Work("0.8B", "Q8_0", 128),
    Work("0.8B", "Q4_K_M", 32, streams=8),
]


def seconds_for(client: httpx.Client, prompt_tokens: int, max_tokens: int, streams: int = 1) -> float:
    """Until every stream has its whole reply to a new prompt of random tokens, with the model's default sampling."""

    def complete(_: int) -> None:
        prompt = random.choices(range(1000, 40_000), k=prompt_tokens)
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        usage = client.post("/v1/completions", json=body).raise_for_status().json()["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt_tokens, max_tokens), usage

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(complete, range(streams)))
    return time.perf_counter() - start


def ours(client: httpx.Client, work: Work) -> float:
    if not work.decoded:
        return PROMPT_TOKENS / seconds_for(client, PROMPT_TOKENS, 1)
    to_first = seconds_for(client, SHORT_PROMPT_TOKENS, 1, work.streams)
    to_last = seconds_for(client, SHORT_PROMPT_TOKENS, 1 + work.decoded, work.streams)
    return work.streams * work.decoded / (to_last - to_first)


def peer(bin_dir: Path, flags: list[str], work: Work, model: Path, threads: int) -> float:
    shared = ["-m", model, "-t", threads]
    if work.streams > 1:
        sizes = ["-c", 2048, "-npp", 16, "-ntg", work.decoded, "-npl", work.streams]
        command = [bin_dir / "llama-batched-bench", *shared, "-tb", threads, *sizes, *flags[:1]]
        output, _ = run(*command, stderr=subprocess.STDOUT)
        last_row = [line for line in output.splitlines() if line.startswith("|")][-1]
        return float(last_row.split("|")[8])
    sizes = ["-p", 0 if work.decoded else PROMPT_TOKENS, "-n", work.decoded]
    output, _ = run(bin_dir / "llama-bench", *shared, *sizes, "-r", 1, "-o", "json", *flags)
    return json.loads(output[output.index("[\n") :])[0]["avg_ts"]


def at_its_best(bin_dir: Path, settings: tuple[list[str], ...], work: Work, model: Path, threads: int) -> Trial:
    runs = [partial(peer, bin_dir, flags, work, model, threads) for flags in settings]
    return max((Trial(timed(), timed) for timed in runs), key=lambda trial: trial.speed)


def contenders(args: argparse.Namespace, work: Work, model: Path) -> dict[str, Callable[[], float]]:
    """What times each peer that takes turns with qwenlet."""
    if args.quick:
        return {"ik_llama.cpp": partial(peer, args.ik, IK_SETTINGS[0], work, model, args.threads)}
    trials = {"ik_llama.cpp": at_its_best(args.ik, IK_SETTINGS, work, model, args.threads)}
    if work.streams == 1:
        trials["llama.cpp"] = at_its_best(args.llama, LLAMA_SETTINGS, work, model, args.threads)
    least = CONTENDING * max(trial.speed for trial in trials.values())
    return {name: trial.again for name, trial in trials.items() if trial.speed >= least}


def compare(args: argparse.Namespace, work: Work) -> None:
    model = model_file(args.models, work.size, work.quant)
    peers = contenders(args, work, model)
    pythons = {"qwenlet": sys.executable} | ({"released": args.released} if args.released else {})
    with ExitStack() as stack:
        engines = dict(peers)
        for name, python in pythons.items():
            client = stack.enter_context(served(model, "--threads", args.threads, python=python))
            seconds_for(client, 64, 4)
            engines[name] = partial(ours, client, work)
        rounds = [{name: engines[name]() for name in in_turn(list(engines), index)} for index in range(args.rounds)]

    def ratio_to(name: str) -> str:
        return with_spread([speeds["qwenlet"] / speeds[name] for speeds in rounds]) if name in engines else ""

    medians = {name: statistics.median(speeds[name] for speeds in rounds) for name in engines}
    fastest = max(peers, key=medians.get)
    speeds = f"{medians['qwenlet']:.1f} | {fastest}, {medians[fastest]:.1f}"
    print(f"| {work.name} | {speeds} | {ratio_to(fastest)} | {ratio_to('released')} |", flush=True)


def compare_long_prompt(args: argparse.Namespace) -> None:
    model = model_file(args.models, "0.8B", "Q4_K_M")
    flags = ["--threads", args.threads]
    with served(model, *flags) as now, served(model, *flags, python=args.released) as before:
        rounds = [[seconds_for(client, LONG_PROMPT_TOKENS, 1) for client in (now, before)] for _ in range(args.rounds)]
    seconds = statistics.median(new for new, _ in rounds)
    ratio = with_spread([old / new for new, old in rounds])
    print(f"A cold prompt of {LONG_PROMPT_TOKENS:,} tokens takes {seconds:.1f} s: {ratio} times as fast as before")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("llama", "ik", "models"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--released", type=Path)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the work to run, or `long`")
    args = parser.parse_args()
    args.models.mkdir(exist_ok=True)
    print(f"| Tokens a second | qwenlet | The faster peer | Ratio | To the release |\n|{' --- |' * 5}")
    for work in WORK:
        if any(part in work.name for part in args.only):
            compare(args, work)
    if args.released and {"", "long"} & set(args.only):
        compare_long_prompt(args)


if __name__ == "__main__":
    main()
