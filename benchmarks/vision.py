"""From a 1024 x 768 image to the first token, beside llama.cpp, and the tower's error against F32.

    python benchmarks/vision.py LLAMA_CPP_BIN_DIR MODEL_DIR MMPROJ.gguf

The mmproj file is what llama.cpp's converter makes, with --mmproj, of the 0.8B from tests/data/tools/make_model.py.
Both times run from the start of the process, so they include loading.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from compare import QWENLET, TOOLS, model_file, run
from PIL import Image

from qwenlet.backends.native import NativeBackend
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.checkpoint.vision import open_vision
from qwenlet.core.vision import Picture
from qwenlet.model.vision import VisionTower


def error(mmproj: Path, text_width: int, image: Image.Image) -> float:
    def embeddings(exact: bool) -> np.ndarray:
        steps = VisionTower(
            NativeBackend(), open_vision(mmproj, mmproj, text_width), None if exact else quantize_rows
        ).encode(Picture(np.asarray(image)[None]))
        try:
            while True:
                next(steps)
        except StopIteration as finished:
            return finished.value

    exact = embeddings(True)
    return np.linalg.norm(embeddings(False) - exact) / np.linalg.norm(exact)


def seconds(*command: object) -> float:
    start = time.perf_counter()
    run(*command, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("llama", "models", "mmproj"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    drawn = Image.open(TOOLS.parent / "media/blue-bottom.jpg").convert("RGB")
    with tempfile.TemporaryDirectory() as folder:
        drawn.resize((1024, 768)).save(image := Path(folder, "image.png"))
        shared = [
            "-m",
            model_file(args.models, "0.8B", "Q4_K_M"),
            "--mmproj",
            args.mmproj,
            "--image",
            image,
            "--threads",
            os.cpu_count(),
        ]
        theirs = [
            args.llama / "llama-mtmd-cli",
            *shared,
            "-p",
            "Describe it.",
            "-n",
            1,
            "-c",
            4096,
            "--no-warmup",
            "--fit",
            "off",
        ]
        commands = (
            [*QWENLET, "run", *shared, "--max-tokens", 1, "Describe it."],
            [*theirs, "-fa", "on"],
            [*theirs, "-fa", "off"],
        )
        ours, *peer = map(
            statistics.median, zip(*([seconds(*command) for command in commands] for _ in range(args.rounds)))
        )
    print(f"qwenlet {ours:.1f} s, llama.cpp {min(peer):.1f} s: {ours / min(peer):.2f} of its time")
    random_error = error(args.mmproj, 1024, drawn.resize((1024, 768)))
    trained_error = error(TOOLS.parent / "mmproj-tiny-qwen35-F16.gguf", 256, drawn.resize((128, 96)))
    print(f"Relative error of the embeddings: random 0.8B tower {random_error:.2%}, tiny model's {trained_error:.2%}")


if __name__ == "__main__":
    main()
