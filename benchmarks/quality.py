"""How far quantized runs of SmolLM2-1.7B are from its BF16 weights in transformers, beside llama.cpp on the same files.

    python benchmarks/quality.py LLAMA_CPP_BIN_DIR MODEL_BF16.gguf WORK_DIR [--tuning] [--only PART ...]

The GGUF file comes from llama.cpp's convert_hf_to_gguf.py. WORK_DIR keeps the quantized files and what transformers
and llama.cpp gave. The texts are prose and code that every Python has: kernels are tuned with --tuning, and reported
on the others. As in llama-perplexity, a text is cut into windows, and the second half of each is scored.
"""

import argparse
import inspect
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from qwenlet.backends.native import NativeBackend
from qwenlet.core.batch import SequenceState, Shortlist, Span, pages_for
from qwenlet.core.tensors import StoredTensor
from qwenlet.engine.chunks import CHUNK_TOKENS
from qwenlet.engine.sampling import log_softmax
from qwenlet.hub.locate import locate, open_checkpoint
from qwenlet.model.decoder import Decoder

QUANTS = ("Q8_0", "Q4_K_M")
WINDOW = 1024
NUM_WINDOWS = 4
DEPTH = 4096
TUNING_TOPICS = ("objects", "execmodel", "naming", "exceptions", "context-managers", "sequence-types", "import")
REPORTED_TOPICS = ("types", "debugger")


def sample_text(kind: str, tuning: bool) -> str:
    if kind == "code":
        return inspect.getsource(import_module("argparse" if tuning else "smtplib"))[3000:]
    return "\n".join(topics[name] for name in (TUNING_TOPICS if tuning else REPORTED_TOPICS))


def divergence(reference: np.ndarray, logprobs: np.ndarray) -> float:
    """llama.cpp's file has a floor 16 below each row's best, so every run gets the same floor."""
    floored = [np.maximum(rows, rows.max(1, keepdims=True) - 16) for rows in (reference, logprobs)]
    return (np.exp(reference) * (floored[0] - floored[1])).sum(1, dtype=np.float64).mean()


def new_sequence(decoder: Decoder, length: int) -> SequenceState:
    return SequenceState(pages=[decoder.backend.allocate(decoder.page_bytes) for _ in range(pages_for(length))])


