"""Ties the words of a PDF page's Markdown to their boxes on the page."""

import re
from collections import defaultdict
from contextlib import closing
from typing import Any

from qwenlet.documents.pages import Anchor, PageBox
from qwenlet.documents.pdf_graphics import Box
from qwenlet.documents.pdf_rows import _words


def page_box(box: Box, page: Any) -> PageBox:
    """A box in points, from 0 to 1000 of the upright page."""
    crop = Box(*page.get_bbox())
    xs = [(x - crop.left) / max(crop.width, 1) for x in (box.left, box.right)]
    ys = [(crop.top - y) / max(crop.height, 1) for y in (box.top, box.bottom)]
    for _ in range(page.get_rotation() // 90):
        xs, ys = [1 - y for y in ys], xs
    left, top, right, bottom = (round(1000 * min(max(side, 0), 1)) for side in (min(xs), min(ys), max(xs), max(ys)))
    return left, top, right, bottom


def anchors_of(markdown: str, page: Any, annotated: list[tuple[str, Box]]) -> list[Anchor]:
    """Gives each word the box of the next like word on the page."""
    with closing(page.get_textpage()) as layer:
        words = [(word, box) for _, _, word, box in _words(layer.raw)]
    words += [(word, box) for line, box in annotated for word in line.split()]
    unused = defaultdict(list)
    for index, (word, _) in enumerate(words):
        unused[word.strip("*")].append(index)
    anchors = []
    last = -1
    for match in re.finditer(r"[^\s|]+", markdown):
        if indices := unused[re.sub(r"</?\w+>", "", match[0]).strip("*")]:
            last = next((index for index in indices if index > last), indices[0])
            indices.remove(last)
            anchors.append(Anchor(match.start(), match.end(), page_box(words[last][1], page)))
    return anchors
