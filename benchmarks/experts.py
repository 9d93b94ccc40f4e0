"""Four layers at the shapes of the 35B-A3B, with random weights: logits against transformers, speed against llama.cpp.

    python benchmarks/experts.py LLAMA_CPP_BIN_DIR MODEL_DIR

It writes 11 GB to MODEL_DIR, and needs 16 GB of memory.
"""

import argparse
import json
import lzma
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from common import QWENLET, TOOLS, run, served, with_spread
from compare import LLAMA_SETTINGS, Work, at_its_best, ours

from qwenlet.core.tensors import BF16, StoredTensor, from_floats
from qwenlet.quantize.writing import write_safetensors

QWEN = TOOLS.parent / "qwen35"


def random_tensor(name: str, shape: tuple[int, ...], noise: np.ndarray) -> StoredTensor:
    """Pieces are cut from one stretch of noise, which is quicker than drawing four billion numbers."""
    spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.2

    def read(first: int, last: int) -> np.ndarray:
        start = zlib.crc32(f"{name} {first}".encode()) % (len(noise) // 2)
        return from_floats(noise[start:][: (last - first) * shape[-1]].reshape(last - first, -1) * spread, BF16)

    return StoredTensor(BF16, shape, read)


def write_model(folder: Path) -> None:
    text = json.loads((QWEN / "release/35B-A3B/config.json").read_text())["text_config"]
    config = transformers.Qwen3_5MoeTextConfig(
        **text | {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4]}
    )
    with torch.device("meta"):
        shapes = {name: tuple(t.shape) for name, t in transformers.Qwen3_5MoeForCausalLM(config).state_dict().items()}
    config.save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes(lzma.decompress((QWEN / "tokenizer.json.xz").read_bytes()))
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        shutil.copyfile(QWEN / "release/9B" / name, folder / name)
    noise = np.random.default_rng(0).standard_normal(1 << 25, np.float32)
    tensors = {name: random_tensor(name, shape, noise) for name, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", tensors, os.cpu_count(), "Writing the model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama", type=Path)
    parser.add_argument("models", type=Path)
    args = parser.parse_args()
    folder, file, threads = args.models / "experts", args.models / "experts-Q4_K_M.gguf", os.cpu_count()
    if not file.exists():
        write_model(folder)
        _, peak = run(*QWENLET, "quantize", "-m", folder, "--quant", "q4_k_m", "-o", file)
        print(f"Quantizing to {file.stat().st_size / 1e9:.2f} GB took {peak / 1e6:.0f} MB of memory", flush=True)
        print(run(*QWENLET, "info", folder, "--verify")[0], flush=True)
    for work in (Work("35B-A3B", "Q4_K_M"), Work("35B-A3B", "Q4_K_M", 32)):
        theirs = at_its_best(args.llama, LLAMA_SETTINGS, work, file, threads)
        with served(file) as client:
            ratios = [ours(client, work) / theirs.again() for _ in range(3)]
        print(f"{work.name}: {with_spread(ratios)} times llama.cpp's speed")


if __name__ == "__main__":
    main()
