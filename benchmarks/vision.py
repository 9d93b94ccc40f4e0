"""From a 1024 x 768 image to the first token, beside llama.cpp, and the tower's error against F32.

    python benchmarks/vision.py LLAMA_CPP_BIN_DIR MODEL_DIR MMPROJ.gguf [--photos FILE ...] [--rounds N]

The mmproj file is what llama.cpp's converter makes, with --mmproj, of the 0.8B from tests/data/tools/make_model.py.
Both times run from the start of the process, so they include loading. Random weights have no outliers, so the error is
also measured with the layers of google/vit-base-patch16-224, which have the shapes of the 0.8B's tower.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import QWENLET, TOOLS, model_file, run, with_spread
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

from qwenlet.backends.native import NativeBackend
from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.core.vision import Picture, VisionCheckpoint
from qwenlet.hub.locate import open_vision
from qwenlet.model.vision import TABLE_SIDE, VisionTower

VIT_NAMES = {
    "ln1": "layernorm_before",
    "attn_q": "attention.attention.query",
    "attn_k": "attention.attention.key",
    "attn_v": "attention.attention.value",
    "attn_out": "attention.output.dense",
    "ln2": "layernorm_after",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
}


class Unrotated(VisionTower):
    """The ViT was trained without rotary positions."""

    def _rotation(self, places: np.ndarray) -> np.ndarray:
        return super()._rotation(0 * places)


def with_vit_weights(tower: VisionCheckpoint) -> VisionCheckpoint:
    """The tower with the ViT's embeddings, layers and last norm. Only the merger stays random."""
    vit = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))
    patches = vit["vit.embeddings.patch_embeddings.projection.weight"]
    places = vit["vit.embeddings.position_embeddings"][0, 1:].reshape(14, 14, -1)
    nearest = np.arange(TABLE_SIDE) * 14 // TABLE_SIDE
    tensors = {
        "patch_embd.weight": np.stack([patches / 2] * 2, 2).reshape(len(patches), -1),  # over two frames
        "patch_embd.bias": vit["vit.embeddings.patch_embeddings.projection.bias"],
        "position_embd.weight": places[nearest][:, nearest].reshape(TABLE_SIDE**2, -1),
    }
    for kind in ("weight", "bias"):
        tensors[f"post_ln.{kind}"] = vit[f"vit.layernorm.{kind}"]
        for layer in range(tower.num_layers):
            for ours, theirs in VIT_NAMES.items():
                tensors[f"blk.{layer}.{ours}.{kind}"] = vit[f"vit.encoder.layer.{layer}.{theirs}.{kind}"]
    return replace(tower, read=lambda name: tensors[name] if name in tensors else tower.read(name))


def embeddings(tower: VisionTower, image: Image.Image) -> np.ndarray:
    steps = tower.encode(Picture(np.asarray(image)[None]))
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        return finished.value


def error(checkpoint: VisionCheckpoint, images: list[Image.Image], kind: type[VisionTower] = VisionTower) -> float:
    towers = [kind(NativeBackend(), checkpoint, quantize) for quantize in (None, quantize_rows)]
    exact, rounded = (np.vstack([embeddings(tower, image) for image in images]) for tower in towers)
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def seconds(*command: object) -> float:
    start = time.perf_counter()
    run(*command)
    return time.perf_counter() - start


def compare(args: argparse.Namespace, image: Path) -> None:
    model = model_file(args.models, "0.8B", "Q4_K_M")
    shared = ["-m", model, "--mmproj", args.mmproj, "--image", image, "--threads", os.cpu_count()]
    ours = [*QWENLET, "run", *shared, "--max-tokens", 1, "Describe it."]
    quick_start = ["-c", 4096, "--no-warmup", "--fit", "off"]
    theirs = [args.llama / "llama-mtmd-cli", *shared, "-p", "Describe it.", "-n", 1, *quick_start, "-fa"]
    theirs.append(min(("on", "off"), key=lambda switch: seconds(*theirs, switch)))
    rounds = [(seconds(*ours), seconds(*theirs)) for _ in range(args.rounds)]
    own, peer = map(statistics.median, zip(*rounds))
    print(f"qwenlet {own:.1f} s, llama.cpp {peer:.1f} s: {with_spread([a / b for a, b in rounds])} of its time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("llama", "models", "mmproj"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--photos", nargs="+", type=Path, default=[], help="to measure the error on")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    drawn = Image.open(TOOLS.parent / "media/blue-bottom.jpg").convert("RGB")
    if args.rounds:
        with tempfile.TemporaryDirectory() as folder:
            drawn.resize((1024, 768)).save(image := Path(folder, "image.png"))
            compare(args, image)
    if args.photos:
        photos = [Image.open(path).convert("RGB").resize((512, 384)) for path in args.photos]
        random = open_vision(args.mmproj, args.mmproj, 1024)
        print(f"The embeddings' error with random weights: {error(random, photos):.2%}")
        print(f"With the ViT's: {error(with_vit_weights(random), photos, Unrotated):.2%}")


if __name__ == "__main__":
    main()