def logits_of(decoder: Decoder, tokens: list[int], first: int, prefill: bool) -> np.ndarray:
    """The logits of the tokens from `first` on, but for the last."""
    state = new_sequence(decoder, len(tokens))
    rows = []
    for start in range(0, len(tokens), CHUNK_TOKENS):
        chunk = tokens[start : start + CHUNK_TOKENS]
        span = Span(state, chunk, num_logits=len(chunk) if start >= first else 0, prefill=prefill)
        [output] = decoder.forward([span])
        decoder.commit(span, output)
        rows.append(output.logits.copy())
    return np.vstack(rows)[:-1]


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.tokenizer = open_checkpoint(args.bf16).load_tokenizer()

    def kept(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        path = self.args.work / f"{name}{'-tuning' if self.args.tuning else ''}.npy"
        if not path.exists():
            np.save(path, compute())
        return np.load(path)

    def file(self, quant: str) -> Path:
        path = self.args.work / f"{quant}.gguf"
        if not path.exists():
            command = [self.args.bin_dir / "llama-quantize", self.args.bf16, path, quant]
            subprocess.run(command, check=True, capture_output=True)
        return path

    def decoder(self, path: Path, kv_type: str = "f16") -> Decoder:
        checkpoint = open_checkpoint(path)
        return Decoder(NativeBackend(), checkpoint.config, checkpoint.tensors, kv_type)

    def tokens(self, kind: str) -> list[int]:
        return self.tokenizer.encode(sample_text(kind, self.args.tuning))

    def windows(self, kind: str) -> list[list[int]]:
        return np.reshape(self.tokens(kind)[: WINDOW * NUM_WINDOWS], (NUM_WINDOWS, WINDOW)).tolist()

    def reference(self, name: str, windows: list[list[int]], first: int) -> np.ndarray:
        def compute() -> np.ndarray:
            import torch

            with torch.no_grad():
                runs = [original(self.args.source)(torch.tensor([window])).logits[0, first:-1] for window in windows]
            return torch.vstack(runs).log_softmax(1).numpy()

        return self.kept(f"transformers-{name}", compute)

    def peer(self, quant: str, kind: str) -> np.ndarray:
        """llama.cpp's log-probabilities, which it saves in 16 bits."""
        text = self.args.work / "text"
        saved = self.args.work / "logits"
        text.write_text(sample_text(kind, self.args.tuning))
        options = ["-f", text, "-c", str(WINDOW), "--chunks", str(NUM_WINDOWS), "--save-all-logits", saved]
        command = [self.args.bin_dir / "llama-perplexity", "-m", self.file(quant), *options]
        subprocess.run(command, check=True, capture_output=True)
        words = np.fromfile(saved, np.int32)
        vocab = words[3]
        tokens = words[5 : 5 + WINDOW * NUM_WINDOWS]
        if tokens.reshape(-1, WINDOW).tolist() != self.windows(kind):
            sys.exit("llama.cpp cut the text into other tokens.")
        rows = words[5 + len(tokens) :].reshape(-1, (vocab + 1) // 2 + 2)
        scale, lowest = rows[:, :2].view(np.float32).T
        return rows[:, 2:].view(np.uint16)[:, :vocab] * scale[:, None] + lowest[:, None]

    def files(self) -> None:
        print("| File | Text | llama.cpp | qwenlet, prefill | qwenlet, decode |\n| --- | --- | --- | --- | --- |")
        for quant in self.args.quants:
            decoder = self.decoder(self.file(quant))
            for kind in ("prose", "code"):
                windows = self.windows(kind)
                reference = self.reference(kind, windows, WINDOW // 2)
                runs = [self.kept(f"llama-{quant}-{kind}", lambda quant=quant, kind=kind: self.peer(quant, kind))]
                for prefill in (True, False):
                    logits = np.vstack([logits_of(decoder, window, WINDOW // 2, prefill) for window in windows])
                    runs.append(log_softmax(logits))
                cells = " | ".join(f"{divergence(reference, run):.5f}" for run in runs)
                print(f"| {quant} | {kind} | {cells} |", flush=True)

    def depth(self) -> None:
        """With BF16 weights, attention is all that is rounded. So that KL is what integer attention adds, at most."""
        tokens = self.tokens("prose")[: DEPTH + WINDOW // 2]
        reference = self.reference("deep", [tokens], DEPTH)
        for path in (self.args.bf16, *map(self.file, self.args.quants)):
            logits = logits_of(self.decoder(path), tokens, DEPTH, prefill=True)
            print(f"{path.name} at depth {DEPTH:,}: KL {divergence(reference, log_softmax(logits)):.7f}", flush=True)

    def head(self) -> None:
        for quant in self.args.quants:
            hidden = self.kept("hidden", self.hidden_states)
            checkpoint = open_checkpoint(self.file(quant))
            same = same_top_tokens(checkpoint.tensors[checkpoint.config.head_name], hidden)
            print(f"{quant}: two passes give the same top 20 at {same:,} of {len(hidden):,} positions", flush=True)

    def hidden_states(self) -> np.ndarray:
        decoder = self.decoder(self.file(QUANTS[0]))
        rows = []
        for window in [*self.windows("prose"), *self.windows("code")]:
            span = Span(new_sequence(decoder, WINDOW), window, num_logits=1, prefill=True)
            rows.append(decoder.forward([span])[0].hidden.copy())
        return np.vstack(rows)


def same_top_tokens(stored: StoredTensor, hidden: np.ndarray) -> int:
    backend = NativeBackend()
    [head] = backend.matrices([backend.as_head(stored)])
    program = backend.compile(lambda ops, x, shortlists: [ops.logits(x, head, shortlists)], 1, 1)
    shortlist = Shortlist(20, np.empty(0, np.int32))

    def best(logits: np.ndarray) -> list[int]:
        tokens = np.argpartition(-logits, shortlist.count)[: shortlist.count]
        return tokens[np.argsort(-logits[tokens])].tolist()

    same = 0
    for rows in np.split(hidden, len(hidden) // CHUNK_TOKENS):
        exact = program([], [rows], [[]])[0].copy()
        for row, expected in zip(rows, exact):
            same += best(program([], [row[None]], [shortlist.numbers()])[0][0]) == best(expected)
    return same


@cache
def original(source: str):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(locate(source), dtype=torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("bin_dir", "bf16", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quants", nargs="+", default=QUANTS)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--only", nargs="+", choices=("files", "depth", "head"), default=("files", "depth", "head"))
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    study = Study(args)
    for part in args.only:
        getattr(study, part)()


if __name__ == "__main__":
    main()
