"""What streaming through the server costs, beside the Python interface.

python benchmarks/serving.py MODEL_DIR
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import httpx
from compare import TOOLS, model_file

import qwenlet

sys.path.insert(0, str(TOOLS.parents[1]))
from helpers import serving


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
    streaming(model_file(folder, "0.8B", "Q4_K_M"))
