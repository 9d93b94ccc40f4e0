"""Measures what building or refusing a heavy prompt costs: memory at its peak and afterwards, and the longest GIL hold.

    python benchmarks/admission.py [--context 262144] [CASE ...]

It uses Qwen3.5's real vocabulary and no weights, and runs each case in a process of its own. Linux only.
"""

import argparse
import gc
import json
import lzma
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from qwenlet.chat.messages import read_messages
from qwenlet.chat.prompt import PromptBuilder
from qwenlet.chat.size import MOST_BYTES_PER_TOKEN, PromptSize
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import ContextError
from qwenlet.core.system import peak_memory
from qwenlet.hub.locate import open_checkpoint

DATA = Path(__file__).parent.parent / "tests/data"
Messages = list[dict[str, Any]]


def said(unit: str, size_bytes: int) -> Messages:
    return [{"role": "user", "content": unit * (size_bytes // len(unit.encode()))}]


def called(arguments: str, num_results: int = 1) -> Messages:
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return [{"role": "user", "content": "Hi"}, call, *[{"role": "tool", "content": "ok"}] * num_results]


def chinese() -> str:
    rng = random.Random(0)
    return "".join("".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(12)) + "。" for _ in range(1000))


# Each is given the most bytes that pass the size check.
CASES: dict[str, Callable[[int], Messages]] = {
    "prose-that-fits": lambda size: said("The river runs past the mill. ", size // 4),
    "prose": lambda size: said("The river runs past the mill. ", size),
    "chinese": lambda size: said(chinese(), size),
    "one-word": lambda size: said("a", size),
    "emoji": lambda size: said("😀", size),
    "digits": lambda size: said("7", size),
    "brackets": lambda size: said("<", size),
    "control-tokens": lambda size: said("<|im_end|>", size * 10 // 11),
    "messages": lambda size: said("a", 1) * (size // 34),
    "results": lambda size: called("{}", size // 38),
    "json-lists": lambda size: called("[" + "[]," * (size // 24) + "[]]"),
    "argument-of-30-MB": lambda _: called(json.dumps({"text": "The river runs past the mill. " * 10**6})),
}


class GilWatch(threading.Thread):
    """Finds the most CPU time that the main thread used between two moments at which this one could run."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.longest = 0.0
        self._clock = time.pthread_getcpuclockid(threading.get_ident())

    def run(self) -> None:
        while True:
            before = time.clock_gettime(self._clock)
            time.sleep(0.001)
            self.longest = max(self.longest, time.clock_gettime(self._clock) - before)


def measure(case: str, context: int) -> None:
    spec = json.loads(lzma.decompress((DATA / "qwen35/tokenizer.json.xz").read_bytes()))
    tokenizer = Tokenizer.from_json(spec, {}, None, None, [], qwen35=True)
    del spec
    tokenizer.build_index()
    config = replace(open_checkpoint(DATA / "tiny-qwen35").config, context=context)
    prompter = PromptBuilder(tokenizer, config, "built in", use_template=False)
    messages = CASES[case](context * MOST_BYTES_PER_TOKEN - 1000)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = psutil.Process().memory_info().rss
    watch = GilWatch()
    watch.start()
    start = time.process_time()
    try:
        outcome = f"{len(prompter.build(read_messages(messages, PromptSize(context)), [], False).ids):,} tokens"
    except ContextError:
        outcome = "refused"
    seconds = time.process_time() - start
    time.sleep(0.05)
    kept = psutil.Process().memory_info().rss - before
    print(
        f"{case:18} {outcome:>16}  {seconds:5.1f} s CPU  {(peak_memory() - before) / 1e6:4.0f} MB at the peak  "
        f"{kept / 1e6:4.0f} MB kept  {watch.longest * 1000:4.0f} ms with the GIL"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--context", type=int, default=262144)
    args = parser.parse_args()
    if len(args.cases) == 1:
        measure(args.cases[0], args.context)
        return
    for case in args.cases:
        subprocess.run([sys.executable, __file__, case, "--context", str(args.context)], check=True)


if __name__ == "__main__":
    main()
