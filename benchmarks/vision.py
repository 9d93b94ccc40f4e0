"""From a 1024 x 768 image to the first token, beside llama.cpp or a release, and the tower's error against F32.

    python benchmarks/vision.py MODEL_DIR [--llama BIN_DIR] [--released PYTHON] [--rounds N] [--pictures FILE ...]

Times run from the start of the process, so they include loading, and the rounds are interleaved. --released takes the
Python of an environment with an earlier qwenlet. The text model is the 0.8B, with random weights. Its tower has the
layers of google/vit-base-patch16-224, which are of the same shapes, because random ones hide the error of rounding.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import TOOLS, model_file, run, with_spread
from PIL import Image

from qwenlet.backends.native import NativeBackend
from qwenlet.media.sizing import fitted
from qwenlet.quantize.layout import mmproj_layout
from qwenlet.quantize.writing import write_gguf

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from towers import TEXT_WIDTH, Unrotated, embeddings, error, vit


def mmproj_file(folder: Path) -> Path:
    """The tower in F16, which is written if it is missing."""
    path = folder / "mmproj-vit-F16.gguf"
    if not path.exists():
        layout = mmproj_layout(vit(), "vit", TEXT_WIDTH)
        write_gguf(path, layout.settings, layout.tensors, 1, f"Writing {path.name}")
    return path


def measured(*command: object) -> tuple[float, int]:
    """Seconds, and the peak resident bytes."""
    start = time.perf_counter()
    _, peak_bytes = run(*command)
    return time.perf_counter() - start, peak_bytes


def commands(args: argparse.Namespace, image: Path) -> dict[str, list[object]]:
    """What is timed, with this qwenlet first."""
    model = model_file(args.models, "0.8B", "Q4_K_M")
    shared = ["-m", model, "--mmproj", mmproj_file(args.models), "--image", image, "--threads", args.threads]
    ours = ["-m", "qwenlet", "run", *shared, "--max-tokens", 1, "Describe it."]
    found = {"qwenlet": [sys.executable, *ours]}
    if args.released:
        found["the release"] = [args.released, *ours]
    if args.llama:
        quick_start = ["-c", 4096, "--no-warmup", "--fit", "off"]
        theirs = [args.llama / "llama-mtmd-cli", *shared, "-p", "Describe it.", "-n", 1, *quick_start, "-fa"]
        found["llama.cpp"] = [*theirs, min(("on", "off"), key=lambda switch: measured(*theirs, switch))]
    return found


def report_times(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "image.png")
        Image.open(TOOLS.parent / "media/blue-bottom.jpg").convert("RGB").resize((1024, 768)).save(image)
        timed = commands(args, image)
        rounds = [{name: measured(*command) for name, command in timed.items()} for _ in range(args.rounds)]
    for name in timed:
        seconds, peak_bytes = (statistics.median(values) for values in zip(*(each[name] for each in rounds)))
        share = with_spread([each["qwenlet"][0] / each[name][0] for each in rounds])
        comparison = "" if name == "qwenlet" else f". qwenlet takes {share} of its time"
        print(f"{name}: {seconds:.1f} s, {peak_bytes / 1e6:.0f} MB{comparison}")


def report_errors(args: argparse.Namespace) -> None:
    pixels = (args.image_tokens * 32 * 32,) * 2
    images = [Image.open(path).convert("RGB") for path in args.pictures]
    images = [image.resize(fitted(*image.size, pixels)) for image in images]
    backend = NativeBackend(args.threads)
    checkpoint = vit()
    rounded, exact = (embeddings(backend, checkpoint, images, exact, Unrotated) for exact in (False, True))
    for path, actual, expected in zip(args.pictures, rounded, exact):
        by_token = error(actual, expected, axis=1)
        tokens = f"the median token by {np.median(by_token):.2%}, and the worst by {by_token.max():.2%}"
        print(f"{path.name}: off by {error(actual, expected):.2%}, {tokens}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--llama", type=Path)
    parser.add_argument("--released", type=Path)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pictures", nargs="+", type=Path, default=[], help="to measure the error on")
    parser.add_argument("--image-tokens", type=int, default=192, help="about how many each of those is resized to")
    args = parser.parse_args()
    if args.rounds:
        report_times(args)
    if args.pictures:
        report_errors(args)


if __name__ == "__main__":
    main()
