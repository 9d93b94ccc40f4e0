"""What caching, speculation and threads are worth, and whether memory stays where it should.

    python benchmarks/features.py MODEL_DIR [--only NAME ...] [--texts FILE ...]

Missing models are written to MODEL_DIR with random weights. `vocabulary` needs --texts: real text, a file a language.
`memory` and `long` take minutes, and run only when named.
"""

import argparse
import inspect
import json
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from common import QWENLET, TOOLS, model_file, run, with_spread

import qwenlet
from qwenlet.core.batch import Shortlist, Span
from qwenlet.engine.drafters import DraftVocabulary
from qwenlet.hub.locate import open_checkpoint
from qwenlet.media.sources import MediaAccess
from qwenlet.model.decoder import DRAFT_HEAD_ROWS
from qwenlet.runtime.loading import assemble
from qwenlet.runtime.settings import Settings

SENTENCE = "The road turns north. "  # five tokens


def small(args: argparse.Namespace) -> Path:
    return model_file(args.models, "0.8B", "Q4_K_M", "--mtp")


def cache(args: argparse.Namespace) -> None:
    tokenizer = open_checkpoint(small(args)).load_tokenizer()
    document = tokenizer.decode(tokenizer.encode("\n".join(topics.values()))[:8192])  # Python's own documentation

    def first_token(model: qwenlet.Model, question: str) -> float:
        start = time.perf_counter()
        model.chat(f"{document}\n\n{question}", max_tokens=1)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        with qwenlet.load(small(args), cache_dir=folder) as model:
            cold, memory = first_token(model, "Where does the road go?"), first_token(model, "Say it in French.")
        with qwenlet.load(small(args), cache_dir=folder) as model:
            disk = first_token(model, "How many turns are there?")
    print(
        f"A new question on an 8K document: cold {cold:.2f} s, from memory {memory:.3f} s ({cold / memory:.0f}x), "
        f"from disk {disk:.3f} s ({cold / disk:.0f}x)"
    )


def speedup(name: object, prompt: str, rounds: int, **options: object) -> str:
    with qwenlet.load(name) as fast, qwenlet.load(name, speculate=False) as plain:
        ratios = []
        for seed in range(rounds):
            ordered = [fast, plain][:: 1 if seed % 2 else -1]
            replies = {model: model.chat(prompt, seed=seed, **options) for model in ordered}
            assert replies[fast].content == replies[plain].content or options.get("temperature") != 0
            ratios.append(replies[plain].usage.completion_seconds / replies[fast].usage.completion_seconds)
        drafts = fast._loaded.stats()
        return (
            f"{statistics.median(ratios):.3f}x as fast; {drafts.num_accepted} of {drafts.num_drafted} drafts accepted"
        )


def misses(args: argparse.Namespace) -> None:
    print("Speculation when drafts miss:", speedup(small(args), "Hello", 15, max_tokens=64, ignore_eos=True))


def copying(args: argparse.Namespace) -> None:
    code, prose = inspect.getsource(textwrap.indent), " ".join(textwrap.TextWrapper.__doc__.split()[:130])
    for label, prompt in {
        "copying prose": f"Repeat this text exactly:\n\n{prose}",
        "editing code": f"Rewrite this function with `prefix` renamed to `margin`:\n\n```python\n{code}```",
        "free writing": "Write a story about a lighthouse.",
    }.items():
        print(f"SmolLM2, {label}:", speedup("smollm2", prompt, 5, temperature=0, max_tokens=160))


def draft_cost(model: Path, top_k: int) -> str:
    engine = assemble(Settings(model=model), MediaAccess()).engine
    decoder = engine.decoder
    decoder.choose_draft_tokens(engine.speculator.vocabulary.update())
    state = engine.pool.new_sequence()
    engine.pool.grow(state, 512)
    shortlist = Shortlist(top_k, np.empty(0, np.int32))

    def step(depth: int) -> float:
        start = time.perf_counter()
        drafts = decoder.draft([state], [5], depth)[0] if depth else []
        span = Span(state, [5, *drafts], depth, 1 + depth, shortlist=shortlist)
        decoder.commit(span, decoder.forward([span])[0], depth)
        return time.perf_counter() - start

    def steps(depth: int) -> float:
        return statistics.median(step(depth) for _ in range(5))

    return with_spread([steps(3) / steps(0) for _ in range(9)])


