"""The speed of `qwenlet batch`. Its time is the whole command's, loading included.

    python benchmarks/batch.py peer LLAMA_CPP_BIN_DIR MODEL_DIR [--rows 500] [--sample 24]
    python benchmarks/batch.py invoices MODEL RELEASED_PYTHON [--rows 200] [--rounds 3]

`peer` is beside llama-server with 8 slots: rows of 20 tokens behind a 300-token instruction, 16 tokens out. The peer is
timed on a sample of the rows, after each of its slots has seen the instruction, with the instruction in the system
message and in the user's. Its best counts.

`invoices` extracts eight fields from each row, in turns with an earlier qwenlet that RELEASED_PYTHON has installed.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import invoices
from common import QWENLET, in_turn, model_file, run, served_by_llama, with_spread

from qwenlet.hub.locate import open_checkpoint

SLOTS, TOKENS_OUT = 8, 16
WORDS = "road river train shop rain grass mill noon night north key house green small late open"  # a token each


def peer(bin_dir: Path, model: Path, instruction: str, rows: list[str]) -> float:
    """Seconds a row."""
    best = []

    def ask(messages: list[tuple[str, str]]) -> int:
        body = {"messages": [{"role": role, "content": text} for role, text in messages], "max_tokens": TOKENS_OUT}
        body |= {"temperature": 0, "ignore_eos": True, "chat_template_kwargs": {"enable_thinking": False}}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()["timings"]["prompt_n"]

    with served_by_llama(bin_dir, model, "-t", os.cpu_count(), "-np", SLOTS, "-c", 1024 * SLOTS) as client:
        for place in ("system", "user"):
            chats = [
                [("system", instruction), ("user", row)] if place == "system" else [("user", f"{instruction}\n\n{row}")]
                for row in rows
            ]
            with ThreadPoolExecutor(SLOTS) as pool:
                list(pool.map(ask, chats[:SLOTS]))
                start, read = time.perf_counter(), list(pool.map(ask, chats[SLOTS:]))
            best.append((time.perf_counter() - start) / len(read))
            print(f"In the {place} message: {best[-1]:.3f} s and {sum(read) / len(read):.0f} tokens read a row")
    return min(best)


def beside_peer(args: argparse.Namespace) -> None:
    rng = random.Random(0)
    tokenizer = open_checkpoint(model := model_file(args.models, "0.8B", "Q4_K_M")).load_tokenizer()
    instruction = tokenizer.decode(tokenizer.encode(topics["objects"])[:300]).strip()
    rows = [" ".join(rng.choices(WORDS.split(), k=20)) for _ in range(args.rows)]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "in.csv")).write_text("\n".join(["text", *rows]))
        flags = ["-m", model, "--prompt", instruction + "\n\n{text}", "--max-tokens", TOKENS_OUT, "--json"]
        start, (output, peak) = time.perf_counter(), run(*QWENLET, "batch", source, "-o", f"{folder}/out.csv", *flags)
        ours, totals = (time.perf_counter() - start) / args.rows, json.loads(output)
    read, written = totals["prompt_tokens"] - totals["cached_tokens"], totals["completion_tokens"]
    print(f"qwenlet: {ours:.3f} s, {read / args.rows:.0f} tokens read and {written / args.rows:.0f} written a row")
    print(f"Peak memory {peak / 1e6:.0f} MB", flush=True)
    if args.sample:
        print(f"{peer(args.llama, model, instruction, rows[: SLOTS + args.sample]) / ours:.2f} times as fast")


def invoice_seconds(args: argparse.Namespace, name: str, python: object) -> float:
    """Runs the job once, and prints what it took."""
    rows = [invoices.invoice(seed) for seed in range(args.rows)]
    with tempfile.TemporaryDirectory() as folder:
        source, schema, answers = (Path(folder, file) for file in ("in.jsonl", "schema.json", "out.jsonl"))
        source.write_text("\n".join(json.dumps({"text": row.text}) for row in rows))
        schema.write_text(json.dumps(invoices.SCHEMA))
        flags = ["-m", args.model, "--schema", schema, "--prompt", invoices.INSTRUCTION + "\n\n{text}", "--json"]
        start = time.perf_counter()
        output, peak = run(python, "-m", "qwenlet", "batch", source, "-o", answers, "--threads", args.threads, *flags)
        seconds = time.perf_counter() - start
        written = map(json.loads, answers.read_text().splitlines())
        num_right = sum(invoices.num_right(row.values, answer) for row, answer in zip(rows, written))
    totals = json.loads(output)
    read = totals["prompt_tokens"] - totals["cached_tokens"]
    print(
        f"{name}: {seconds / args.rows:.2f} s, {read / args.rows:.0f} tokens read and "
        f"{totals['completion_tokens'] / args.rows:.0f} written a row; "
        f"{num_right} of {args.rows * len(invoices.TYPES)} fields right; peak {peak / 1e6:.0f} MB",
        flush=True,
    )
    return seconds


def beside_released(args: argparse.Namespace) -> None:
    pythons = {"qwenlet": sys.executable, "released": args.released}
    ratios = []
    for index in range(args.rounds):
        seconds = {name: invoice_seconds(args, name, pythons[name]) for name in in_turn(list(pythons), index)}
        ratios.append(seconds["released"] / seconds["qwenlet"])
    print(f"{with_spread(ratios)} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    benchmarks = parser.add_subparsers(required=True)
    with_peer = benchmarks.add_parser("peer")
    with_peer.add_argument("llama", type=Path)
    with_peer.add_argument("models", type=Path)
    with_peer.add_argument("--rows", type=int, default=500)
    with_peer.add_argument("--sample", type=int, default=24)
    with_peer.set_defaults(benchmark=beside_peer)
    with_released = benchmarks.add_parser("invoices")
    with_released.add_argument("model")
    with_released.add_argument("released", type=Path)
    with_released.add_argument("--rows", type=int, default=200)
    with_released.add_argument("--rounds", type=int, default=3)
    with_released.add_argument("--threads", type=int, default=os.cpu_count())
    with_released.set_defaults(benchmark=beside_released)
    args = parser.parse_args()
    args.benchmark(args)


if __name__ == "__main__":
    main()
