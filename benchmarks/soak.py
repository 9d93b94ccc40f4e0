"""A bounded soak of the server on loopback, with the tiny model.

python benchmarks/soak.py [--requests 2000] [--clients 32]

One request in ten is heavy, malformed or abandoned. The server and its children are killed if they pass 2 GB together.
It exits 1 after a 5xx, a wrong answer or that kill.
"""

import argparse
import base64
import io
import json
import random
import re
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import httpx
import psutil
from reportlab.pdfgen.canvas import Canvas

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from helpers import CASES, serving

CAP_BYTES = 2 * 10**9
IDLE_SECONDS = 6  # at the end, before the memory is read
CHAT = "/v1/chat/completions"
ANSWERS = [case for case in CASES.values() if not (case["think"] or case["tools"])]
TEXT_OF_CHUNK = {
    CHAT: lambda chunk: chunk["choices"][0]["delta"].get("content", ""),
    "/v1/messages": lambda chunk: chunk.get("delta", {}).get("text", ""),
    "/v1/responses": lambda chunk: chunk.get("delta", ""),
    "/api/chat": lambda chunk: chunk["message"]["content"],
}


@dataclass(frozen=True)
class Outcome:
    kind: str
    result: str
    first_token_seconds: float | None = None  # of a short request


def asking(content: object, **more: object) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 8} | more).encode()


def attached(data: bytes) -> dict[str, str]:
    return {"type": "file", "file": "data:;base64," + base64.b64encode(data).decode()}


@cache
def scan() -> bytes:
    """2,000 pages without text."""
    canvas = Canvas(out := io.BytesIO())
    for _ in range(2000):
        canvas.rect(10, 10, 400, 400, fill=1)
        canvas.showPage()
    canvas.save()
    return out.getvalue()


@cache
def oversized(where: str) -> bytes:
    text = "The river runs past the mill. " * 1_000_000
    return (
        asking(text) if where == "message" else asking("Hi", tools=[{"function": {"name": "f", "description": text}}])
    )


def recursive_tool() -> bytes:
    node = {"anyOf": [{"type": "string"}, *[{"$ref": "#/$defs/n"}] * 80]}
    schema = {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}}, "$defs": {"n": node}}
    return asking("Hi", tool_choice="required", tools=[{"function": {"name": "t", "parameters": schema}}])


# By kind: its route, its body for a seed, and after how many seconds its client hangs up.
TROUBLE: dict[str, tuple[str, Callable[[int], bytes], float]] = {
    "30 MB message": (CHAT, lambda _: oversized("message"), 300),
    "30 MB tool": (CHAT, lambda _: oversized("tool"), 300),
    "list with a null": ("/v1/completions", lambda _: json.dumps({"prompt": [1] * 500_000 + [None]}).encode(), 300),
    "recursive tool": (CHAT, lambda _: recursive_tool(), 300),
    "n=64": (CHAT, lambda seed: asking(f"{seed} Count to 20.", n=64), 300),
    "3,000 tokens": (CHAT, lambda seed: asking(f"{seed} " + "The road turns north. " * 600), 300),
    "200 attachments": (CHAT, lambda seed: asking([attached(b"%d" % (seed + i)) for i in range(200)]), 1),
    "cut JSON": (CHAT, lambda _: asking("Hi")[:-9], 300),
    "deep JSON": (CHAT, lambda _: b"[" * 99_999, 300),
    "abandoned scan": (CHAT, lambda seed: asking([attached(scan() + b"%%%d" % seed)]), 1),
    "abandoned prompt": (CHAT, lambda seed: asking(f"{seed} " + "Rain fell all night. " * 4000), 1),
    "abandoned reply": (CHAT, lambda seed: asking(f"{seed} Hi", ignore_eos=True, max_tokens=99_999), 1),
}


