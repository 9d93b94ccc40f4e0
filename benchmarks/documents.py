"""Measures the document reader: pages a second, and the most memory that it and its decoders add.

python benchmarks/documents.py [--pages 100 1000]
"""

import argparse
import io
import threading
import time
from contextlib import suppress

import psutil
from reportlab.pdfgen.canvas import Canvas

from qwenlet.documents.pages import ReadOptions
from qwenlet.documents.pdf import open_pdf
from qwenlet.documents.reader import read_pages

LINES_PER_PAGE = 45


def make_pdf(num_pages: int) -> bytes:
    """Pages of prose, each with a small table."""
    file = io.BytesIO()
    canvas = Canvas(file)
    for page in range(num_pages):
        for line in range(LINES_PER_PAGE):
            text = f"Clause {page}.{line}: the supplier delivers oak planks to the mill within thirty days."
            canvas.drawString(60, 790 - 14 * line, text)
        for row in range(4):
            for column in range(4):
                canvas.drawString(60 + 110 * column, 120 - 16 * row, f"{page + row * column}.00")
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def resident_bytes() -> int:
    """The memory of this process and its children."""
    own = psutil.Process()
    total = 0
    for process in [own, *own.children()]:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def measure(data: bytes, mode: str, base_bytes: int) -> tuple[float, int]:
    """Returns the seconds that reading takes, and the most bytes that were in use beyond `base_bytes`."""
    samples = [resident_bytes()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    for _ in read_pages(data, mode=mode):
        pass
    seconds = time.perf_counter() - start
    done.set()
    return seconds, max(samples) - base_bytes


def cpu_seconds_per_page(data: bytes) -> float:
    """Reads in this process, so that the figure holds on a busy machine too."""
    pages = open_pdf(io.BytesIO(data), ReadOptions(None))
    start = time.process_time()
    for page in pages:
        page()
    return (time.process_time() - start) / len(pages)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[100, 1000])
    files = {num_pages: make_pdf(num_pages) for num_pages in parser.parse_args().pages}
    base_bytes = resident_bytes()
    seconds, _ = measure(make_pdf(1), "auto", base_bytes)
    print(f"The first page, with its decoder's start: {seconds:.2f} s")
    for mode in ("auto", "pictures"):
        for num_pages, data in files.items():
            seconds, size_bytes = measure(data, mode, base_bytes)
            print(f"{mode:8} {num_pages:6,} pages: {num_pages / seconds:6.1f} pages/s, {size_bytes / 1e6:4.0f} MB")
    print(f"A page takes {1000 * cpu_seconds_per_page(make_pdf(100)):.1f} ms of CPU.")


if __name__ == "__main__":
    main()
