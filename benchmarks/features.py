"""What caching, speculation and threads are worth, and whether memory stays where it should.

    python benchmarks/features.py MODEL_DIR [--only NAME ...] [--texts FILE ...]
    python benchmarks/features.py MODEL_DIR --only answer --model FILE [--released PYTHON] [--llama BIN_DIR]
    python benchmarks/features.py MODEL_DIR --only launch [--model FILE] [--opening 13000]

Missing models are written to MODEL_DIR with random weights. `vocabulary` needs --texts: real text, a file a language.
These run only when named:

memory, long  take minutes.
answer        times eight fields of an invoice as JSON, in turns with an earlier qwenlet that PYTHON has installed and
              with llama-server. FILE is a real model's GGUF. Each server first answers one other invoice.
launch        times the first token of `qwenlet launch` in an empty home, and again with a new question. A script stands
              in for the agent.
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
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import httpx
import invoices
import numpy as np
from common import QWENLET, TOOLS, in_turn, model_file, run, served, served_by_llama, with_spread

import qwenlet
from qwenlet.core.batch import Shortlist, Span
from qwenlet.engine.drafters import DraftVocabulary
from qwenlet.hub.locate import open_checkpoint
from qwenlet.media.sources import MediaAccess
from qwenlet.model.decoder import DRAFT_HEAD_ROWS
from qwenlet.runtime.loading import assemble
from qwenlet.runtime.settings import Settings

SENTENCE = "The road turns north. "  # five tokens
AGENT = """
import os, sys, time, urllib.request
headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
body = open(sys.argv[-1], "rb").read()
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
asked = time.time()
urllib.request.urlopen(request).read()
print(asked, time.time())
"""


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
    """Without the prefix cache, so that no round is drafted from the one before."""
    with qwenlet.load(name, prefix_cache=False) as fast, qwenlet.load(name, speculate=False) as plain:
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


def grammar(args: argparse.Namespace) -> None:
    formats = {"no format": {}, "in a string": {"regex": '[^"]*'}, "in a number": {"regex": "[0-9]*"}}
    options = {"think": False, "max_tokens": 16, "ignore_eos": True}
    seconds = {name: [] for name in formats}
    with qwenlet.load(small(args), speculate=False) as model:
        for index in range(9):
            for name in in_turn(list(formats), index):
                usage = model.chat("Hello", seed=index, **options, **formats[name]).usage
                seconds[name].append(usage.completion_seconds / (usage.completion_tokens - 1))
    plain = seconds.pop("no format")
    for name, times in seconds.items():
        print(f"A step under a grammar, {name}, takes {with_spread(np.divide(times, plain))} plain steps")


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
        Path(folder, "text").write_text(SENTENCE * ((num_tokens - 50) // len(tokenizer.encode(" " + SENTENCE.strip()))))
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


class Timing(NamedTuple):
    whole: float  # seconds, from the request
    writing: float  # from the first text
    num_tokens: int
    num_right: int  # fields


def time_answer(client: httpx.Client, seed: int) -> Timing:
    invoice = invoices.invoice(seed)
    body = {
        "messages": [{"role": "user", "content": f"{invoices.INSTRUCTION}\n\n{invoice.text}"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "invoice", "schema": invoices.SCHEMA}},
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    pieces = []
    times = []
    start = time.perf_counter()
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if text := chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                    pieces.append(text)
                    times.append(time.perf_counter())
    end = time.perf_counter()
    num_right = invoices.num_right(invoice.values, json.loads("".join(pieces)))
    return Timing(end - start, end - times[0], chunk["usage"]["completion_tokens"], num_right)


def answer(args: argparse.Namespace) -> None:
    if not args.model:
        sys.exit("`answer` needs --model.")
    flags = ["--threads", args.threads, "--speculate"]
    servers = {"qwenlet": served(args.model, *flags)}
    if args.released:
        servers["released"] = served(args.model, *flags, python=args.released)
    if args.llama:
        servers["llama-server"] = served_by_llama(args.llama, args.model, "-t", args.threads, "-np", 1, "-c", 2048)
    timings = {name: [] for name in servers}
    with ExitStack() as stack:
        clients = {name: stack.enter_context(server) for name, server in servers.items()}
        for client in clients.values():
            time_answer(client, args.rounds)
        for index in range(args.rounds):
            for name in in_turn(list(clients), index):
                timings[name].append(time_answer(clients[name], index))
    print("| | Seconds | After the first token | Tokens | Fields right | Ratio | After the first token |")
    print(f"|{' --- |' * 7}")
    for name, rounds in timings.items():
        whole, writing, num_tokens, _ = map(statistics.median, zip(*rounds))
        right = f"{sum(timing.num_right for timing in rounds)} of {args.rounds * len(invoices.TYPES)}"
        pairs = list(zip(rounds, timings["qwenlet"]))
        ratio = with_spread([theirs.whole / ours.whole for theirs, ours in pairs])
        writing_ratio = with_spread([theirs.writing / ours.writing for theirs, ours in pairs])
        print(f"| {name} | {whole:.2f} | {writing:.2f} | {num_tokens:.0f} | {right} | {ratio} | {writing_ratio} |")


def time_launch(args: argparse.Namespace, folder: Path, model: Path, system: str, question: str) -> tuple[float, float]:
    """The seconds to the first token: from the start of the command, and from the agent's request."""
    agent = folder / "qwen"
    agent.write_text(f"#!{sys.executable}{AGENT}")
    agent.chmod(0o700)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    (folder / "body.json").write_text(json.dumps({"messages": messages, "max_tokens": 1}))
    environment = [f"QWENLET_HOME={folder / 'home'}", f"PATH={folder}{os.pathsep}{os.environ['PATH']}"]
    command = [*QWENLET, "launch", "qwen-code", "-m", model, "--threads", args.threads, folder / "body.json"]
    start = time.time()
    asked, answered = map(float, run("env", *environment, *command)[0].split())
    return answered - start, answered - asked


def launch(args: argparse.Namespace) -> None:
    model = args.model or small(args)
    tokenizer = open_checkpoint(model).load_tokenizer()
    system = tokenizer.decode(tokenizer.encode("\n".join(topics.values()))[: args.opening])
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            questions = ("Where does the road go?", "Which tests fail, and why?")
            rounds.append([time_launch(args, Path(folder), model, system, question) for question in questions])
    for index, start in enumerate(("the command's start", "the agent's request")):
        pairs = [(cold[index], second[index]) for cold, second in rounds]
        cold, second = map(statistics.median, zip(*pairs))
        ratio = with_spread([cold / second for cold, second in pairs])
        print(f"The first token from {start}: {cold:.1f} s cold, {second:.2f} s the second time, {ratio} times as fast")


def main() -> None:
    usual = [cache, misses, copying, verify, grammar, vocabulary, threads]
    named = {benchmark.__name__: benchmark for benchmark in (*usual, memory, long, answer, launch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", nargs="+", choices=named)
    parser.add_argument("--texts", nargs="+", type=Path, default=[])
    parser.add_argument("--model", type=Path)
    parser.add_argument("--released", type=Path)
    parser.add_argument("--llama", type=Path)
    parser.add_argument("--opening", type=int, default=13_000, help="tokens of the agent's system text")
    parser.add_argument("--rounds", type=int, default=5, help="of `answer` and `launch`")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="likewise")
    args = parser.parse_args()
    args.models.mkdir(exist_ok=True)
    for benchmark in map(named.get, args.only) if args.only else usual:
        benchmark(args)


if __name__ == "__main__":
    main()
