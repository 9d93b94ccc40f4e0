"""Puts the images that a document embeds in their places in its text."""

import io
import re
from dataclasses import dataclass, field

from qwenlet.core.errors import RequestError
from qwenlet.documents.pages import PICTURE_LEFT_OUT, SMALL_PICTURE_LEFT_OUT, Figure, Page, ReadOptions
from qwenlet.documents.scans import figure_of
from qwenlet.media.images import image_errors, open_image, upright_size
from qwenlet.media.sizing import MAX_ASPECT

LEAST_PIXELS = 40_000  # a picture with fewer is taken for a logo or an icon
LEAST_SIDE = 32
MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use
LINKED_PICTURE = "A picture that is only linked is left out, since a document may not open anything else."
UNREADABLE_PICTURE = (
    "A drawing or an embedded object that cannot be shown (such as EMF, WMF or SVG) is left out. "
    "Export the file as a PDF to include it."
)


@dataclass
class PageBuilder:
    """Collects one page's figures and notices while its Markdown is written."""

    reading: ReadOptions
    notices: list[str] = field(default_factory=list)
    _figures: list[Figure] = field(default_factory=list)
    _labels: dict[bytes, str] = field(default_factory=dict)  # of the pictures so far, so that each is given once
    _needs_picture: bool = False

    def picture(self, data: bytes | None, description: str) -> str:
        """Returns the text that stands for a picture. `data` is None if the document only links to it."""
        description = " ".join(description.split())
        described = f"[Picture: {description}]" if description else ""
        if data is None:
            self.notices.append(LINKED_PICTURE)
            return described
        if data in self._labels:
            return self._labels[data]
        self._labels[data] = described
        try:
            figure = self._figure(data)
        except RequestError:
            self.notices.append(UNREADABLE_PICTURE)
            return described
        if not figure:
            return described
        self._figures.append(figure)
        number = len(self._figures)
        self._labels[data] = f"[Picture {number}: {description}]" if description else f"[Picture {number}]"
        return self._labels[data] + MARK

    def has_seen(self, data: bytes) -> bool:
        """Whether this picture is already on the page, or was left out of it."""
        return data in self._labels

    def _figure(self, data: bytes) -> Figure | None:
        with image_errors("It"):
            image = open_image(io.BytesIO(data))
            short, long = sorted(upright_size(image))
            is_line = short < 4 or long > MAX_ASPECT * short
            is_small = short * long < LEAST_PIXELS or short < LEAST_SIDE
            if is_line:
                return None
            if is_small and self.reading.mode in ("auto", "text"):
                self.notices.append(SMALL_PICTURE_LEFT_OUT)
                return None
            self._needs_picture = True
            if self.reading.mode == "text":
                self.notices.append(PICTURE_LEFT_OUT)
                return None
            return figure_of(image, self.reading)

    def page(self, markdown: str, number: int | None = None) -> Page:
        """Makes the page. Each figure follows the paragraph or table that holds its label."""
        content: list[str | Figure] = []
        figures = iter(self._figures)
        paragraphs = []
        for paragraph in re.split(r"\n\n", markdown.strip("\n")):
            paragraphs.append(paragraph.replace(MARK, ""))
            own_figures = [figure for _, figure in zip(range(paragraph.count(MARK)), figures)]
            if own_figures:
                content += ["\n\n".join(paragraphs), *own_figures]
                paragraphs = []
        rest = "\n\n".join(paragraphs)
        if rest.strip():
            content.append(rest)
        content += figures
        return Page(content, number, list(dict.fromkeys(self.notices)), self._needs_picture)
