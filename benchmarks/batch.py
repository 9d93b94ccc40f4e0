"""`qwenlet batch` beside llama-server with 8 slots: rows of 20 tokens behind a 300-token instruction, 16 tokens out.

    python benchmarks/batch.py LLAMA_CPP_BIN_DIR MODEL_DIR [--rows 500] [--sample 24]

qwenlet's time is the whole command's, loading included. The peer is timed on a sample of the rows, after each of its
slots has seen the instruction, with the instruction in the system message and in the user's. Its best counts.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import httpx
from common import QWENLET, model_file, run

from qwenlet.hub.locate import open_checkpoint

SLOTS, TOKENS_OUT = 8, 16
WORDS = "road river train shop rain grass mill noon night north key house green small late open"  # a token each


def peer(bin_dir: Path, model: Path, instruction: str, rows: list[str]) -> float:
    """Seconds a row."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", model, "-t", os.cpu_count(), "-np", SLOTS, "-c", 1024 * SLOTS, "--host", "127.0.0.1", "--port", port]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    client, best = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=3600), []

    def ask(messages: list[tuple[str, str]]) -> int:
        body = {"messages": [{"role": role, "content": text} for role, text in messages], "max_tokens": TOKENS_OUT}
        body |= {"temperature": 0, "ignore_eos": True, "chat_template_kwargs": {"enable_thinking": False}}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()["timings"]["prompt_n"]

    with subprocess.Popen(list(map(str, [bin_dir / "llama-server", *flags])), **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            for place in ("system", "user"):
                chats = [
                    [("system", instruction), ("user", row)]
                    if place == "system"
                    else [("user", f"{instruction}\n\n{row}")]
                    for row in rows
                ]
                with ThreadPoolExecutor(SLOTS) as pool:
                    list(pool.map(ask, chats[:SLOTS]))
                    start, read = time.perf_counter(), list(pool.map(ask, chats[SLOTS:]))
                best.append((time.perf_counter() - start) / len(read))
                print(f"In the {place} message: {best[-1]:.3f} s and {sum(read) / len(read):.0f} tokens read a row")
        finally:
            server.kill()
    return min(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--sample", type=int, default=24)
    args, rng = parser.parse_args(), random.Random(0)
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


if __name__ == "__main__":
    main()