def verify(args: argparse.Namespace) -> None:
    for size in ("0.8B", "4B"):
        model = model_file(args.models, size, "Q4_K_M", "--mtp")
        costs = f"{draft_cost(model, 20)} plain steps with top_k 20, {draft_cost(model, 1)} when greedy"
        print(f"Drafting 3 tokens with the {size} and checking them takes {costs}")


def vocabulary(args: argparse.Namespace) -> None:
    """Each conversation starts afresh with 50 tokens of prompt, and has 500 more to cover."""
    tokenizer = open_checkpoint(small(args)).load_tokenizer()
    scripts = tokenizer.scripts()
    for path in args.texts:
        tokens, covered = tokenizer.encode(path.read_text(encoding="utf-8")), []
        for start in range(0, len(tokens) - 550, max(550, len(tokens) // 20)):
            drafts, chosen = DraftVocabulary(DRAFT_HEAD_ROWS, 248_320, lambda: scripts), set()
            drafts.observe(tokens[start : start + 50])
            for token in tokens[start + 50 : start + 550]:
                chosen = chosen if (update := drafts.update()) is None else set(update.tolist())
                covered.append(token in chosen)
                drafts.observe([token])
        print(f"The draft vocabulary covers {statistics.mean(covered):.1%} of {len(covered):,} tokens of {path.name}")


def threads(args: argparse.Namespace) -> None:
    cores = os.cpu_count()
    for count, num_busy in ((1, 0), (cores, 0), (4 * cores, 0), (cores, cores)):
        busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(num_busy)]
        try:
            speed = json.loads(
                run(*QWENLET, "bench", "-m", small(args), "--threads", count, "--generate", 32, "--json")[0]
            )
        finally:
            for process in busy:
                process.kill()
        print(
            f"{count} threads beside {num_busy} busy ones: read {speed['read']:.0f}, generate {speed['generate']:.1f}"
        )


def one_conversation(model: Path, num_tokens: int, *flags: str) -> None:
    predicted = json.loads(run(*QWENLET, "info", model, "--context", num_tokens, "--json")[0])["memory_bytes"][
        str(num_tokens)
    ]
    tokenizer = open_checkpoint(model).load_tokenizer()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(SENTENCE * ((num_tokens - 20) // len(tokenizer.encode(" " + SENTENCE.strip()))))
        limits = ["--context", num_tokens, "--max-tokens", 20, "--no-think"]
        output, peak = run(
            *QWENLET, "run", "-m", model, "--file", Path(folder, "text"), *limits, "--json", *flags, "Why?"
        )
    usage = json.loads(output)["usage"]
    print(
        f"{model.name}: {usage['prompt_tokens']:,} + {usage['completion_tokens']} tokens "
        f"in {usage['prompt_seconds']:.0f} s; "
        f"file {model.stat().st_size / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB, predicted {predicted / 1e6:.0f} MB"
    )


def memory(args: argparse.Namespace) -> None:
    for size in ("0.8B", "4B", "9B"):
        one_conversation(model_file(args.models, size, "Q4_K_M"), 4096, "--no-speculate", "--no-prefix-cache")


def long(args: argparse.Namespace) -> None:
    one_conversation(TOOLS.parent / "tiny-qwen35-Q4_K_M.gguf", 262_144)


def main() -> None:
    usual = [cache, misses, copying, verify, vocabulary, threads]
    named = {benchmark.__name__: benchmark for benchmark in (*usual, memory, long)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="+", choices=named)
    parser.add_argument("--texts", nargs="+", type=Path, default=[])
    args = parser.parse_args()
    args.models.mkdir(exist_ok=True)
    for benchmark in map(named.get, args.only) if args.only else usual:
        benchmark(args)


if __name__ == "__main__":
    main()