def troublesome(client: httpx.Client, seed: int) -> Outcome:
    kind = list(TROUBLE)[seed // 10 % len(TROUBLE)]
    route, body, patience = TROUBLE[kind]
    try:
        return Outcome(kind, str(client.post(route, content=body(seed), timeout=patience).status_code))
    except httpx.TimeoutException:
        return Outcome(kind, "hung up" if patience == 1 else "FAILED: no answer")


def short(client: httpx.Client, seed: int) -> Outcome:
    rng = random.Random(seed)
    route = rng.choice(list(TEXT_OF_CHUNK))
    case = rng.choice(ANSWERS)
    field = "input" if route == "/v1/responses" else "messages"
    greedy = {"options": {"temperature": 0}} if route == "/api/chat" else {"temperature": 0}
    start = time.perf_counter()
    first_token_seconds = None
    text = ""
    with client.stream("POST", route, json={field: case["messages"], "stream": True} | greedy) as response:
        for line in response.iter_lines():
            data = line.removeprefix("data: ")
            if response.is_success and data.startswith("{"):
                text += TEXT_OF_CHUNK[route](json.loads(data))
            if text and first_token_seconds is None:
                first_token_seconds = time.perf_counter() - start
    result = "right" if text == case["raw"] else f"FAILED: {response.status_code} {text!r:.40}"
    return Outcome("short", result, first_token_seconds)


class Watch(threading.Thread):
    """Follows the server's memory, and how long /health takes, which is how long its event loop was held."""

    def __init__(self, pid: int, url: str) -> None:
        super().__init__(daemon=True)
        self.server = psutil.Process(pid)
        self.url = url
        self.sizes: list[int] = []
        self.slowest_seconds = 0.0

    def run(self) -> None:
        with suppress(httpx.TransportError), httpx.Client(timeout=60) as client:
            while self.server.is_running():
                self.slowest_seconds = max(
                    self.slowest_seconds, client.get(f"{self.url}/health").elapsed.total_seconds()
                )
                with suppress(psutil.NoSuchProcess):
                    self.sizes.append(sum(p.memory_info().rss for p in [self.server, *self.server.children()]))
                if self.sizes and self.sizes[-1] > CAP_BYTES:
                    self.server.kill()
                time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    args = parser.parse_args()
    for prepare in (scan, lambda: oversized("message"), lambda: oversized("tool")):
        prepare()
    with serving("--cache-memory", "200MB") as server, httpx.Client(base_url=server.url, timeout=300) as client:
        watch = Watch(server.pid, server.url)
        watch.start()
        start = time.perf_counter()
        with ThreadPoolExecutor(args.clients) as pool:
            outcomes = list(
                pool.map(lambda n: (troublesome if n % 10 == 9 else short)(client, n), range(args.requests))
            )
        seconds = time.perf_counter() - start
        sizes = list(watch.sizes)
        time.sleep(IDLE_SECONDS)
        idle = [process.memory_info().rss for process in (watch.server, *watch.server.children())]
        cache = re.findall(r"^qwenlet_cache_bytes (.*)", client.get("/metrics").text, re.M)[0]
    for (kind, result), count in sorted(Counter((outcome.kind, outcome.result) for outcome in outcomes).items()):
        print(f"{kind}: {result} x {count}")
    waits = sorted(outcome.first_token_seconds for outcome in outcomes if outcome.first_token_seconds)
    fifth = len(sizes) // 5
    fifths = [round(statistics.median(sizes[i * fifth : (i + 1) * fifth]) / 1e6) for i in range(5)]
    print(f"{seconds:.0f} s in all. Slowest /health: {watch.slowest_seconds:.2f} s")
    print(f"A short request's first token: median {statistics.median(waits):.2f} s, slowest {waits[-1]:.2f} s")
    print(f"Median MB in each fifth: {fifths}; peak {max(sizes) / 1e6:.0f}")
    print(f"MB when idle: {idle[0] / 1e6:.0f}, of which the cache has {float(cache) / 1e6:.0f}")
    print(f"MB in decoders, which exit after 30 idle seconds: {sum(idle[1:]) / 1e6:.0f}")
    sys.exit(any(outcome.result.startswith(("5", "FAILED")) for outcome in outcomes))


if __name__ == "__main__":
    main()
