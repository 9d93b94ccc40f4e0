"""Passages embedded in a second, beside ONNX Runtime and sentence-transformers on the same threads.

    pip install onnxruntime sentence-transformers
    python benchmarks/embeddings.py

The passages are the paragraphs of this project's docs, and every time includes tokenizing. The peers run in F32, on
batches sorted by length, each at the best of several batch sizes. All take turns, and the median round counts.
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from qwenlet.runtime.embedder import LoadedEmbedder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_REPO = "Xenova/all-MiniLM-L6-v2"  # the same weights, exported
WORDS = (30, 60, 90, 120)  # in a passage, by turns
REST_SECONDS = 0.3  # for the last contender's threads to stop spinning

Embed = Callable[[list[str]], np.ndarray]


def passages(count: int) -> list[str]:
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    lines = [line for page in pages for line in page.read_text(encoding="utf-8").splitlines() if line[:1].isalpha()]
    words = itertools.cycle(" ".join(lines).split())
    return [" ".join(itertools.islice(words, WORDS[index % len(WORDS)])) for index in range(count)]


def sentence_transformers(embedder: LoadedEmbedder, threads: int) -> dict[str, Embed]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(embedder.folder), device="cpu", model_kwargs={"dtype": torch.float32})
    encode = partial(model.encode, normalize_embeddings=True, show_progress_bar=False)
    return {f"sentence-transformers, batches of {size}": partial(encode, batch_size=size) for size in (8, 32)}


def onnx_runtime(embedder: LoadedEmbedder, threads: int) -> dict[str, Embed]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    path = hf_hub_download(ONNX_REPO, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(str(embedder.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(embedder.max_tokens)

    def embed(batch_size: int, texts: list[str]) -> np.ndarray:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(ids) for ids in tokens])
        vectors = np.empty((len(texts), embedder.width), np.float32)
        for first in range(0, len(texts), batch_size):
            chosen = order[first : first + batch_size]
            ids = np.zeros((len(chosen), len(tokens[chosen[-1]])), np.int64)
            mask = np.zeros_like(ids)
            for row, index in enumerate(chosen):
                ids[row, : len(tokens[index])] = tokens[index]
                mask[row, : len(tokens[index])] = 1
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
            vectors[chosen] = np.einsum("btw,bt->bw", session.run(None, inputs)[0], mask.astype(np.float32))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return {f"ONNX Runtime, batches of {size}": partial(embed, size) for size in (1, 8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="ONNX Runtime takes part only with the default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--passages", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)  # the tokenizers'

    embedder = LoadedEmbedder(arguments.model, threads=arguments.threads)
    contenders: dict[str, Embed] = {"qwenlet": lambda texts: embedder.embed(texts, truncate=True).vectors}
    if arguments.model == MODEL:
        contenders |= onnx_runtime(embedder, arguments.threads)
    contenders |= sentence_transformers(embedder, arguments.threads)
    texts = passages(arguments.passages)
    num_tokens = embedder.embed(texts, truncate=True).num_tokens
    for embed in contenders.values():
        embed(texts[:8])

    rates: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(arguments.rounds):
        for name, embed in contenders.items():
            time.sleep(REST_SECONDS)
            start = time.perf_counter()
            results[name] = embed(texts)
            rates[name].append(len(texts) / (time.perf_counter() - start))

    reference = list(results.values())[-1]
    ours = statistics.median(rates["qwenlet"])
    print(f"{arguments.model}: {len(texts)} passages of {num_tokens / len(texts):.0f} tokens on average\n")
    print("| | Passages per second | qwenlet's ratio | Least cosine with the last |\n| --- | --- | --- | --- |")
    for name, vectors in results.items():
        rate = statistics.median(rates[name])
        print(f"| {name} | {rate:.1f} | {ours / rate:.2f} | {(vectors * reference).sum(axis=1).min():.5f} |")


if __name__ == "__main__":
    main()
