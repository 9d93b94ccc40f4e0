"""How far quantized runs of SmolLM2 are from transformers in F32, beside llama.cpp on the same files.

    python benchmarks/quality.py LLAMA_CPP_BIN_DIR SMOLLM2_F16.gguf

The GGUF file comes from llama.cpp's convert_hf_to_gguf.py. The text is prose and code that every Python has.
As in llama-perplexity, it is cut into windows, and the second half of each is scored.
"""

import argparse
import inspect
import subprocess
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import qwenlet
from qwenlet.checkpoint.locate import locate

WINDOW, NUM_WINDOWS = 1024, 8


def sample_text() -> str:
    prose = "\n".join(topics[name] for name in ("objects", "execmodel", "naming", "exceptions", "context-managers"))
    return prose[:17000] + "\n" + inspect.getsource(textwrap)[:6000] + inspect.getsource(argparse)


def peer_logprobs(bin_dir: Path, model: Path, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """llama.cpp's tokens [windows, WINDOW] and log-probabilities [positions, vocab], which it saves in 16 bits."""
    (folder / "text").write_text(sample_text())
    options = ["-f", folder / "text", "-c", str(WINDOW), "--chunks", str(NUM_WINDOWS)]
    command = [bin_dir / "llama-perplexity", "-m", model, *options, "--save-all-logits", folder / "logits"]
    subprocess.run(command, check=True, capture_output=True)
    words = np.fromfile(folder / "logits", np.int32)
    vocab, tokens = words[3], words[5 : 5 + WINDOW * NUM_WINDOWS]
    rows = words[5 + len(tokens) :].reshape(-1, (vocab + 1) // 2 + 2)
    scale, lowest = rows[:, :2].view(np.float32).T
    return tokens.reshape(-1, WINDOW), rows[:, 2:].view(np.uint16)[:, :vocab] * scale[:, None] + lowest[:, None]


def scored(logits_of, windows: np.ndarray) -> np.ndarray:
    return np.vstack([torch.as_tensor(logits_of(w.tolist()))[WINDOW // 2 : -1].log_softmax(1).numpy() for w in windows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bin_dir", type=Path)
    parser.add_argument("f16", type=Path)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    original = transformers.AutoModelForCausalLM.from_pretrained(locate("smollm2"), dtype=torch.float32)
    reference = None

    def report(label: str, logprobs: np.ndarray) -> None:
        # llama.cpp's file has a floor 16 below each row's best, so every run gets the same floor.
        floored = [np.maximum(x, x.max(1, keepdims=True) - 16) for x in (reference, logprobs)]
        divergence = (np.exp(reference) * (floored[0] - floored[1])).sum(1, dtype=np.float64).mean()
        actual = windows[:, WINDOW // 2 + 1 :].reshape(-1)
        perplexity = np.exp(-floored[1][np.arange(len(actual)), actual].mean())
        same = (reference.argmax(1) == logprobs.argmax(1)).mean()
        print(f"| {label} | {divergence:.5f} | {perplexity:.3f} | {same:.1%} |", flush=True)

    def ours(label: str, model: object, **settings: str) -> None:
        with qwenlet.load(model, **settings) as loaded:
            report(label, scored(loaded.logits, windows))

    print("| Run | Mean KL | Perplexity | Same top token |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary:
        for quant in ("Q8_0", "Q4_K_M"):
            file = Path(temporary, f"{quant}.gguf")
            subprocess.run([args.bin_dir / "llama-quantize", args.f16, file, quant], check=True, capture_output=True)
            windows, theirs = peer_logprobs(args.bin_dir, file, Path(temporary))
            if reference is None:
                reference = scored(lambda ids: original(torch.tensor([ids])).logits[0], windows)
                report(f"transformers in F32, {len(reference):,} positions", reference)
            report(f"{quant} file, llama.cpp", theirs)
            ours(f"{quant} file, qwenlet", file)
            ours(f"{quant} file, qwenlet with `--kv-cache q8`", file, kv_cache="q8")
    for quant in ("q6_k", "q4_k_m"):
        ours(f"`--quant {quant}`", "smollm2", quant=quant)


if __name__ == "__main__":
    main()
