"""Measures how well a PDF's tables survive as Markdown, on the EU half of the ICDAR 2013 table competition.

python benchmarks/tables.py FOLDER [--readers qwenlet pymupdf4llm markitdown] [--rounds 3] [--worst 10]

FOLDER is competition-dataset-eu in the test resources of github.com/tabulapdf/tabula-java. The other readers are no
dependencies of qwenlet: install them apart, and name their folder in PYTHONPATH.
"""

import argparse
import io
import re
import statistics
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

import pypdfium2

from qwenlet.documents.pages import ReadOptions
from qwenlet.documents.pdf import open_pdf

MUCH_LOST = 0.15
NUMBER = re.compile(r"[\W\d]*\d[\W\d]*")

Grid = dict[tuple[int, int], str]  # the cells that hold something, by row and column
Neighbours = Counter[tuple[str, str, str]]  # a number, a side, and what stands on that side


@dataclass(frozen=True)
class Sample:
    """A page that has numbers in a table, as a PDF of its own."""

    name: str
    pdf: bytes
    neighbours: Neighbours


def plain(text: str) -> str:
    """A cell without white space, markup and differences of form."""
    text = unicodedata.normalize("NFKC", re.sub(r"</?(br|sup|sub|u|mark) ?/?>", "", text))
    return re.sub(r"[\s*_^`~\\(){}]", "", re.sub("[\u2010-\u2015\u2212]", "-", text)).casefold()


def neighbours_in(grid: Grid) -> Neighbours:
    """For each number, the nearest cells to its left and above it that hold something."""
    found = Neighbours()
    for (row, column), text in grid.items():
        if NUMBER.fullmatch(text):
            to_the_left = ((row, other) for other in range(column - 1, -1, -1))
            upwards = ((other, column) for other in range(row - 1, -1, -1))
            for side, places in (("left", to_the_left), ("above", upwards)):
                if neighbour := next((grid[place] for place in places if place in grid), None):
                    found[text, side, neighbour] += 1
    return found


def true_grid(region: ElementTree.Element) -> Grid:
    """A table as the competition's makers labelled it. Text counts in each cell that it spans, and a number once."""
    grid = {}
    for cell in region.iter("cell"):
        text = plain(cell.findtext("content") or "")
        top, left = int(cell.attrib["start-row"]), int(cell.attrib["start-col"])
        bottom, right = int(cell.get("end-row", top)), int(cell.get("end-col", left))
        if NUMBER.fullmatch(text):
            grid[top, left] = text
        elif text:
            grid |= {(row, column): text for row in range(top, bottom + 1) for column in range(left, right + 1)}
    return grid


def markdown_grids(markdown: str) -> Iterator[Grid]:
    for is_table, lines in groupby(markdown.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            rows = [re.split(r"(?<!\\)\|", line) for line in lines if not re.fullmatch(r"(\| *:?---+:? *)+\|", line)]
            cells = {(row, column): plain(text) for row, texts in enumerate(rows) for column, text in enumerate(texts)}
            yield {place: text for place, text in cells.items() if text}


def samples(folder: Path) -> Iterator[Sample]:
    for path in sorted(folder.glob("*.pdf")):
        by_page: dict[int, Neighbours] = defaultdict(Neighbours)
        for region in ElementTree.parse(path.with_name(f"{path.stem}-str.xml")).iter("region"):
            by_page[int(region.attrib["page"])] += neighbours_in(true_grid(region))
        for number, neighbours in by_page.items():
            if neighbours:
                single = pypdfium2.PdfDocument.new()
                single.import_pages(pypdfium2.PdfDocument(path), [number - 1])
                single.save(file := io.BytesIO())
                yield Sample(f"{path.name}#{number}", file.getvalue(), neighbours)


def read_with_qwenlet(pdf: bytes) -> tuple[str, bool]:
    page = open_pdf(io.BytesIO(pdf), ReadOptions(None))[0]()
    return page.markdown, bool(page.figures)


def read_with_pymupdf4llm(pdf: bytes) -> tuple[str, bool]:
    import pymupdf
    import pymupdf4llm

    return pymupdf4llm.to_markdown(pymupdf.open(stream=pdf), use_ocr=False), False


def read_with_markitdown(pdf: bytes) -> tuple[str, bool]:
    from markitdown import StreamInfo
    from markitdown.converters import PdfConverter

    return PdfConverter().convert(io.BytesIO(pdf), StreamInfo(extension=".pdf")).markdown, False


# Each gives a page's Markdown, and whether the model would also see its picture.
READERS: dict[str, Callable[[bytes], tuple[str, bool]]] = {
    "qwenlet": read_with_qwenlet,
    "pymupdf4llm": read_with_pymupdf4llm,
    "markitdown": read_with_markitdown,
}


def report_accuracy(reader: str, pages: list[Sample], num_worst: int) -> None:
    results = []
    for page in pages:
        markdown, is_pictured = READERS[reader](page.pdf)
        given = sum(map(neighbours_in, markdown_grids(markdown)), Neighbours())
        results.append(((page.neighbours - given).total(), page.neighbours.total(), is_pictured, page.name))
    losses, totals, pictured, _ = zip(*results)
    num_unseen = sum(lost > MUCH_LOST * total and not is_pictured for lost, total, is_pictured, _ in results)
    print(
        f"{reader}: {1 - sum(losses) / sum(totals):.1%} of {sum(totals):,} neighbours kept. Of {len(pages)} pages, "
        f"{num_unseen} lose over {MUCH_LOST:.0%} with no picture, and {sum(pictured)} are pictured."
    )
    for lost, total, is_pictured, name in sorted(results, reverse=True)[:num_worst]:
        print(f"  {name}: {lost} of {total} lost{', pictured' if is_pictured else ''}")


def report_times(readers: list[str], pages: list[Sample], num_rounds: int) -> None:
    """The readers take turns, so that each meets the same load."""
    rounds = defaultdict(list)
    for _ in range(num_rounds):
        for reader in readers:
            start = time.process_time()
            for page in pages:
                READERS[reader](page.pdf)
            rounds[reader].append(1000 * (time.process_time() - start) / len(pages))
    for reader, times in rounds.items():
        print(f"{reader}: {statistics.median(times):.0f} ms of CPU a page ({min(times):.0f} to {max(times):.0f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--readers", nargs="+", choices=READERS, default=["qwenlet"])
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    parser.add_argument("--worst", type=int, default=0, help="how many of the worst pages to name")
    options = parser.parse_args()
    pages = list(samples(options.folder))
    for reader in options.readers:
        report_accuracy(reader, pages, options.worst)
    report_times(options.readers, pages, options.rounds)


if __name__ == "__main__":
    main()
