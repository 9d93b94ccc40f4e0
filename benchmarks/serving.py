"""A soak of the server on loopback, and what streaming through it costs.

python benchmarks/serving.py MODEL_DIR
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from compare import TOOLS, model_file

import qwenlet

sys.path.insert(0, str(TOOLS.parents[1]))
from helpers import CASES, serving

ANSWERS = [case for case in CASES.values() if not case["think"] and "<tool_call>" not in case["raw"]]
PIECES = {  # how to find the text in a streamed chunk
    "/v1/chat/completions": lambda chunk: chunk["choices"][0]["delta"].get("content", ""),
    "/v1/messages": lambda chunk: chunk.get("delta", {}).get("text", ""),
    "/v1/responses": lambda chunk: chunk.get("delta", ""),
    "/api/chat": lambda chunk: chunk["message"]["content"],
}


def one_request(client: httpx.Client, seed: int) -> str:
    rng = random.Random(seed)
    route, kind = rng.choice(list(PIECES)), rng.choices(["answer", "disconnect", "bad body"], [8, 1, 1])[0]
    case = rng.choice([case for case in ANSWERS if not case["tools"] or route in ("/v1/chat/completions", "/api/chat")])
    body = {"messages": case["messages"], "input": case["messages"], "tools": case["tools"], "stream": True}
    body |= {"temperature": 0, "options": {"temperature": 0}}
    if kind == "bad body":
        content = rng.choice([json.dumps(body)[:-9], json.dumps(body | {"messages": 3, "input": 3}), "[" * 9999])
        return f"bad body: {client.post(route, content=content).status_code}"
    if kind == "disconnect":  # a new prompt each time, so that the cache keeps turning over
        body["messages"] = body["input"] = [{"role": "user", "content": f"{seed} Count to 20."}]
    with client.stream("POST", route, json=body) as response:
        lines = (line.removeprefix("data: ") for line in response.iter_lines())
        pieces = (PIECES[route](json.loads(line)) for line in lines if line.startswith("{"))
        if kind == "disconnect":
            next(pieces)
            return f"disconnect: {response.status_code}"
        return f"{'right' if ''.join(pieces) == case['raw'] else 'WRONG'} answer: {response.status_code}"


def soak() -> None:
    with serving("--cache-memory", "100MB") as server, httpx.Client(base_url=server.url, timeout=120) as client:
        outcomes, resident = Counter(), []
        with ThreadPoolExecutor(32) as pool:
            for done, outcome in enumerate(pool.map(lambda seed: one_request(client, seed), range(2000)), 1):
                outcomes[outcome] += 1
                if done % 400 == 0:
                    resident.append(round(psutil.Process(server.pid).memory_info().rss / 1e6))
    print(f"Soak: {dict(outcomes)}; resident MB after every 400: {resident}")


def streaming(model: Path) -> None:
    options = {"max_tokens": 64, "ignore_eos": True, "seed": 0}
    body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True} | options
    with serving("--no-speculate", model=model) as server, qwenlet.load(model, speculate=False) as local:
        client, ratios = httpx.Client(timeout=60), []
        for _ in range(15):
            start = time.perf_counter()
            list(local.stream("Hello", **options))
            middle = time.perf_counter()
            with client.stream("POST", f"{server.url}/v1/chat/completions", json=body) as response:
                list(response.iter_lines())
            ratios.append((middle - start) / (time.perf_counter() - middle))
    print(f"Streaming through the server keeps {statistics.median(ratios):.1%} of the Python interface's speed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path)
    folder = parser.parse_args().models
    folder.mkdir(exist_ok=True)
    soak()
    streaming(model_file(folder, "0.8B", "Q4_K_M"))
