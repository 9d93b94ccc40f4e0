"""Indexing and searching 1,000 and 10,000 pages of text with the `qwenlet search` command.

    python benchmarks/search.py

Each page is a text file of words from this project's docs, and no two are alike. Times run from the start of the
process. The embedder's own speed is measured on the same passages, before and after the indexing.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from embeddings import passages

from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER
from qwenlet.documents.pages import Page
from qwenlet.retrieval.catalog import list_indexes
from qwenlet.retrieval.passages import Splitter
from qwenlet.runtime.embedder import LoadedEmbedder

QUERY = "How much memory does a long conversation take?"
SAMPLE_PAGES = 200  # for the embedder's own speed
LOAD = "import sys, qwenlet; qwenlet.load_embedder(sys.argv[1], threads=int(sys.argv[2]))"


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


def cost_of(*arguments: object) -> Cost:
    """Runs Python with these arguments."""
    start = time.perf_counter()
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"This failed: {arguments}")
    return Cost(time.perf_counter() - start, peak_bytes)


def make_pages(count: int, num_words: int) -> list[str]:
    words = " ".join(passages(200)).split()
    generator = random.Random(count)
    pages = []
    for _ in range(count):
        starts = [generator.randrange(len(words) - 10) for _ in range(num_words // 10)]
        pages.append(" ".join(word for start in starts for word in words[start : start + 10]))
    return pages


def own_seconds_per_page(embedder: LoadedEmbedder, pages: list[str]) -> float:
    splitter = Splitter(embedder.token_starts, embedder.room_for("document"))
    texts = [text for page in pages for _, text in splitter.split(Page([page]))]
    start = time.perf_counter()
    embedder.embed(texts, "document")
    return (time.perf_counter() - start) / len(pages)


def measure(embedder: LoadedEmbedder, folder: Path, pages: list[str], threads: int) -> list[str]:
    """Returns a row of the table."""
    for number, text in enumerate(pages):
        path = folder / str(number // 100) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    search = ("-m", "qwenlet", "search", folder, QUERY, "--embedder", embedder.folder, "--threads", threads)
    before = own_seconds_per_page(embedder, pages[:SAMPLE_PAGES])
    indexing = cost_of(*search)
    own = (before + own_seconds_per_page(embedder, pages[-SAMPLE_PAGES:])) / 2
    loading = min(cost_of("-c", LOAD, embedder.folder, threads).seconds for _ in range(2))
    searching = min(cost_of(*search).seconds for _ in range(2))
    [index] = [index for index in list_indexes() if Path(index.indexed).name == folder.name]
    return [
        f"{len(pages):,}",
        f"{indexing.seconds:.1f}",
        f"{own * len(pages) / (indexing.seconds - loading):.0%}",
        f"{indexing.peak_bytes / 1e6:.0f}",
        f"{index.size_bytes / 1e6:.0f}",
        f"{searching:.2f}",
        f"{loading:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pages", type=int, nargs="+", default=[1000, 10000])
    parser.add_argument(
        "--words", type=int, default=100, help="on a page; a full one has 400, and takes 4 times as long"
    )
    parser.add_argument("--embedder", default=DEFAULT_EMBEDDER)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    embedder = LoadedEmbedder(arguments.embedder, threads=arguments.threads)
    print(
        "| Pages | Indexing, s | Share of the embedder's speed, once loaded | Peak memory, MB | Index, MB "
        "| A search, s | Loading the embedder, s |\n| --- | --- | --- | --- | --- | --- | --- |"
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QWENLET_HOME"] = scratch
        for count in arguments.pages:
            pages = make_pages(count, arguments.words)
            row = measure(embedder, Path(scratch, f"pages-{count}"), pages, arguments.threads)
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
