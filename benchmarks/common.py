"""What the benchmarks share: model files, processes, and the way a ratio is reported."""

import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

TOOLS = Path(__file__).parents[1] / "tests/data/tools"
QWENLET = [sys.executable, "-m", "qwenlet"]


def run(*command: object, stderr: int = subprocess.DEVNULL) -> tuple[str, int]:
    """The output, and the peak resident bytes."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen(list(map(str, command)), text=True, errors="replace", **pipes) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return output, usage.ru_maxrss * 1024


def model_file(folder: Path, size: str, quant: str, *flags: str) -> Path:
    """A GGUF file with random weights, which is written if it is missing."""
    path = folder / f"{size}-{quant}{''.join(flags)}.gguf"
    if not path.exists():
        run(sys.executable, TOOLS / "make_gguf.py", size, path, "--quant", quant, *flags)
    return path


@contextmanager
def served(model: Path, *flags: object, python: object = sys.executable) -> Iterator[httpx.Client]:
    """A client of `qwenlet serve`, with the prefix cache on and speculation off."""
    command = [python, "-m", "qwenlet", "serve", "-m", model, "--port", 0, "--no-speculate", *flags]
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stderr:
        server = subprocess.Popen(list(map(str, command)), stderr=stderr)
        try:
            while not (found := re.search(r"^Serving .*(http://[\d.:]+)", log.read_text(), re.MULTILINE)):
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            with httpx.Client(base_url=found[1], timeout=None) as client:
                yield client
        finally:
            server.kill()
            server.wait()


@contextmanager
def served_by_llama(bin_dir: Path, model: Path, *flags: object) -> Iterator[httpx.Client]:
    """A client of llama-server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [bin_dir / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", port, *flags]
    server = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None) as client:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            yield client
    finally:
        server.kill()
        server.wait()


def in_turn(names: Sequence[str], round_index: int) -> list[str]:
    """The order of the contenders in a round. Each goes first as often as the others."""
    first = round_index % len(names)
    return [*names[first:], *names[:first]]


def with_spread(ratios: Sequence[float]) -> str:
    """The median of the rounds, and their range."""
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
